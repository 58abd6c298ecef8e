"""The interface of a model's queue, and the plain one. The time is always passed in.

Every scheduler passes over the calls that backpressure holds, and keeps their places.
"""

from collections import OrderedDict
from collections.abc import Container, Sequence

from msgspec import Struct

from clearspan_engines.findings.finding import Finding
from clearspan_engines.protocol.frames import Request, Response

from ..calls import Call, Resume
from .policy import DispatchReason

UNBATCHED: DispatchReason = "unbatched"
Refusals = list[tuple[Call, Finding]]


class Dispatch(Struct, gc=False):
    calls: list[Call]
    reason: DispatchReason
    # What the engine gets, if that is not just the calls' own tensors. A request whose `call` is
    # negative only fills a gap in the batch; the others stand for the calls, in order.
    requests: list[Request] | None = None
    # How long a call can have waited for this batch to fill, if it may have waited for a slot too.
    max_batching_ns: int = 2**63


class Scheduler:
    """First come, first served, one at a time."""

    # Whether the next batch may go to a busy instance: true only if nothing that arrives later
    # could change that batch.
    sends_ahead = True
    gathers = False  # whether requests that arrive together may share a batch
    has_deadlines = False  # whether it needs `expire` and `next_deadline_ns`
    follows_calls = False  # whether it needs `answered` and `executed`
    # The model sets this callback, which is called when backpressure lets held calls start.
    resume: Resume = staticmethod(lambda: None)

    def __init__(self) -> None:
        self._queue: OrderedDict[Call, None] = OrderedDict()
        self.size = 0  # how many calls wait

    def add(self, call: Call, now_ns: int) -> None:
        """Raises Fault to refuse the call."""
        self._queue[call] = None
        self.size = len(self._queue)

    def remove(self, call: Call) -> Refusals:
        """Take out a waiting call. Returns the others that cannot run without it."""
        self._queue.pop(call, None)
        self.size = len(self._queue)
        return []

    def take(self, instance: int, now_ns: int, *, ahead: bool = False) -> Dispatch | None:
        if not self.size:
            return None
        for call in self._queue:
            if not call.must_wait(self.resume):
                del self._queue[call]
                self.size -= 1
                return Dispatch([call], UNBATCHED)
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
        return list(self._queue)

    def expire(self, now_ns: int) -> Refusals:
        return []

    def next_deadline_ns(self, now_ns: int) -> int | None:
        """When `take` or `expire` may answer differently with no other event."""
        return None

    def answered(self, call: Call, response: Response) -> None:
        """Sees each response first, and may take from it what is not for the client."""

    def executed(self, call: Call, now_ns: int, *, again: bool) -> bool:
        """`execute` is through with the call. Returns whether it was queued `again`."""
        return False

    def instance_lost(self, instance: int) -> Refusals:
        return []

    def avoid(self, instances: Container[int]) -> None:
        """These, and no others, have no worker now. Each has been through `instance_lost`."""
