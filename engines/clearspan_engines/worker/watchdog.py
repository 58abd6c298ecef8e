"""The worker's housekeeping thread.

Four times a second it reviews failed futures, looks for dropped senders, ticks the worker detectors
and flushes the link. Between ticks it runs what was passed to `Reporter.soon`, and polls the
stack sampler.

After two seconds with nothing to do, it *dozes*: it ticks only rarely, so that an idle worker
costs almost nothing. A batch, a queued frame or a failure ends that at once. The rare ticks remain
because a model's background code can freeze the worker at any time.
"""

import gc
import queue
from collections.abc import Sequence
from time import monotonic_ns

from .detectors.base import WorkerDetector
from .freeze_timer import FreezeTimer
from .instrument.failures import FailureTracker
from .ledger import Ledger
from .link import Link
from .reporter import Reporter
from .sampling.sampler import Sampler
from .stacks import StackInspector
from .state import WorkerBatch, WorkerState

_TICK_SECS = 0.25
_TICKS_BETWEEN_TRIMS = 8
_QUIET_TICKS_BEFORE_DOZING = 8
_DOZING_TICK_SECS = 20.0
# A freeze is reported up to a tick late, and a model's own threads and tasks can cause one.
_DOZING_TICK_SECS_WITH_FUTURES = 2.0
_SECOND_NS = 10**9


class Watchdog:
    """Does the worker's periodic work."""

    def __init__(
        self,
        link: Link,
        state: WorkerState,
        reporter: Reporter,
        stacks: StackInspector,
        failures: FailureTracker,
        ledger: Ledger,
        sampler: Sampler,
        detectors: Sequence[WorkerDetector],
        dump_fd: int | None,
    ) -> None:
        self._link, self._state, self._reporter = link, state, reporter
        self._failures, self._stacks = failures, stacks
        self._freeze_timer = FreezeTimer(dump_fd, reporter.limits.stall_secs)
        self._ledger, self._sampler, self._detectors = ledger, sampler, detectors
        self._ticks = self._quiet_ticks = 0
        self._due_ns = 0
        self._last_begun_ns = 0
        self._may_trim_more = False
        self._next_collection_ns = 0
        self._is_stopped = False

    def stop(self) -> None:
        """Make `run` return, once it has done what it was asked to do before."""
        self._reporter.soon(lambda: setattr(self, "_is_stopped", True))

    def run(self) -> None:
        while not self._is_stopped:
            try:
                # This is first, because anything that releases the GIL lets the model move on.
                self._sampler.run_if_due()
                self.tick_if_due()
                wait_ns = min(self._due_ns, self._sampler.due_ns) - monotonic_ns()
                self._reporter.deferred.get(timeout=max(0, wait_ns) / _SECOND_NS)()
            except queue.Empty:
                pass
            except Exception as error:  # Without this thread, lost requests would wait for ever.
                self._reporter.report_bug(error)
        self._freeze_timer.stop()

    def tick_if_due(self) -> None:
        """Tick if it is time to. `run` calls this whenever the thread wakes."""
        now_ns = monotonic_ns()
        if self._is_dozing() and self._failures.has_suspects():
            self._stop_dozing()
        if now_ns < self._due_ns:
            return
        self._due_ns = now_ns + int(_TICK_SECS * _SECOND_NS)
        self._quiet_ticks = self._quiet_ticks + 1 if self._is_quiet() else 0
        if self._is_dozing():
            self._doze(now_ns)
        else:
            self._state.before_batch = None
            self._freeze_timer.expect_tick(_TICK_SECS)
        self._tick(now_ns)

    def _is_dozing(self) -> bool:
        return self._quiet_ticks > _QUIET_TICKS_BEFORE_DOZING

    def _is_quiet(self) -> bool:
        """Return whether no batch has begun since the last call, and nothing is left to watch."""
        last_ns, self._last_begun_ns = self._last_begun_ns, self._link.memory.begun[1]
        return not (
            last_ns != self._last_begun_ns
            or self._state.loading
            or self._state.open_batches()
            or self._failures.has_suspects()
            or self._may_trim_more
        )

    def _doze(self, now_ns: int) -> None:
        secs = _DOZING_TICK_SECS_WITH_FUTURES if self._ledger.live else _DOZING_TICK_SECS
        self._due_ns = now_ns + int(secs * _SECOND_NS)
        self._state.before_batch = self._wake_for_batch
        self._link.on_next_post(lambda: self._reporter.soon(self._stop_dozing))
        self._freeze_timer.expect_tick(secs)
        if not self._is_quiet():  # A batch began before it could see `before_batch`.
            self._wake_for_batch()

    def _wake_for_batch(self) -> None:
        # The batch's own thread sets the timer, since the model may take the GIL and keep it.
        self._state.before_batch = None
        self._freeze_timer.expect_tick(_TICK_SECS)
        self._reporter.soon(self._stop_dozing)

    def _stop_dozing(self) -> None:
        self._quiet_ticks = 0
        self._due_ns = min(self._due_ns, monotonic_ns() + int(_TICK_SECS * _SECOND_NS))

    def _tick(self, now_ns: int) -> None:
        self._failures.review()
        self._collect_cycles(self._state.open_batches(), now_ns)
        self._stacks.ping_loop(now_ns)
        for detector in self._detectors:
            try:
                detector.tick(now_ns)
            except Exception as error:  # One detector's bug must not stop the rest of the tick.
                self._reporter.report_bug(error)
        self._link.flush()
        self._ticks += 1
        if self._ticks % _TICKS_BETWEEN_TRIMS == 0 or self._is_dozing():
            self._may_trim_more = self._link.memory.trim()

    def _collect_cycles(self, batches: set[WorkerBatch], now_ns: int) -> None:
        """Run the garbage collector for an idle batch, whose sender may be dropped in a cycle."""
        if now_ns >= self._next_collection_ns and any(
            batch.is_idle() and now_ns - batch.progress_ns > _SECOND_NS for batch in batches
        ):
            gc.collect()
            # A large heap is slow to collect, so spend at most 1% on it.
            took_ns = monotonic_ns() - now_ns
            self._next_collection_ns = now_ns + max(_SECOND_NS, 100 * took_ns)
