"""Finds the line of the model at which a batch or a load is waiting, from another thread."""

from collections.abc import Iterator
from time import monotonic_ns
from typing import NamedTuple

from ..findings.places import Place
from .ledger import Ledger
from .loop import LoopThread
from .reporter import Reporter
from .snapshots import StackSnapshot, snapshot_task, snapshot_threads
from .state import TrackedFuture, WorkerBatch, WorkerState

_BLOCKED_LOOP_NS = 250_000_000
_MAX_SEARCHED_FUTURES = 64


class WaitSite(NamedTuple):
    """A line at which the model waits, with words for what it is doing there."""

    doing: str
    place: Place | None
    stack: StackSnapshot | None = None
    blocks_loop: bool = False


class StackInspector:
    """Reads the stacks of the model's threads and tasks, for stall reports and debug queries."""

    def __init__(
        self, state: WorkerState, reporter: Reporter, ledger: Ledger, loop: LoopThread
    ) -> None:
        self._state, self._places, self._ledger, self._loop = state, reporter.places, ledger, loop
        self._stall_ns = int(reporter.limits.stall_secs * 1e9)
        self._loop_ping_ns = 0  # It is nonzero while the event loop has a ping to answer.

    def ping_loop(self, now_ns: int) -> None:
        """Give the event loop a callback. A loop that does not run it soon is blocked."""
        if (loop := self._loop.running) and not self._loop_ping_ns:
            self._loop_ping_ns = now_ns
            loop.call_soon_threadsafe(setattr, self, "_loop_ping_ns", 0)

    def line_of(self, batch: WorkerBatch) -> str:
        return self._places.show(self.locate_batch(batch)[0].place)

    def locate_batch(self, batch: WorkerBatch) -> list[WaitSite]:
        """Return what may be holding a batch up, the likeliest first."""
        if found := [site for site in self._candidates(batch) if site.place]:
            return found
        if batch.executing:
            return [self._on_main_thread("`execute` is still running")]
        senders = (call.sender.place for call in batch.calls.copy() if call.sender)
        return [WaitSite("it holds a sender that has not sent FINAL", next(senders, None))]

    def locate_load(self) -> tuple[WaitSite, Iterator[WaitSite]]:
        """Return where the main thread is during a load, and where the model's futures are."""
        others = self._in_futures(list(self._ledger.live.copy().values()))
        return self._on_main_thread("it is still loading"), others

    def _candidates(self, batch: WorkerBatch) -> Iterator[WaitSite]:
        own, live = list(batch.live.copy().values()), list(self._ledger.live.copy().values())
        if self._loop_ping_ns and monotonic_ns() - self._loop_ping_ns > _BLOCKED_LOOP_NS:
            yield self._blocking_loop(self._loop.thread_id)
        elif monotonic_ns() - self._state.progress_ns > self._stall_ns // 2:
            # The model's own loops get no ping, but a task that is running has its loop to itself.
            for future in live:
                if snapshot_task(future.task).is_running:
                    yield self._blocking_loop(future.thread_id)
        yield from self._in_futures(own)
        if batch.executing:
            yield self._on_main_thread("`execute` is stuck")
        # It may be waiting for another batch's work. Threads that have sent responses come first.
        others = [future for future in live if future.batch is not batch]
        yield from self._in_futures(sorted(others, key=lambda future: bool(future.served)))

    def _in_futures(self, futures: list[TrackedFuture]) -> Iterator[WaitSite]:
        """Yield where each future waits, newest first, since older ones often wait for newer."""
        for future in reversed(futures[-_MAX_SEARCHED_FUTURES:]):
            doing = f"{future.kind} `{future.name}` is waiting"
            task = snapshot_task(future.task)
            if task.is_suspended:
                yield WaitSite(doing, self._places.in_snapshot(task.stack))
            else:
                yield self._on_thread(doing, future.thread_id)

    def _on_main_thread(self, doing: str) -> WaitSite:
        return self._on_thread(doing, self._state.main_thread.ident or 0)

    def _on_thread(self, doing: str, thread_id: int) -> WaitSite:
        stack = snapshot_threads([thread_id])[thread_id]
        return WaitSite(doing, self._places.in_snapshot(stack), stack)

    def _blocking_loop(self, thread_id: int) -> WaitSite:
        return self._on_thread("its event loop is blocked", thread_id)._replace(blocks_loop=True)
