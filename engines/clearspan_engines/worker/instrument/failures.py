"""Ends the requests that can never be answered: their future died, or their sender is gone.

An exception in a task is not a fault if the model awaits it, and a request is not lost while
other code may still answer it. So a failure is only a suspect until one of these is certain:

- its request's sender has been collected;
- nothing handled it, and nothing of its batch is still running;
- nothing at all is running in this worker.

A shared thread or task that dies also loses the requests that are handed to it later.
"""

from __future__ import annotations

import gc
import itertools
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from time import monotonic_ns
from typing import TYPE_CHECKING, Any

from ...findings.catalogue import lifecycles as codes
from ...findings.finding import Finding
from ..ledger import Future
from ..places import is_our_own, summarize

if TYPE_CHECKING:
    from ..calls import Call
    from ..context import Desk

# How long the model has to read an exception from a `concurrent.futures.Future`.
_UNREAD_GRACE_NS = 1_000_000_000
_MAX_SUSPECTS = 4096


class Holder:
    """An object through which the model can answer a call: its request, or its sender."""

    __slots__ = ()

    def held_call(self) -> Call | None:
        raise NotImplementedError


class Failure:
    def __init__(self, future: Future, finding: Finding, calls: list[Call], task: Any) -> None:
        self.future = future
        self.finding = finding
        self.calls = calls  # those whose sender it held
        self.at_ns = monotonic_ns()
        self.is_models = bool(calls) or "where" in finding.context  # and not some library's
        self.unhandled = False
        self.unread = False  # it lies in a `concurrent.futures.Future`
        self.reported = False
        self._task: Callable[[], Any] | None = weakref.ref(task) if task else None

    def is_unseen(self) -> bool:
        task = self._task() if self._task else None
        return self.unhandled or bool(task is not None and task._log_traceback)

    def is_ignored(self) -> bool:
        return self.is_unseen() or (self.unread and self.age_ns() > _UNREAD_GRACE_NS)

    def age_ns(self) -> int:
        return monotonic_ns() - self.at_ns

    def served_many(self) -> bool:
        """Whether it worked for requests other than those that started it."""
        served = (*self.future.served, *(call.id for call in self.calls))
        return any(call not in self.future.calls for call in served)


class Failures:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self._suspects: deque[Failure] = deque(maxlen=_MAX_SUSPECTS)
        self._last_dead: Failure | None = None

    def add(
        self, future: Future, error: BaseException, *, task: Any = None, unhandled: bool = False
    ) -> Failure:
        """Note that a future raised. Call this where it ran, while its frames are there."""
        desk = self._desk
        finding = desk.explain(
            codes.FUTURE_FAILED,
            error,
            f"{future.kind} `{future.name}` of model `{desk.model}` died of",
            "catch the exception there, and send it as an error with the FINAL flag",
            created_at=desk.places.show(future.place),
        )
        failure = Failure(future, finding, list(dict.fromkeys(_held_calls(error))), task)
        failure.unhandled = unhandled
        failure.reported = getattr(error, "reported", False)
        for call in failure.calls:
            call.failure = failure
        if future.batch:
            future.batch.failure = failure
        self._suspects.append(failure)
        desk.ledger.close(future, "failed", summarize(error))
        desk.soon(self.review)
        return failure

    def confirm_unhandled(self, failure: Failure) -> None:
        failure.unhandled = True
        self._suspects.append(failure)  # from a finalizer, so at any point of any thread
        self._desk.soon(self.review)

    def review(self) -> None:
        for _ in range(len(self._suspects)):
            failure = self._suspects.popleft()
            if not self._settle(failure):
                self._suspects.append(failure)
        if dead := self._dead_server():
            for call in list(self._desk.calls.values()):
                if self._waits_for(dead, call):
                    self._end(call, dead)

    def sender_collected(self, call: Call) -> None:
        if call.ended:
            return
        failure = call.failure or call.batch.failure or self._dead_server()
        if failure and not call.cancelled:
            self._end(call, failure)
        else:
            call.abandon(self._dropped(call))

    def _settle(self, failure: Failure) -> bool:
        """Returns whether there is no more to do about it."""
        desk, batch = self._desk, failure.future.batch
        idle = batch is None or batch.is_idle()
        nothing_runs = not desk.ledger.live and not desk.executing
        ignored = failure.is_models and failure.is_ignored()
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
            if failure.is_models and not failure.reported:
                failure.reported = True
                desk.report(failure.finding, failure.future.calls)
        # Its batch may have more to do, and a promise may be about to take the exception.
        is_old = failure.age_ns() > 2 * _UNREAD_GRACE_NS
        return batch is None or not batch.calls or (idle and is_old)

    def _dead_server(self) -> Failure | None:
        """The thread or task that died, if it seems to have been the one to answer requests."""
        dead = self._last_dead
        return dead if dead and (dead.served_many() or self._desk.sent_ns < dead.at_ns) else None

    def _waits_for(self, dead: Failure, call: Call) -> bool:
        desk = self._desk
        if not call.batch.is_idle() or call.rescheduled:
            return False
        live = list(desk.ledger.live.copy().values())
        if not live and dead.served_many():
            return True
        # Less sure, so only in place of a stall. A dead task leaves its loop's thread running.
        is_alone = all((f.kind, f.thread_id) == ("thread", dead.future.thread_id) for f in live)
        silent_ns = monotonic_ns() - call.batch.progress_ns
        return is_alone and silent_ns > desk.limits.stall_secs * 1e9

    def _end(self, call: Call, failure: Failure) -> None:
        failure.reported = True
        call.fail(failure.finding)

    def _dropped(self, call: Call) -> Finding:
        desk = self._desk
        taken_at = call.sender.place if call.sender else None
        if taken_at is None and not desk.signature.decoupled:
            return desk.finding(
                codes.BAD_EXECUTE_RETURN,
                f"`execute` of model `{desk.model}` returned None in place of a response",
                "return a list with one InferenceResponse for each request",
            )
        count = call.response_count
        finding = desk.finding(
            codes.SENDER_DROPPED,
            f"model `{desk.model}` dropped a response sender without the FINAL flag, after "
            f"{count} response{'' if count == 1 else 's'}, so the request could never end",
            "on every path, early returns too, end with "
            "`sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)`",
            responses=count,
            last_sent_at=desk.places.show(call.last_sent_at),
        )
        return desk.places.point(finding, taken_at)


def _held_calls(error: BaseException) -> Iterator[Call]:
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if not is_our_own(frame):  # which may hold a request that is only half made
            yield from _calls_among(list(frame.f_locals.values()), depth=3)


def _calls_among(values: Any, depth: int) -> Iterator[Call]:
    for value in itertools.islice(values, 256):
        kind = type(value)
        if issubclass(kind, Holder):
            if call := value.held_call():
                yield call
        elif depth > 1 and kind in (list, tuple, dict):
            yield from _calls_among(list(value.values()) if kind is dict else value, depth - 1)
        elif depth > 1 and kind.__name__ != "TritonPythonModel":  # which holds everyone's
            yield from _calls_among(_attributes(value), 1)


def _attributes(value: object) -> list[object]:
    """As of a work item, or a thread, that carries a sender. No `__getattr__` is run."""
    try:
        return list(object.__getattribute__(value, "__dict__").values())
    except AttributeError:
        return gc.get_referents(value) if hasattr(type(value), "__slots__") else []
