"""The worker's housekeeping thread: leaks, stalls and memory growth."""

import faulthandler
import gc
import mmap
import os
import queue
import sys
import threading
import traceback
from collections.abc import Iterator
from time import monotonic_ns
from types import FrameType
from typing import Any

from ..contract.catalogue.workers import MEMORY_GROWTH, STALL
from ..contract.findings import clip
from ..contract.places import Place
from .calls import Batch
from .desk import Desk
from .growth import MemorySeries

_TICK_SECS = 0.25
_TICKS_BETWEEN_TRIMS = 8
_SECOND_NS = 10**9


class Watchdog:
    def __init__(self, desk: Desk, dump_fd: int) -> None:
        self._desk = desk
        self._dump_fd = dump_fd
        self._stall_ns = int(desk.limits.stall_secs * _SECOND_NS)
        self._ticks = 0
        self._loop_ping_ns = 0  # when an unanswered ping was sent to the event loop
        self._next_collection_ns = 0
        self._load_stalled = False
        self._memory = MemorySeries()
        self._statm = os.open("/proc/self/statm", os.O_RDONLY)
        self._until_sample = MemorySeries.SAMPLE_EVERY
        self._most_open = 0

    def run(self) -> None:
        due_ns = 0
        while True:
            try:
                if monotonic_ns() >= due_ns:
                    due_ns = monotonic_ns() + int(_TICK_SECS * _SECOND_NS)
                    self._tick(monotonic_ns())
                self._desk.chores.get(timeout=max(0, due_ns - monotonic_ns()) / _SECOND_NS)()
            except queue.Empty:
                pass
            except Exception:  # without this thread, lost requests would wait for ever
                self._desk.log("error", "worker", traceback.format_exc())

    def count_requests(self, count: int) -> None:
        """Sample memory by requests, not by time: a burst can be over within one tick."""
        self._until_sample -= count
        if self._until_sample > 0:
            return
        self._until_sample = MemorySeries.SAMPLE_EVERY
        desk = self._desk
        if len(desk.calls) > self._most_open:  # more streams at once do need more memory
            self._most_open = len(desk.calls)
            self._memory = MemorySeries()
        _, resident, shared = map(int, os.pread(self._statm, 64, 0).split()[:3])
        if leak := self._memory.add((resident - shared) * mmap.PAGESIZE):
            requests, sizes = leak
            each_kib = (sizes[-1] - sizes[0]) / requests / 1024
            finding = desk.finding(
                MEMORY_GROWTH,
                f"the memory of model `{desk.model}` grows with every request: from "
                f"{sizes[0] >> 20} to {sizes[-1] >> 20} MiB, about {each_kib:,.0f} KiB each",
                "look for a list, dict or cache that gains an entry with each request",
                instance=desk.load.instance,
                sizes_mib=[size >> 20 for size in sizes],
            )
            desk.report(finding)

    def describe_calls(self) -> list[dict[str, Any]]:
        """What each open call is doing now."""
        desk = self._desk
        frames = sys._current_frames()
        return [
            {"call": call.id, "where": desk.places.show(self._locate(call.batch, frames)[1])}
            for call in list(desk.calls.values())
        ]

    def executing_line(self) -> str:
        desk = self._desk
        batch = desk.executing or next((call.batch for call in list(desk.calls.values())), None)
        return desk.places.show(self._locate(batch, sys._current_frames())[1]) if batch else ""

    def _tick(self, now_ns: int) -> None:
        desk = self._desk
        # This thread is blind while the model holds the GIL. Then it cannot re-arm the timer
        # either, which fires and writes every thread's stack to the gateway.
        timeout_secs = desk.limits.stall_secs + 2 * _TICK_SECS
        faulthandler.dump_traceback_later(timeout_secs, file=self._dump_fd)
        self._ping_loop(now_ns)
        desk.failures.review()
        batches = {call.batch for call in list(desk.calls.values())}
        if executing := desk.executing:
            batches.add(executing)
        self._collect_cycles(batches, now_ns)
        for batch in batches:
            self._check_batch(batch, now_ns)
        if desk.loading:
            self._check_load(now_ns)
        desk.link.flush()
        self._ticks += 1
        if self._ticks % _TICKS_BETWEEN_TRIMS == 0:
            desk.link.memory.trim()

    def _ping_loop(self, now_ns: int) -> None:
        if (loop := self._desk.loop.running) and not self._loop_ping_ns:
            self._loop_ping_ns = now_ns
            loop.call_soon_threadsafe(setattr, self, "_loop_ping_ns", 0)

    def _collect_cycles(self, batches: set[Batch], now_ns: int) -> None:
        """A dropped sender in a reference cycle is found only by the collector."""
        if now_ns >= self._next_collection_ns and any(
            batch.is_idle() and now_ns - batch.progress_ns > _SECOND_NS for batch in batches
        ):
            gc.collect()
            took_ns = monotonic_ns() - now_ns  # long with a large heap: spend at most 1% on it
            self._next_collection_ns = now_ns + max(_SECOND_NS, 100 * took_ns)

    def _check_batch(self, batch: Batch, now_ns: int) -> None:
        desk = self._desk
        calls = batch.calls.copy()
        if batch.waits or any(call.paused or call.rescheduled for call in calls):
            batch.progress_ns = now_ns
        since_ns = batch.progress_ns
        if batch.is_idle():  # it waits its turn on a shared thread, which may be busy with others
            since_ns = max(since_ns, desk.progress_ns)
            if desk.outcalls.waiting_outside_batches() or all(call.cancelled for call in calls):
                return
        stalled = now_ns - since_ns > self._stall_ns
        if stalled and not batch.stalled:
            doing, place, frame = self._locate(batch, sys._current_frames())
            self._report_stall(doing, place, frame, now_ns - since_ns, batch.ids)
        batch.stalled = stalled

    def _check_load(self, now_ns: int) -> None:
        silent_ns = now_ns - self._desk.progress_ns
        if silent_ns > self._stall_ns and not self._load_stalled:
            self._load_stalled = True
            frame = sys._current_frames().get(threading.main_thread().ident or 0)
            place = self._desk.places.in_stack(frame)
            self._report_stall("it is still loading", place, frame, silent_ns, ())

    def _locate(
        self, batch: Batch, frames: dict[int, FrameType]
    ) -> tuple[str, Place | None, FrameType | None]:
        for doing, frame, coroutine in self._candidates(batch, frames):
            places = self._desk.places
            if place := places.in_stack(frame) or places.in_coroutine(coroutine):
                return doing, place, frame
        if batch.executing:
            return (
                "`execute` is still running",
                None,
                frames.get(threading.main_thread().ident or 0),
            )
        senders = (call.sender.place for call in batch.calls.copy() if call.sender)
        return "it holds a sender that has not sent FINAL", next(senders, None), None

    def _candidates(
        self, batch: Batch, frames: dict[int, FrameType]
    ) -> Iterator[tuple[str, FrameType | None, Any]]:
        """What may be holding a batch up, the likeliest first."""
        if self._loop_ping_ns and monotonic_ns() - self._loop_ping_ns > _TICK_SECS * _SECOND_NS:
            yield "its event loop is blocked", frames.get(self._desk.loop.thread_id), None
        # The newest first: an older future is probably just waiting for it.
        for future in reversed(list((batch.live or self._shared_futures(batch)).values())):
            task = future.task() if future.task else None
            doing = f"{future.kind} `{future.name}` is waiting"
            yield doing, frames.get(future.thread_id), task.get_coro() if task else None
        if batch.executing:
            yield "`execute` is stuck", frames.get(threading.main_thread().ident or 0), None

    def _shared_futures(self, batch: Batch) -> dict[int, Any]:
        if batch.executing:
            return {}
        # Threads that have sent responses come last, so they are tried first.
        futures = sorted(self._desk.ledger.live.copy().values(), key=lambda f: bool(f.served))
        return {future.id: future for future in futures}

    def _report_stall(
        self,
        doing: str,
        place: Place | None,
        frame: FrameType | None,
        silent_ns: int,
        calls: tuple[int, ...],
    ) -> None:
        desk = self._desk
        finding = desk.finding(
            STALL,
            f"model `{desk.model}` has made no progress for {silent_ns / _SECOND_NS:.1f} s: {doing}"
            + (f" at {desk.places.show(place)}" if place else ""),
            "move blocking calls off the loop with `await asyncio.to_thread(...)`"
            if "event loop" in doing
            else "see what that line waits for; if it is only slow, raise --stall-secs",
            instance=desk.load.instance,
        )
        if frame is not None:
            finding.traceback = clip("".join(traceback.format_stack(frame, limit=20)), 8000)
        desk.report(desk.places.point(finding, place), calls)
