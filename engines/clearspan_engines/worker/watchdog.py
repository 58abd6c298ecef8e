"""The worker's housekeeping thread.

Four times a second it reviews failed futures, looks for dropped senders, ticks the worker detectors
and flushes the link. Between ticks it runs what was passed to `Reporter.soon`, and polls the
stack sampler.
"""

import faulthandler
import gc
import queue
from collections.abc import Sequence
from time import monotonic_ns

from .detectors.base import WorkerDetector
from .instrument.failures import FailureTracker
from .link import Link
from .reporter import Reporter
from .sampling.sampler import Sampler
from .stacks import StackInspector
from .state import WorkerBatch, WorkerState

_TICK_SECS = 0.25
_TICKS_BETWEEN_TRIMS = 8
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
        sampler: Sampler,
        detectors: Sequence[WorkerDetector],
        dump_fd: int,
    ) -> None:
        self._link, self._state, self._reporter = link, state, reporter
        self._failures, self._stacks, self._dump_fd = failures, stacks, dump_fd
        self._sampler, self._detectors = sampler, detectors
        self._ticks = 0
        self._next_collection_ns = 0

    def run(self) -> None:
        due_ns = 0
        while True:
            try:
                # This is first, because anything that releases the GIL lets the model move on.
                self._sampler.run_if_due()
                if monotonic_ns() >= due_ns:
                    due_ns = monotonic_ns() + int(_TICK_SECS * _SECOND_NS)
                    self._tick(monotonic_ns())
                timeout_secs = (
                    max(0, min(due_ns, self._sampler.due_ns) - monotonic_ns()) / _SECOND_NS
                )
                self._reporter.deferred.get(timeout=timeout_secs)()
            except queue.Empty:
                pass
            except Exception as error:  # Without this thread, lost requests would wait for ever.
                self._reporter.report_bug(error)

    def _tick(self, now_ns: int) -> None:
        # This thread cannot run while the model holds the GIL. Then it cannot re-arm the timer
        # either, which fires and writes every thread's stack to the gateway. It repeats, because
        # the gateway ignores it while a load is busy.
        timeout_secs = self._reporter.limits.stall_secs + 2 * _TICK_SECS
        faulthandler.dump_traceback_later(timeout_secs, repeat=True, file=self._dump_fd)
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
        if self._ticks % _TICKS_BETWEEN_TRIMS == 0:
            self._link.memory.trim()

    def _collect_cycles(self, batches: set[WorkerBatch], now_ns: int) -> None:
        """Run the garbage collector for an idle batch, whose sender may be dropped in a cycle."""
        if now_ns >= self._next_collection_ns and any(
            batch.is_idle() and now_ns - batch.progress_ns > _SECOND_NS for batch in batches
        ):
            gc.collect()
            # A large heap is slow to collect, so spend at most 1% on it.
            took_ns = monotonic_ns() - now_ns
            self._next_collection_ns = now_ns + max(_SECOND_NS, 100 * took_ns)
