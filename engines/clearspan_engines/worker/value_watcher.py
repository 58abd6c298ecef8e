"""Chooses the calls whose values are looked at, and sends the gateway their ranges.

A call's inputs are measured before the model runs, since it may change them in place. Its outputs
are measured when its first response is checked. A call whose inputs were seen lately is passed
over: it says nothing new, and a range made of repeats would be that of one input.
"""

import threading
import zlib
from collections import defaultdict, deque
from collections.abc import Sequence
from time import monotonic_ns

from ..findings.finding import Finding
from ..protocol.frames import Measured, Request
from ..protocol.tensors import Tensor, to_array
from ..protocol.values import Side
from .detectors import VALUE_DETECTORS
from .detectors.base import CallValues, ProducedTensor
from .link import Link
from .reporter import Reporter
from .state import WorkerState
from .value_measures import MIN_CALLS, Measure, measure, value_range

# A new worker samples every call at first, so that a bad deploy shows at once.
_FIRST_CALLS = 256
# After that, each sample is followed by a pause that is this many times what it took.
_PAUSE_FACTOR = 400
_MAX_PAUSE_NS = 2 * 10**9
_SEND_EVERY_NS = 5 * 10**9
_MAX_TENSORS_PER_SIDE = 8
_MAX_CALLS_PER_RANGE = 512
_REMEMBERED_INPUTS = 256
# A smaller input beside one of this size may be only an ID, a seed or a timestamp.
_MIN_TELLING_BYTES = 64
# A large input is hashed in a few whole pieces, since scattered bytes would each miss the cache.
_DIGEST_PIECES, _DIGEST_PIECE_BYTES = 32, 1024


class ValueWatcher:
    """Samples calls on the main thread. Their responses may come from any thread."""

    def __init__(self, link: Link, state: WorkerState, reporter: Reporter) -> None:
        self._link, self._state, self._reporter = link, state, reporter
        self.due_ns = 0
        # This has the measures of the inputs of each sampled call that has yet to answer.
        self.sampled: dict[int, dict[str, Measure]] = {}
        self._detectors = [kind(state, reporter) for kind in VALUE_DETECTORS]
        self._recent_inputs: deque[int] = deque(maxlen=_REMEMBERED_INPUTS)
        self._sample_count = 0
        self._unsent: dict[tuple[Side, str], deque[Measure]] = defaultdict(
            lambda: deque(maxlen=_MAX_CALLS_PER_RANGE)
        )
        self._unsent_calls = 0
        self._first_ns = self._last_ns = self._send_at_ns = 0
        self._lock = threading.Lock()

    def take_inputs(self, requests: Sequence[Request]) -> None:
        """Sample the requests of a batch that is about to run, for as long as one is due."""
        # A call that failed, or sent no response, has left its entry behind.
        for id in list(self.sampled):
            if id not in self._state.calls:
                self.sampled.pop(id, None)
        for request in requests:
            started_ns = monotonic_ns()
            if started_ns < self.due_ns:
                return
            if request.call > 0:  # The others fill the idle slots of a sequence batch.
                self._sample_count += 1
                try:
                    self._take(request)
                except Exception as error:  # A bug here must not cost the request.
                    self._reporter.report_bug(error)
                self._pause_after(started_ns)

    def take_outputs(self, call: int, outputs: Sequence[ProducedTensor]) -> list[Finding]:
        """Finish the sample of a call, and return what the detectors found."""
        started_ns = monotonic_ns()
        inputs = self.sampled.pop(call, None)
        if inputs is None:
            return []
        try:
            with self._lock:
                if not self._reporter.limits.redact:
                    self._add_to_ranges(call, inputs, outputs)
                sample = CallValues(inputs, outputs)
                return [found for each in self._detectors for found in each.inspect(sample)]
        except Exception as error:
            self._reporter.report_bug(error)
            return []
        finally:
            self._pause_after(started_ns)

    def _take(self, request: Request) -> None:
        digest = _digest(request.inputs)
        if digest in self._recent_inputs:
            return
        self._recent_inputs.append(digest)
        numeric = [tensor for tensor in request.inputs if tensor.datatype != "BYTES"]
        self.sampled[request.call] = {
            tensor.name: found
            for tensor in numeric[:_MAX_TENSORS_PER_SIDE]
            if (found := measure(to_array(tensor), tensor.datatype))
        }

    def _add_to_ranges(
        self, call: int, inputs: dict[str, Measure], outputs: Sequence[ProducedTensor]
    ) -> None:
        # The calls from before a pause go first, because the traffic may have changed since.
        self._send_if_due(call)
        self._last_ns = monotonic_ns()
        if not self._unsent_calls:
            self._first_ns = self._last_ns
        for name, of_input in inputs.items():
            self._unsent["input", name].append(of_input)
        for output in outputs[:_MAX_TENSORS_PER_SIDE]:
            if found := measure(output.array, output.datatype):
                self._unsent["output", output.name].append(found)
        self._unsent_calls += 1
        self._send_if_due(call)

    def _send_if_due(self, call: int) -> None:
        if self._unsent_calls < MIN_CALLS or monotonic_ns() < self._send_at_ns:
            return
        self._unsent_calls, self._send_at_ns = 0, monotonic_ns() + _SEND_EVERY_NS
        # A tensor that was in too few of the calls keeps its measures for the next time.
        ranges = list(filter(None, (value_range(*key, of) for key, of in self._unsent.items())))
        for sent in ranges:
            del self._unsent[sent.side, sent.tensor]
        if ranges:
            self._link.post(Measured(call, self._first_ns, self._last_ns, ranges))

    def _pause_after(self, started_ns: int) -> None:
        if self._sample_count >= _FIRST_CALLS:
            now_ns = monotonic_ns()
            # If the kernel suspended this thread during the sample, the sample seems very costly.
            # The cap keeps that from pausing all sampling for minutes.
            pause_ns = min(_PAUSE_FACTOR * (now_ns - started_ns), _MAX_PAUSE_NS)
            self.due_ns = max(self.due_ns, now_ns) + pause_ns


def _digest(inputs: Sequence[Tensor]) -> int:
    """Hash some of the inputs' bytes. Calls with different digests surely had different inputs."""
    digest = 0
    for tensor in [each for each in inputs if len(each.data) >= _MIN_TELLING_BYTES] or inputs:
        data = memoryview(tensor.data)
        step = max(_DIGEST_PIECE_BYTES, len(data) // _DIGEST_PIECES)
        for start in range(0, len(data), step):
            digest = zlib.crc32(data[start : start + _DIGEST_PIECE_BYTES], digest)
    return digest
