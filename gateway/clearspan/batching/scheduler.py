"""The interface of a model's queue, which is also the plain FIFO queue.

`Scheduler` plays two parts. Used as it is, it serves a model that has no batching in its config.
`DynamicBatcher` and `SequenceBatcher` subclass it only for the interface: they keep queues of their
own, and so replace its `__init__` and every method that touches the queue.

A scheduler never acts by itself. Its model (`models/local.py`) passes in events and the time, and
carries out what is returned:

- `add` and `remove` say that a call has arrived, or was cancelled.
- `take` asks for a batch for an instance that has room.
- `next_deadline_ns` says when to ask again, and `expire` returns the calls that have timed out.
- `answered` and `executed` say how a call that was taken is getting on.
- `measure` says how long a padded batch took.
- `put_back`, `instance_lost` and `avoid` follow the death of a worker.

Several methods return `Refusals`: calls that have left the queue, which the model must fail with
the findings given. Every scheduler skips the calls that backpressure holds, and keeps their places.
"""

from collections import OrderedDict
from collections.abc import Container, Sequence

from msgspec import Struct

from clearspan_engines.findings.finding import Finding
from clearspan_engines.protocol.frames import Request, Response

from ..calls import Call, Resume
from ..tracing.records import PaddingFact, TensorFact
from ..tracing.waits import begin_wait
from .policy import DispatchReason

UNBATCHED: DispatchReason = "unbatched"
Refusals = list[tuple[Call, Finding]]


class Dispatch(Struct, gc=False):
    """A batch that is to be sent to an instance."""

    calls: list[Call]
    reason: DispatchReason
    # These replace the calls' own tensors if the scheduler has added to them. A request whose
    # `call` is negative only fills a gap in the batch. The others match `calls`, in order.
    requests: list[Request] | None = None
    # Any wait beyond this was for a sequence slot, and not for the batch to fill.
    max_batching_ns: int = 2**63
    # These are the inputs of a queued call that would have joined the batch, but for its shapes.
    left_out: tuple[TensorFact, ...] | None = None
    padding: PaddingFact | None = None


class Scheduler:
    """The base class of all schedulers, and itself the FIFO: it gives out one call at a time.

    Its class attributes let the model skip work that a scheduler does not need:

    - `sends_ahead`: a batch may go to a busy instance, because no later arrival could change it.
    - `gathers`: requests that arrive together may share a batch.
    - `has_deadlines`: the model must call `expire` and `next_deadline_ns`.
    - `follows_calls`: the model must call `answered` and `executed`.
    """

    sends_ahead = True
    gathers = False
    has_deadlines = False
    follows_calls = False
    # The model sets this callback, which is called when backpressure lets held calls start.
    resume: Resume = staticmethod(lambda: None)

    def __init__(self) -> None:
        self._queue: OrderedDict[Call, None] = OrderedDict()
        self.size = 0  # This counts the calls that wait.

    def add(self, call: Call, now_ns: int) -> None:
        """Queue a new call, or raise Fault to refuse it."""
        self._queue[call] = None
        self.size = len(self._queue)

    def remove(self, call: Call) -> Refusals:
        """Forget a cancelled call, and return the other calls that cannot run without it."""
        self._queue.pop(call, None)
        self.size = len(self._queue)
        return []

    def take(self, instance: int, now_ns: int, *, ahead: bool = False) -> Dispatch | None:
        """Remove and return the next batch for the instance at an index, if one is ready.

        With `ahead`, that instance is still busy, so a batch that could yet grow stays queued.
        """
        if not self.size:
            return None
        for call in self._queue:
            if not call.must_wait(self.resume):
                del self._queue[call]
                self.size -= 1
                return Dispatch([call], UNBATCHED)
            begin_wait(call.step, "backpressure", now_ns)
        return None

    def put_back(self, calls: Sequence[Call]) -> Refusals:
        """Queue again, at the front, open calls that were taken but never begun.

        Returns those that can no longer run.
        """
        for call in reversed(calls):
            self._queue[call] = None
            self._queue.move_to_end(call, last=False)
        self.size = len(self._queue)
        return []

    def waiting(self) -> list[Call]:
        """List the queued calls."""
        return list(self._queue)

    def has_open_sequences(self) -> bool:
        """Say whether any sequence has begun, and has neither ended nor expired."""
        return False

    def expire(self, now_ns: int) -> Refusals:
        """Remove and return the calls that have timed out."""
        return []

    def next_deadline_ns(self, now_ns: int) -> int | None:
        """Return the time at which `take` or `expire` must be called, even if nothing happens."""
        return None

    def answered(self, call: Call, response: Response) -> None:
        """See a response before the caller does, and remove the outputs that are not for it."""

    def executed(self, call: Call, now_ns: int, *, again: bool) -> bool:
        """Note that `execute` has returned for a call, and say whether it has been queued again.

        `again` means that the model has asked for the request to be rescheduled.
        """
        return False

    def measure(self, padding: PaddingFact, took_ns: int) -> None:
        """Note how long a batch with this `Dispatch.padding` held its instance."""

    def instance_lost(self, instance: int) -> Refusals:
        """Give up what depended on a dead worker's state, and return the calls that this fails."""
        return []

    def avoid(self, instances: Container[int]) -> None:
        """Note which instances have no worker now. `instance_lost` has been called for each."""
