"""Notices requests and loads that make no progress, and reports the line that they are on.

A batch makes progress when it sends a response, or gets one from another model. Waiting for a slow
reader, or in a queue behind batches that do make progress, is not a stall.
"""

import linecache
import re
import traceback
from operator import attrgetter

from msgspec.structs import replace

from ...findings.catalogue.workers import STALL
from ...findings.finding import clip
from ...findings.places import Place
from ..reporter import Reporter
from ..snapshots import snapshot_task, snapshot_threads
from ..stacks import StackInspector, WaitSite
from ..state import WorkerBatch, WorkerState
from .base import WorkerDetector

_SECOND_NS = 10**9
_MAX_OTHER_LINES = 4
_WAITS_FOR_THREADS = ("/threading.py", "/queue.py", "/futures/_base.py")
_TAKES_A_LOCK = re.compile(r"\s*with [\w.]+:|.*\.acquire\(")


class StallDetector(WorkerDetector):
    """Warns when a batch or a load has made no progress for --stall-secs.

    A batch is reported once. A load is reported again and again, because the gateway drops those
    reports for as long as the kernel shows that the load is at work.
    """

    def __init__(self, state: WorkerState, reporter: Reporter, stacks: StackInspector) -> None:
        super().__init__(state, reporter, stacks)
        self._stall_ns = int(reporter.limits.stall_secs * _SECOND_NS)
        self._last_batches: set[WorkerBatch] = set()
        self._lines_loaded: set[Place | None] = set()
        self._report_load_at_ns = 0

    def tick(self, now_ns: int) -> None:
        batches = self.state.open_batches()
        # This is the latest progress of an older batch, even of one that has just ended.
        ahead_ns = 0
        for batch in sorted(batches | self._last_batches, key=attrgetter("id")):
            if batch in batches:
                if ahead_ns > batch.progress_ns and _waits_its_turn(batch):
                    batch.progress_ns = ahead_ns
                self._check_batch(batch, now_ns)
            ahead_ns = max(ahead_ns, batch.progress_ns)
        self._last_batches = batches
        if self.state.loading:
            self._check_load(now_ns)

    def _check_batch(self, batch: WorkerBatch, now_ns: int) -> None:
        calls = batch.calls.copy()
        if batch.open_bls_calls:  # The model that it waits for has its own stall detector.
            return
        if any(call.paused or call.rescheduled for call in calls):
            batch.progress_ns = now_ns
        since_ns = batch.progress_ns
        if calls and all(call.enqueued for call in calls):  # It waits while others make progress.
            since_ns = max(since_ns, self.state.last_send_ns)
        if batch.is_idle():  # It may be queued for a shared thread that is busy with others.
            since_ns = max(since_ns, self.state.progress_ns)
            if self.state.gateway_waits or all(call.cancelled for call in calls):
                return
        stalled = now_ns - since_ns > self._stall_ns
        if stalled and not batch.stalled:
            self._report(self.stacks.locate_batch(batch), now_ns - since_ns, batch.ids)
        batch.stalled = stalled

    def _check_load(self, now_ns: int) -> None:
        main, others = self.stacks.locate_load()
        if main.place not in self._lines_loaded:  # Reaching a new line counts as progress.
            self._lines_loaded.add(main.place)
            self.state.progress_ns = now_ns
        silent_ns = now_ns - self.state.progress_ns
        if silent_ns > self._stall_ns and now_ns >= self._report_load_at_ns:
            self._report_load_at_ns = now_ns + self._stall_ns // 4
            found = [site for site in (main, *others) if site.place]
            self._report(found or [main], silent_ns, ())

    def _report(self, found: list[WaitSite], silent_ns: int, calls: tuple[int, ...]) -> None:
        doing, place, stack, blocks_loop = found[0]
        others = dict.fromkeys(site.place for site in found if site.place != place)
        finding = self.reporter.finding(
            STALL,
            f"model `{self.reporter.model}` has made no progress for "
            f"{silent_ns / _SECOND_NS:.1f} s: {doing}"
            + (f" at {self.reporter.places.show(place)}" if place else ""),
            "move blocking calls off the loop with `await asyncio.to_thread(...)`"
            if blocks_loop
            else "see what that line waits for; if it is only slow, raise --stall-secs",
            instance=self.reporter.load.instance,
            also_waiting_at=list(map(self.reporter.places.show, others))[:_MAX_OTHER_LINES] or None,
        )
        if stack:
            rows = [(code.co_filename, line, code.co_name, None) for code, line, _ in stack[-20:]]
            finding = replace(finding, traceback=clip("".join(traceback.format_list(rows)), 8000))
        self.reporter.report(self.reporter.places.point(finding, place), calls)


def _waits_its_turn(batch: WorkerBatch) -> bool:
    """Return whether a batch has yet to answer, and waits for something that others may hold."""
    futures = list(batch.live.copy().values())
    if batch.executing or not futures or any(call.response_count for call in batch.calls.copy()):
        return False
    newest = futures[-1]
    if newest.state == "created":
        return True
    if awaiting := snapshot_task(newest.task).stack:
        # No other request can be holding up a timer or a socket.
        return awaiting[-1].code.co_name not in ("sleep", "_wait_for_data")
    stack = snapshot_threads([newest.thread_id])[newest.thread_id]
    if not stack:
        return False
    file = stack[-1].code.co_filename
    line = linecache.getline(file, stack[-1].line)
    return file.endswith(_WAITS_FOR_THREADS) or bool(_TAKES_A_LOCK.match(line))
