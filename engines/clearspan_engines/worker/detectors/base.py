"""The three kinds of detector in a worker: of one output, of sampled calls, and of the worker.

An unexpected exception in a detector is reported as `internal_error`, and fails no request.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec import Struct

from ...findings.finding import Finding
from ...protocol.frames import Limits
from ...protocol.tensors import DTYPES, Array
from ..reporter import Reporter
from ..stacks import StackInspector
from ..state import WorkerState
from ..value_measures import Measure


class ProducedTensor(Struct, gc=False):
    """A tensor that a model has made: an output, or an input of its BLS call to `callee`.

    `array` is still the model's own, so a detector must neither change it nor keep it.
    `size_bytes` is its size on the wire. A BF16 array holds the bits as uint16.
    """

    name: str
    datatype: str
    array: Array
    size_bytes: int = 0
    model: str = ""
    callee: str = ""

    @property
    def subject(self) -> str:
        """The words that name this tensor at the start of a message."""
        if self.callee:
            return f"tensor `{self.name}`, which model `{self.model}` gave `{self.callee}`,"
        return f"output `{self.name}` of model `{self.model}`"


class OutputDetector:
    """Looks at each tensor that a model produces, before it leaves the worker.

    It sees only tensors of its `datatypes`, and costs the others nothing. One instance serves many
    requests and threads. If `streams_only` is set, each output of each stream gets an instance of
    its own, which may therefore remember the earlier responses.
    """

    datatypes: Collection[str] = frozenset(DTYPES)
    streams_only = False

    def __init__(self, limits: Limits | None = None) -> None:
        self.limits = limits or Limits()

    def inspect(self, output: ProducedTensor) -> Finding | None:
        """Return a finding to send with the response, or raise Fault to refuse the response.

        The worker adds the model, its version, the tensor's name and the line that made it.
        """
        raise NotImplementedError


class CallValues(Struct, gc=False):
    """A call's first response, and the measures of its large numeric inputs."""

    inputs: Mapping[str, Measure]
    outputs: Sequence[ProducedTensor]


class ValueDetector:
    """Looks at the values in a sample of a worker's calls, one call at a time.

    No two recent samples have the same inputs. A slow detector gets fewer samples, so it may read
    whole tensors. Under `reporter.limits.redact`, a finding must hold no value and no range.
    """

    def __init__(self, state: WorkerState, reporter: Reporter) -> None:
        self.state, self.reporter = state, reporter

    def inspect(self, call: CallValues) -> Iterable[Finding]:
        """Return warnings to send with this call's response. Make them with `reporter.finding`."""
        raise NotImplementedError


class WorkerDetector:
    """Watches one worker over time. Each worker has an instance of its own.

    Make a finding with `self.reporter.finding(CODE, message, hint)`, which names the model, and
    send it with `self.reporter.report`. Every report is counted, so remember what you have sent.
    """

    def __init__(self, state: WorkerState, reporter: Reporter, stacks: StackInspector) -> None:
        self.state, self.reporter, self.stacks = state, reporter, stacks

    def tick(self, now_ns: int) -> None:
        """Called on the watchdog's thread, four times a second while a load or a batch is open.

        An idle worker ticks only a few times a minute.
        """

    def after_batch(self, request_count: int) -> None:
        """Called on the main thread after each batch. The next batch waits, so be quick."""
