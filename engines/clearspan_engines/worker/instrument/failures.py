"""Ends the requests that can never be answered: their future died, or their sender is gone.

An exception in a task is not a fault if the model awaits it, and a request is not lost while
other code may still answer it. So a failure is only a suspect until one of these is certain:

- its request's sender has been collected;
- nothing handled it, and nothing of its batch is still running;
- nothing at all is running in this worker.

A shared thread or task that dies also loses the requests that are handed to it later.
"""

import gc
import itertools
import traceback
import weakref
from collections import deque
from collections.abc import Iterator
from time import monotonic_ns
from typing import Any

from ...findings.catalogue import lifecycles as codes
from ...findings.finding import Finding
from ...findings.places import Place
from ..ledger import Ledger
from ..places import is_our_own, summarize
from ..reporter import Reporter
from ..responder import Responder, SendRefused
from ..state import FutureFailure, TrackedFuture, WorkerCall, WorkerState

# The model has this long to read an exception from a `concurrent.futures.Future`.
_UNREAD_GRACE_NS = 1_000_000_000
_MAX_SUSPECTS = 4096


class CallHolder:
    """An object through which the model can answer a call: its request, or its sender."""

    __slots__ = ()

    def held_call(self) -> WorkerCall | None:
        """Return the call that whoever holds this object is expected to answer."""
        raise NotImplementedError


class FailureTracker:
    """Keeps the failures that are suspects, and ends their requests once that is certain."""

    def __init__(
        self, state: WorkerState, reporter: Reporter, ledger: Ledger, responder: Responder
    ) -> None:
        self._state, self._reporter = state, reporter
        self._ledger, self._responder = ledger, responder
        self._suspects: deque[FutureFailure] = deque(maxlen=_MAX_SUSPECTS)
        self._last_dead: FutureFailure | None = None

    def add(
        self,
        future: TrackedFuture,
        error: BaseException,
        *,
        task: Any = None,
        unhandled: bool = False,
    ) -> FutureFailure:
        """Record that a future raised. Call this where it ran, while its frames still exist."""
        finding = self._reporter.explain(
            codes.FUTURE_FAILED,
            error,
            f"{future.kind} `{future.name}` of model `{self._reporter.model}` died of",
            "catch the exception there, and send it as an error with the FINAL flag"
            if self._state.signature.decoupled
            else "fix that line, or wait for that code's result and handle the exception",
            created_at=self._reporter.places.show(future.place),
        )
        calls, reported = list(dict.fromkeys(_held_calls(error))), isinstance(error, SendRefused)
        task = weakref.ref(task) if task else None
        failure = FutureFailure(future, finding, calls, monotonic_ns(), task, unhandled, reported)
        for call in calls:
            call.failure = failure
        if future.batch:
            future.batch.failure = failure
        self._suspects.append(failure)
        self._ledger.close(future, "failed", summarize(error))
        self._reporter.soon(self.review)
        return failure

    def confirm_unhandled(self, failure: FutureFailure) -> None:
        """Record that nothing will handle this failure. A finalizer may call this."""
        failure.unhandled = True
        self._suspects.append(failure)
        self._reporter.soon(self.review)

    def review(self) -> None:
        """Look at each suspect again. Only the watchdog's thread calls this."""
        for _ in range(len(self._suspects)):
            failure = self._suspects.popleft()
            if not self._resolve(failure):
                self._suspects.append(failure)
        if dead := self._dead_consumer():
            for call in list(self._state.calls.values()):
                if self._waits_for(dead, call):
                    self._end(call, dead)

    def has_suspects(self) -> bool:
        """Return whether some failure may yet turn out to be unhandled."""
        return bool(self._suspects)

    def watch_sender(self, call: WorkerCall, sender: object, taken_at: Place | None) -> None:
        """Hold the object that answers `call` weakly, and end the call if it is ever collected."""
        if call.sender is None and not call.ended:
            call.sender = self._ledger.open("sender", "response sender", taken_at, call)
            # The collector may run at any point of any thread, so the watchdog does the work.
            call.sender_ref = weakref.ref(
                sender, lambda _: self._reporter.soon(lambda: self._sender_collected(call))
            )
        elif call.sender is not None and call.sender.place is None:
            call.sender.place = taken_at

    def _sender_collected(self, call: WorkerCall) -> None:
        if call.ended:
            return
        failure = call.failure or call.batch.failure or self._dead_consumer()
        if failure and not call.cancelled:
            self._end(call, failure)
        else:
            self._responder.abandon(call, self._explain_dropped_sender(call))

    def _resolve(self, failure: FutureFailure) -> bool:
        """End the calls that a failure has stranded, and return whether it can be forgotten."""
        batch, age_ns = failure.future.batch, monotonic_ns() - failure.at_ns
        idle = batch is None or batch.is_idle()
        nothing_runs = not self._ledger.live and not self._state.executing
        left_unread = failure.unread and age_ns > _UNREAD_GRACE_NS
        ignored = failure.concerns_model() and (failure.is_unseen() or left_unread)
        if ignored and failure.future.kind in ("task", "thread"):
            self._last_dead = failure
        stranded = [call for call in failure.calls if not call.ended]
        if not stranded and batch and ignored and nothing_runs:
            # Their senders are in some table of the model's, and nothing is left to look in it.
            stranded = [call for call in batch.calls.copy() if not call.rescheduled]
        if stranded:
            if not (idle and (ignored or nothing_runs)):
                return False
            for call in stranded:
                self._end(call, failure)
        elif failure.is_unseen():
            if not (idle or failure.unhandled):
                return False
            if failure.concerns_model() and not failure.reported:
                failure.reported = True
                self._reporter.report(failure.finding, failure.future.calls)
        # Its batch may have more to do, and a concurrent future may be about to take the exception.
        is_old = age_ns > 2 * _UNREAD_GRACE_NS
        return batch is None or not batch.calls or (idle and is_old)

    def _dead_consumer(self) -> FutureFailure | None:
        """Return the last thread or task that died, if it seems to have answered the requests."""
        dead = self._last_dead
        return (
            dead if dead and (dead.served_many() or self._state.last_send_ns < dead.at_ns) else None
        )

    def _waits_for(self, dead: FutureFailure, call: WorkerCall) -> bool:
        """Return whether a call seems to have been handed to the dead consumer."""
        if not call.batch.is_idle() or call.rescheduled:
            return False
        live = list(self._ledger.live.copy().values())
        if not live and dead.served_many():
            return True
        # This is less certain, so it only takes the place of a stall. A dead task leaves its loop's
        # thread running.
        is_alone = all((f.kind, f.thread_id) == ("thread", dead.future.thread_id) for f in live)
        silent_ns = monotonic_ns() - call.batch.progress_ns
        return is_alone and silent_ns > self._reporter.limits.stall_secs * 1e9

    def _end(self, call: WorkerCall, failure: FutureFailure) -> None:
        failure.reported = True
        self._responder.fail(call, failure.finding)

    def _explain_dropped_sender(self, call: WorkerCall) -> Finding:
        taken_at = call.sender.place if call.sender else None
        if taken_at is None and not self._state.signature.decoupled:
            return self._reporter.finding(
                codes.BAD_EXECUTE_RETURN,
                f"`execute` of model `{self._reporter.model}` returned None in place of a response",
                "return a list with one InferenceResponse for each request",
            )
        count = call.response_count
        finding = self._reporter.finding(
            codes.SENDER_DROPPED,
            f"model `{self._reporter.model}` dropped a response sender without the FINAL flag, "
            f"after {count} response{'' if count == 1 else 's'}, so the request could never end",
            "on every path, early returns too, end with "
            "`sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)`",
            responses=count,
            last_sent_at=self._reporter.places.show(call.last_sent_at),
        )
        return self._reporter.places.point(finding, taken_at)


def _held_calls(error: BaseException) -> Iterator[WorkerCall]:
    """Find the calls whose requests or senders are in the frames of a traceback."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if not is_our_own(frame):  # Our own frames may hold a request that is only half made.
            yield from _calls_among(list(frame.f_locals.values()), depth=3)


def _calls_among(values: Any, depth: int) -> Iterator[WorkerCall]:
    for value in itertools.islice(values, 256):
        kind = type(value)
        if issubclass(kind, CallHolder):
            if call := value.held_call():
                yield call
        elif depth > 1 and kind in (list, tuple, dict):
            yield from _calls_among(list(value.values()) if kind is dict else value, depth - 1)
        elif depth > 1 and kind.__name__ != "TritonPythonModel":  # The model holds all senders.
            yield from _calls_among(_attributes(value), 1)


def _attributes(value: object) -> list[object]:
    """Return the attributes of, say, a work item that carries a sender, with no `__getattr__`."""
    try:
        return list(object.__getattribute__(value, "__dict__").values())
    except AttributeError:
        return gc.get_referents(value) if hasattr(type(value), "__slots__") else []
