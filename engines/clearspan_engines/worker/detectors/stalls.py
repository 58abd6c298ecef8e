"""Notices requests and loads that make no progress, and finds the line that they are on."""

import linecache
import re
import sys
import threading
import traceback
from collections.abc import Iterator
from operator import attrgetter
from time import monotonic_ns
from types import FrameType
from typing import NamedTuple

from ...findings.catalogue.workers import STALL
from ...findings.finding import clip
from ...findings.places import Place
from ..calls import Batch
from ..context import Desk
from ..ledger import Future
from ..places import awaiting_frames

_SECOND_NS = 10**9
_BLOCKED_LOOP_NS = _SECOND_NS // 4
_MAX_OTHER_LINES = 4
_MAX_SEARCHED_FUTURES = 64
_LOOP_IS_BLOCKED = "its event loop is blocked"
_WAITS_FOR_THREADS = ("/threading.py", "/queue.py", "/futures/_base.py")
_TAKES_A_LOCK = re.compile(r"\s*with [\w.]+:|.*\.acquire\(")


class Whereabouts(NamedTuple):
    doing: str
    place: Place | None
    frame: FrameType | None = None


class Stalls:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self._stall_ns = int(desk.limits.stall_secs * _SECOND_NS)
        self._loop_ping_ns = 0  # when an unanswered ping was sent to the event loop
        self._last_batches: set[Batch] = set()
        self._lines_loaded: set[Place | None] = set()
        self._load_stalled = False

    def check(self, batches: set[Batch], now_ns: int) -> None:
        """`batches` are those that are open."""
        self._ping_loop(now_ns)
        frames = sys._current_frames() if len(batches) > 1 else {}
        ahead_ns = 0  # the latest progress of an older batch, also of one that has just ended
        for batch in sorted(batches | self._last_batches, key=attrgetter("id")):
            if batch in batches:
                if ahead_ns > batch.progress_ns and _waits_its_turn(batch, frames):
                    batch.progress_ns = ahead_ns
                self._check_batch(batch, now_ns)
            ahead_ns = max(ahead_ns, batch.progress_ns)
        self._last_batches = batches
        if self._desk.loading:
            self._check_load(now_ns)

    def line_of(self, batch: Batch) -> str:
        return self._desk.places.show(self._locate(batch)[0].place)

    def _ping_loop(self, now_ns: int) -> None:
        if (loop := self._desk.loop.running) and not self._loop_ping_ns:
            self._loop_ping_ns = now_ns
            loop.call_soon_threadsafe(setattr, self, "_loop_ping_ns", 0)

    def _check_batch(self, batch: Batch, now_ns: int) -> None:
        desk = self._desk
        calls = batch.calls.copy()
        if batch.waits:  # for another model, whose every answer is progress
            return
        if any(call.paused or call.rescheduled for call in calls):
            batch.progress_ns = now_ns
        since_ns = batch.progress_ns
        if batch.is_idle():  # it waits its turn on a shared thread, which may be busy with others
            since_ns = max(since_ns, desk.progress_ns)
            if desk.bls.waiting_outside_batches() or all(call.cancelled for call in calls):
                return
        stalled = now_ns - since_ns > self._stall_ns
        if stalled and not batch.stalled:
            self._report(self._locate(batch), now_ns - since_ns, batch.ids)
        batch.stalled = stalled

    def _check_load(self, now_ns: int) -> None:
        desk = self._desk
        frames = sys._current_frames()
        main = self._on_main_thread("it is still loading", frames)
        if main.place not in self._lines_loaded:  # to reach a new line is progress
            self._lines_loaded.add(main.place)
            desk.progress_ns, self._load_stalled = now_ns, False
        silent_ns = now_ns - desk.progress_ns
        if silent_ns > self._stall_ns and not self._load_stalled:
            self._load_stalled = True
            others = self._in_futures(list(desk.ledger.live.copy().values()), frames)
            found = [where for where in (main, *others) if where.place]
            self._report(found or [main], silent_ns, ())

    def _locate(self, batch: Batch) -> list[Whereabouts]:
        """What may be holding a batch up, the likeliest first."""
        frames = sys._current_frames()
        if found := [where for where in self._candidates(batch, frames) if where.place]:
            return found
        if batch.executing:
            return [self._on_main_thread("`execute` is still running", frames)]
        senders = (call.sender.place for call in batch.calls.copy() if call.sender)
        return [Whereabouts("it holds a sender that has not sent FINAL", next(senders, None))]

    def _candidates(self, batch: Batch, frames: dict[int, FrameType]) -> Iterator[Whereabouts]:
        desk = self._desk
        own, live = list(batch.live.copy().values()), list(desk.ledger.live.copy().values())
        if self._loop_ping_ns and monotonic_ns() - self._loop_ping_ns > _BLOCKED_LOOP_NS:
            yield self._on_thread(_LOOP_IS_BLOCKED, frames.get(desk.loop.thread_id))
        elif monotonic_ns() - desk.progress_ns > self._stall_ns // 2:
            # The model's own loops get no ping, but a task that is running has its loop to itself.
            for future in live:
                if getattr(future.coroutine(), "cr_running", False):
                    yield self._on_thread(_LOOP_IS_BLOCKED, frames.get(future.thread_id))
        yield from self._in_futures(own, frames)
        if batch.executing:
            yield self._on_main_thread("`execute` is stuck", frames)
        # It may be waiting for another's work. Threads that have sent responses are tried first.
        others = [future for future in live if future.batch is not batch]
        yield from self._in_futures(sorted(others, key=lambda future: bool(future.served)), frames)

    def _in_futures(
        self, futures: list[Future], frames: dict[int, FrameType]
    ) -> Iterator[Whereabouts]:
        """The newest first: an older future is probably just waiting for it."""
        for future in reversed(futures[-_MAX_SEARCHED_FUTURES:]):
            doing = f"{future.kind} `{future.name}` is waiting"
            coroutine = future.coroutine()
            if coroutine is None or getattr(coroutine, "cr_running", False):
                yield self._on_thread(doing, frames.get(future.thread_id))
            else:
                yield Whereabouts(doing, self._desk.places.in_coroutine(coroutine))

    def _on_main_thread(self, doing: str, frames: dict[int, FrameType]) -> Whereabouts:
        return self._on_thread(doing, frames.get(threading.main_thread().ident or 0))

    def _on_thread(self, doing: str, frame: FrameType | None) -> Whereabouts:
        return Whereabouts(doing, self._desk.places.in_stack(frame), frame)

    def _report(self, found: list[Whereabouts], silent_ns: int, calls: tuple[int, ...]) -> None:
        desk = self._desk
        doing, place, frame = found[0]
        others = dict.fromkeys(where.place for where in found if where.place != place)
        finding = desk.finding(
            STALL,
            f"model `{desk.model}` has made no progress for {silent_ns / _SECOND_NS:.1f} s: {doing}"
            + (f" at {desk.places.show(place)}" if place else ""),
            "move blocking calls off the loop with `await asyncio.to_thread(...)`"
            if doing == _LOOP_IS_BLOCKED
            else "see what that line waits for; if it is only slow, raise --stall-secs",
            instance=desk.load.instance,
            also_waiting_at=list(map(desk.places.show, others))[:_MAX_OTHER_LINES] or None,
        )
        if frame is not None:
            finding.traceback = clip("".join(traceback.format_stack(frame, limit=20)), 8000)
        desk.report(desk.places.point(finding, place), calls)


def _waits_its_turn(batch: Batch, frames: dict[int, FrameType]) -> bool:
    """Whether it has yet to answer, and waits for something that other requests may be using."""
    futures = list(batch.live.copy().values())
    if batch.executing or not futures or any(call.response_count for call in batch.calls.copy()):
        return False
    newest = futures[-1]
    if newest.state == "created":
        return True
    if awaiting := [frame.f_code for frame, _ in awaiting_frames(newest.coroutine())]:
        # A timer or a socket is its own.
        return awaiting[-1].co_name not in ("sleep", "_wait_for_data")
    frame = frames.get(newest.thread_id)
    if frame is None:
        return False
    file = frame.f_code.co_filename
    line = linecache.getline(file, frame.f_lineno)
    return file.endswith(_WAITS_FOR_THREADS) or bool(_TAKES_A_LOCK.match(line))
