"""The worker's housekeeping thread: leaks, stalls and memory growth."""

import faulthandler
import gc
import mmap
import os
import queue
from time import monotonic_ns

from ..findings.catalogue.workers import MEMORY_GROWTH
from .calls import Batch
from .context import Desk
from .detectors.memory_growth import MemorySeries, bytes_per_request
from .detectors.stalls import Stalls

_TICK_SECS = 0.25
_TICKS_BETWEEN_TRIMS = 8
_SECOND_NS = 10**9


class Watchdog:
    def __init__(self, desk: Desk, dump_fd: int) -> None:
        self._desk = desk
        self._dump_fd = dump_fd
        self._stalls = Stalls(desk)
        self._ticks = 0
        self._next_collection_ns = 0
        self._memory = MemorySeries()
        self._statm = os.open("/proc/self/statm", os.O_RDONLY)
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
            except Exception as error:  # without this thread, lost requests would wait for ever
                self._desk.report_bug(error)

    def count_requests(self, count: int) -> None:
        if leak := self._memory.add(count, self._private_bytes):
            desk = self._desk
            sizes = [sample.size for sample in leak]
            each_kib = bytes_per_request(leak[0], leak[-1]) / 1024
            finding = desk.finding(
                MEMORY_GROWTH,
                f"the memory of model `{desk.model}` grows with every request: from "
                f"{sizes[0] >> 20} to {sizes[-1] >> 20} MiB, about {each_kib:,.0f} KiB each",
                "look for a list, dict or cache that gains an entry with each request",
                instance=desk.load.instance,
                sizes_mib=[size >> 20 for size in sizes],
            )
            desk.report(finding)

    def describe_calls(self) -> dict[int, str]:
        """What each open call is doing now."""
        calls = list(self._desk.calls.values())
        return {call.id: self._stalls.line_of(call.batch) for call in calls}

    def executing_line(self) -> str:
        desk = self._desk
        batch = desk.executing or next((call.batch for call in list(desk.calls.values())), None)
        return self._stalls.line_of(batch) if batch else ""

    def _private_bytes(self) -> int:
        if len(self._desk.calls) > self._most_open:  # more streams at once do need more memory
            self._most_open = len(self._desk.calls)
            self._memory.forget()
        _, resident, shared = map(int, os.pread(self._statm, 64, 0).split()[:3])
        return (resident - shared) * mmap.PAGESIZE

    def _tick(self, now_ns: int) -> None:
        desk = self._desk
        # This thread is blind while the model holds the GIL. Then it cannot re-arm the timer
        # either, which fires and writes every thread's stack to the gateway.
        timeout_secs = desk.limits.stall_secs + 2 * _TICK_SECS
        faulthandler.dump_traceback_later(timeout_secs, file=self._dump_fd)
        desk.failures.review()
        batches = {call.batch for call in list(desk.calls.values())}
        if executing := desk.executing:
            batches.add(executing)
        self._collect_cycles(batches, now_ns)
        self._stalls.check(batches, now_ns)
        desk.link.flush()
        self._ticks += 1
        if self._ticks % _TICKS_BETWEEN_TRIMS == 0:
            desk.link.memory.trim()

    def _collect_cycles(self, batches: set[Batch], now_ns: int) -> None:
        """A dropped sender in a reference cycle is found only by the collector."""
        if now_ns >= self._next_collection_ns and any(
            batch.is_idle() and now_ns - batch.progress_ns > _SECOND_NS for batch in batches
        ):
            gc.collect()
            took_ns = monotonic_ns() - now_ns  # long with a large heap: spend at most 1% on it
            self._next_collection_ns = now_ns + max(_SECOND_NS, 100 * took_ns)
