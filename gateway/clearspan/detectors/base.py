"""The interfaces of the gateway's detectors: of finished calls, and of a local model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from clearspan_engines.findings.finding import Finding
from clearspan_engines.protocol.signature import Signature

from ..batching.scheduler import Scheduler
from ..calls import Call
from ..tracing.records import TensorFact

InputFacts = tuple[TensorFact, ...]


class CallDetector:
    """Inspects each client's call that ends without an error. One object serves every model."""

    def applies_to(self, signature: Signature) -> bool:
        """Choose the models to watch. This is asked once, when a model loads."""
        return True

    def inspect(self, call: Call) -> Iterable[Finding]:
        """Return warnings about a call. They never fail it, and nor does an exception here.

        A finding with no `model` in its context is given the call's. This runs on the event loop
        before the caller gets its last response, so it must be quick. What there is to see:

        - `call.inputs` has the tensors, and `call.step.children` an ensemble's steps or BLS calls.
        - `call.step.responses` has shapes and sizes, but only for the ends of a long stream.
        - `call.step.end_ns` is still 0. The duration is `monotonic_ns() - call.arrived_ns`.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class WatchedModel:
    """What a `ModelDetector` may read of its model.

    `thread_ids` has the kernel's id of the thread that runs each instance, as of the load.
    """

    signature: Signature
    config: Any
    engine: str
    scheduler: Scheduler
    thread_ids: tuple[int, ...]


class ModelDetector:
    """Looks for a standing fault of one local model, whoever calls it. Each load gets a new object.

    Both methods run on the event loop. An exception in either fails no request.
    """

    # While this is set, `observe` sees each batch. Clear it once the detector has seen enough.
    wants_batches = False

    def __init__(self, model: WatchedModel) -> None:
        self.model = model

    @classmethod
    def applies_to(cls, model: WatchedModel) -> bool:
        """Choose the models to watch. This is asked once, when a model loads."""
        return True

    def observe(self, calls: Sequence[Call], left_out: InputFacts | None) -> None:
        """Note a batch that has been executed. This is on the hot path, so it should only count.

        `left_out` has the inputs of a queued call that only its shapes kept out of the batch.
        """

    def check(self, now_ns: int) -> Finding | None:
        """Return a warning if one is due. It is given the model's name, and flags no request.

        This is called once a second, but not for a minute after it has returned one.
        """
        raise NotImplementedError
