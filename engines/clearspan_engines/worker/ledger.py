"""The future ledger: every task, thread, BLS call and response sender, from creation to its end.

A future is entered before it can start, so none can finish unseen. Each change of its state becomes
an event in the traces of its calls. The failure tracker and the stall detector read `live` to learn
whether any code is left that could answer a request.
"""

import itertools
import threading
from time import monotonic_ns
from typing import Any

from ..findings.finding import clip
from ..findings.places import Place
from ..protocol.events import Event, FutureKind, FutureState
from ..protocol.frames import Noted
from .link import Link
from .places import Places
from .state import TrackedFuture, WorkerCall, active_batch

# Past this many, a batch's futures show in the trace only when they end badly.
_MAX_SHOWN_FUTURES = 64
_RUNS_CODE = ("execute", "task", "thread", "job")


class _ThreadEntry(threading.local):
    """The tracked thread or pool job that the current thread last started to run."""

    future: TrackedFuture | None = None


class Ledger:
    """Tracks each future through `open`, `start` and `close`. Any thread may use it."""

    def __init__(self, link: Link, places: Places) -> None:
        self._link = link
        self._places = places
        self._ids = itertools.count(1)
        # These are the unfinished futures that run code, and so may yet answer a request.
        self.live: dict[int, TrackedFuture] = {}
        self.this_thread = _ThreadEntry()

    def open(
        self, kind: FutureKind, name: str, place: Place | None, call: WorkerCall | None = None
    ) -> TrackedFuture:
        """Enter a future that belongs to `call`, or else to the batch whose code is running."""
        batch = call.batch if call else active_batch()
        future = TrackedFuture(next(self._ids), kind, clip(name, 120), place, batch)
        if call:
            future.calls, future.shown = (call.id,), True
        elif batch:
            future.calls = batch.ids
            batch.future_count += 1
            future.shown = batch.future_count <= _MAX_SHOWN_FUTURES
        if kind in _RUNS_CODE:
            self.live[future.id] = future
            if batch:
                batch.live[future.id] = future
        self._note(future)
        return future

    def start(self, future: TrackedFuture) -> None:
        """Mark a future as running. Call this on the thread that runs it."""
        if future.state == "created":
            future.state = "running"
            future.thread_id = threading.get_ident()
            if future.kind in ("thread", "job"):
                self.this_thread.future = future
            self._note(future)

    def close(self, future: TrackedFuture, state: FutureState, detail: str = "") -> None:
        """Give a future its final state. Only the first call counts."""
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

    def _note(self, future: TrackedFuture, detail: str = "") -> None:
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
