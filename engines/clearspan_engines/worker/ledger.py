"""The future ledger: every task, thread, model call and sender, from creation to its end.

A future is entered before it can start, so none can finish unseen.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from contextvars import ContextVar
from time import monotonic_ns
from typing import TYPE_CHECKING, Any

from ..findings.finding import clip
from ..findings.places import Place
from ..protocol.events import Event, FutureKind, FutureState
from ..protocol.frames import Noted
from .link import Link
from .places import Places

if TYPE_CHECKING:
    from .calls import Batch, Call

# Tasks inherit this, and the hooks carry it into threads.
current_batch: ContextVar[Batch | None] = ContextVar("current_batch", default=None)

# Past this many, a batch's futures show in the trace only when they end badly.
_MAX_SHOWN_FUTURES = 64
_RUNS_CODE = ("execute", "task", "thread", "job")


class Future:
    __slots__ = (
        "batch",
        "calls",
        "id",
        "kind",
        "name",
        "place",
        "served",
        "shown",
        "state",
        "task",
        "thread_id",
    )

    def __init__(
        self, id: int, kind: FutureKind, name: str, place: Place | None, batch: Batch | None
    ) -> None:
        self.id = id
        self.kind = kind
        self.name = name
        self.place = place  # the line that made it
        self.batch = batch  # None if it belongs to the instance
        self.calls = batch.ids if batch else ()
        self.state: FutureState = "created"
        self.shown = batch is not None
        self.task: Callable[[], Any] | None = None  # a weak reference
        self.thread_id = 0
        self.served: tuple[int, ...] = ()  # the first two calls that this thread has sent for

    def coroutine(self) -> Any:
        task = self.task() if self.task else None
        return task.get_coro() if task else None


class Ledger:
    def __init__(self, link: Link, places: Places) -> None:
        self._link = link
        self._places = places
        self._ids = itertools.count(1)
        # Those that run code, and so may yet answer a request.
        self.live: dict[int, Future] = {}
        self._of_thread = threading.local()

    def open(
        self, kind: FutureKind, name: str, place: Place | None, call: Call | None = None
    ) -> Future:
        batch = call.batch if call else active_batch()
        future = Future(next(self._ids), kind, clip(name, 120), place, batch)
        if call:
            future.calls = (call.id,)
        elif batch:
            batch.future_count += 1
            future.shown = batch.future_count <= _MAX_SHOWN_FUTURES
        if kind in _RUNS_CODE:
            self.live[future.id] = future
            if batch:
                batch.live[future.id] = future
        self._note(future)
        return future

    def start(self, future: Future) -> None:
        """Call this on the thread that runs the future."""
        if future.state == "created":
            future.state = "running"
            future.thread_id = threading.get_ident()
            if future.kind in ("thread", "job"):
                self._of_thread.future = future
            self._note(future)

    def close(self, future: Future, state: FutureState, detail: str = "") -> None:
        if future.state not in ("created", "running"):
            return
        future.state = state
        self.live.pop(future.id, None)
        if future.batch:
            future.batch.live.pop(future.id, None)
            future.shown |= state in ("failed", "leaked")
        self._note(future, detail)
        # Nothing else may follow for a while, and the request's record is about to be stored.
        if future.batch and not future.batch.live and future.kind in _RUNS_CODE:
            self._link.flush()

    def of_this_thread(self) -> Future | None:
        future: Future | None = getattr(self._of_thread, "future", None)
        return future

    def _note(self, future: Future, detail: str = "") -> None:
        if not future.shown:
            return
        attributes: dict[str, Any] = {"id": future.id, "kind": future.kind, "state": future.state}
        if future.state != "running":
            attributes["name"] = future.name
            if future.place:
                attributes["where"] = self._places.show(future.place)
        if detail:
            attributes["detail"] = clip(detail, 300)
        event = Event(monotonic_ns(), "future", attributes, len(future.calls) > 1)
        self._link.post(Noted(future.calls, event))


def active_batch() -> Batch | None:
    """The batch that the running code works for. Code that outlives it works for the instance."""
    batch = current_batch.get()
    return batch if batch and batch.is_active() else None
