"""The gateway's side of the history: it takes finished requests and changes, and has them stored.

To read the history, use a `HistorySource` (source.py). `History.source` makes one that is up to
date. A query of the trace store has one as `StoreView.history`, which may be a few seconds behind.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from time import monotonic_ns, time_ns

from clearspan_engines.findings.catalogue.workers import STORE_DEGRADED, STORE_RECOVERED
from clearspan_engines.findings.finding import Finding

from ...settings import Settings
from ...tasks import reporting_thread_exceptions
from ...tracing.changes import Change
from ...tracing.ranges import BuildRange
from ...tracing.records import Record
from ..blocks import StoreError
from .collector import Collector
from .loop_load import BusiestLoop, LoopLoad
from .rows import Row, change_row, summary_row
from .source import HistorySource
from .sqlite_history import SqliteHistory
from .writer import HistoryWriter

# A summary costs about a millisecond, so periods grow with the number of models that are in use.
_PERIOD_SECS_PER_SERIES = 0.1
_MIN_PERIOD_SECS = 1.0
_MAX_PERIOD_SECS = 10.0
_CLOSE_SECS = 10
_MAX_WAITING_RANGES = 10_000


class History:
    """Summarizes requests in periods, off the event loop. It never blocks or fails a request."""

    def __init__(self, settings: Settings, report: Callable[[Finding], None]) -> None:
        """Open the stores, and note the server's start. `report` is called on other threads."""
        self._settings = settings
        self._loop = asyncio.get_running_loop()
        self._summarizer = ThreadPoolExecutor(1, "clearspan-summarizer")
        self._collector: Collector | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._load = LoopLoad()
        self.frontend_pids: Callable[[], list[int]] = list
        self._models: set[str] = set()
        # These wait for a summary in which their model took part. Only the summarizer uses them.
        self._ranges: deque[BuildRange] = deque(maxlen=_MAX_WAITING_RANGES)
        local = SqliteHistory(settings.state_dir, settings.max_history_bytes)
        self._local = HistoryWriter("history", local, lambda why: report(_finding(settings, why)))
        self._writers = [self._local]
        if settings.redis_url:
            from .redis_history import RedisHistory  # The client is slow to import.

            # The trace store reports a bad URL or an outage, and a query says what it missed.
            with suppress(StoreError):
                shared = RedisHistory(settings.redis_url, settings.max_history_bytes)
                self._writers.append(HistoryWriter("fleet-history", shared, lambda why: None))
        self.add_change(Change("server_start", time_ns(), settings.server_name))

    def add(self, records: Sequence[Record]) -> None:
        """Count finished records, each of which must come only once."""
        if self._collector is None:
            self._collector = Collector(self._settings.server_name, self._models.__contains__)
            self._load = LoopLoad(self.frontend_pids())
            self._timer = self._loop.call_later(_MIN_PERIOD_SECS, self._end_period_if_due)
        self._collector.add(records)

    def add_change(self, change: Change) -> None:
        if change.model:
            self._models.add(change.model)
        self._summarizer.submit(self._store, lambda: [change_row(change)])

    def add_ranges(self, ranges: list[BuildRange]) -> None:
        self._summarizer.submit(self._ranges.extend, ranges)

    def stored(self) -> HistorySource:
        """Return a source that has what the stores hold by now."""
        return HistorySource(self._settings.state_dir.absolute(), self._settings.redis_url)

    async def source(self) -> HistorySource:
        """Return a source that has every record and change added so far."""
        self._end_period()
        source = self.stored()
        # This waits its turn behind the summaries, and so it sees them.
        source.unwritten = await self._loop.run_in_executor(self._summarizer, self._local.unwritten)
        return source

    async def close(self) -> None:
        self._end_period()
        for writer in self._writers:
            await self._loop.run_in_executor(self._summarizer, writer.close, _CLOSE_SECS)
        self._summarizer.shutdown(wait=False)

    def _end_period_if_due(self) -> None:
        series_count = self._collector.series_count if self._collector else 0
        period_secs = min(_MAX_PERIOD_SECS, _PERIOD_SECS_PER_SERIES * series_count)
        left_secs = period_secs - (monotonic_ns() - self._load.began_ns) / 1e9
        if left_secs > _PERIOD_SECS_PER_SERIES:
            self._timer = self._loop.call_later(left_secs, self._end_period_if_due)
        else:
            self._end_period()

    def _end_period(self) -> None:
        collector, self._collector = self._collector, None
        if collector is None:
            return
        if self._timer is not None:
            self._timer.cancel()
        loop = self._load.busiest()
        self._summarizer.submit(self._store, lambda: self._summary_rows(collector, loop))

    def _summary_rows(self, collector: Collector, loop: BusiestLoop) -> list[Row]:
        summaries = collector.summaries(loop)
        for summary in summaries:
            models = summary.models
            summary.counts.ranges = tuple(each for each in self._ranges if each.model in models)
        summarized = {model for summary in summaries for model in summary.models}
        waiting = [each for each in self._ranges if each.model not in summarized]
        self._ranges.clear()
        self._ranges += waiting
        return list(map(summary_row, summaries))

    def _store(self, make_rows: Callable[[], list[Row]]) -> None:
        with reporting_thread_exceptions():
            rows = make_rows()
            for writer in self._writers:
                writer.add(rows)


def _finding(settings: Settings, problem: str) -> Finding:
    history = f"the history in {settings.state_dir}"
    if not problem:
        return STORE_RECOVERED(f"{history} works again", "there is nothing to do", where="history")
    return STORE_DEGRADED(
        f"{history} cannot be used: {problem}; new summaries stay in memory until it can",
        "give --state-dir a folder that is writable and has room",
        where="history",
    )
