"""Moves finished records to the stores, off the event loop. It never blocks or fails a request.

`keep` only appends a record to a list. Every hundred records, or after a quarter of a second, the
list is *sealed*: its records are grouped by tier and encoded into blocks. Four times a second, the
blocks are *flushed* to one `StoreWriter` for each store, which means SQLite, and Redis if it is
configured. Each writer has a thread, and holds its blocks in memory until its store takes them.

`read` flushes first, and then runs a query on another thread, over every store and every writer's
backlog. So a request can be looked up as soon as it has ended, even while a store is down.

Each sealed record is also counted in the history, which outlives it.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from clearspan_engines.findings.catalogue import workers as codes
from clearspan_engines.findings.finding import Finding

from ..settings import Settings
from ..tracing.durations import recent_means
from ..tracing.folding import shrink
from ..tracing.records import Record
from .blocks import (
    RECORDS_PER_BLOCK,
    Block,
    BlockFilter,
    Hit,
    StoreError,
    Tier,
    latest_first,
)
from .history.service import History
from .history.source import HistorySource
from .packing import make_blocks
from .sqlite_store import SqliteStore
from .store_writer import StoreWriter

T = TypeVar("T")

_FLUSH_SECS = 0.25
_CLOSE_SECS = 10
# This does not shrink with --max-store-bytes, because a burst waits here before it is compressed.
_MAX_BACKLOG_BYTES = 64 << 20
_TOO_QUICK_TO_BE_LARGE_NS = 50_000_000


def open_trace_store(settings: Settings, report: Callable[[Finding], None]) -> "TraceStore":
    """Open the configured stores. `report` runs on this event loop, and only after this returns."""
    loop = asyncio.get_running_loop()

    def report_soon(finding: Finding) -> None:
        with suppress(RuntimeError):  # The loop may have closed.
            loop.call_soon_threadsafe(report, finding)

    writers = [
        StoreWriter(
            "store",
            SqliteStore(settings.state_dir, settings.max_store_bytes),
            _MAX_BACKLOG_BYTES,
            lambda problem: report_soon(_local_finding(settings, problem)),
        )
    ]
    if settings.redis_url:
        from .redis_store import RedisStore  # It is slow to import.

        try:
            shared = RedisStore(settings.redis_url, settings.max_store_bytes)
        except StoreError as error:
            report_soon(_redis_finding("--redis-url", str(error)))
        else:
            writers.append(
                StoreWriter(
                    "redis",
                    shared,
                    _MAX_BACKLOG_BYTES,
                    lambda problem: report_soon(_redis_finding(shared.address, problem)),
                    slow_to_fail=True,
                )
            )
    return TraceStore(writers, History(settings, report_soon))


def _local_finding(settings: Settings, problem: str) -> Finding:
    store = f"the trace store in {settings.state_dir}"
    if not problem:
        return codes.STORE_RECOVERED(f"{store} works again", "there is nothing to do")
    return codes.STORE_DEGRADED(
        f"{store} cannot be used: {problem}; new traces stay in memory until it can",
        "give --state-dir a folder that is writable and has room",
    )


def _redis_finding(address: str, problem: str) -> Finding:
    if not problem:
        return codes.REDIS_RECOVERED(f"Redis at {address} works again", "there is nothing to do")
    return codes.REDIS_UNAVAILABLE(
        f"Redis at {address} cannot be used for traces: {problem}",
        "check Redis and --redis-url; until then, each server knows only its own requests",
    )


class StoreView:
    """All the stores as one query sees them. It goes on past a store that fails, and notes why."""

    def __init__(self, writers: list[StoreWriter], history: HistorySource) -> None:
        self.history = history
        self._writers = writers
        self._failures: dict[str, str] = {}

    def scan(self, wanted: BlockFilter) -> Iterator[Hit]:
        return latest_first(writer.scan(wanted, self._failures) for writer in self._writers)

    @property
    def gaps(self) -> list[str]:
        """A sentence for each store that has not been searched to the end."""
        return [
            f"{'Redis' if name == 'redis' else 'the trace store'} cannot be read: {problem}"
            for name, problem in self._failures.items()
        ]


class TraceStore:
    """The gateway's one interface for keeping records and for finding them again."""

    def __init__(self, writers: list[StoreWriter], history: History) -> None:
        self._writers = writers
        self.history = history
        self._loop = asyncio.get_running_loop()
        self._readers = ThreadPoolExecutor(2, "clearspan-reader")
        self._finished: list[Record] = []
        self._sealed: list[Block] = []
        self._timer: asyncio.TimerHandle | None = None
        self._mean_of = recent_means()
        self._unencodable = 0

    @property
    def dropped(self) -> Counter[str]:
        """How many records were lost, for each reason."""
        counts = Counter(unencodable=self._unencodable)
        for writer in self._writers:
            counts[f"{writer.name}_full"] = writer.dropped
            counts[f"{writer.name}_backlog"] = writer.backlog.dropped
        return counts

    def keep(self, record: Record) -> None:
        """Queue a finished record to be stored."""
        self._finished.append(record)
        if self._timer is None:
            self._timer = self._loop.call_later(_FLUSH_SECS, self._flush)
        elif len(self._finished) == RECORDS_PER_BLOCK:
            self._loop.call_soon(self._seal)

    async def read(self, query: Callable[[StoreView], T]) -> T:
        """Run a query on a thread. It sees every record kept so far, and those of the fleet."""
        self._flush()
        view = StoreView(self._writers, self.history.stored())
        return await self._loop.run_in_executor(self._readers, query, view)

    async def history_source(self) -> HistorySource:
        """Return a source of the history that counts every record kept so far."""
        self._flush()
        return await self.history.source()

    async def close(self) -> None:
        self._flush()
        await self.history.close()
        for writer in self._writers:
            await self._loop.run_in_executor(self._readers, writer.close, _CLOSE_SECS)
        self._readers.shutdown(wait=False)

    def _seal(self) -> None:
        records, self._finished = self._finished, []
        for start in range(0, len(records), 2 * RECORDS_PER_BLOCK):
            for tier, group in self._group_by_tier(records[start : start + 2 * RECORDS_PER_BLOCK]):
                if group:
                    blocks = list(make_blocks(tier, group))
                    self._unencodable += len(group) - sum(block.count for block in blocks)
                    self._sealed += blocks
        # A record that is amended comes again, and must not be counted again.
        if new := [record for record in records if record.revision == 1]:
            self.history.add(new)

    def _flush(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        self._seal()
        blocks, self._sealed = self._sealed, []
        for writer in self._writers if blocks else ():
            writer.add(blocks)

    def _group_by_tier(self, records: list[Record]) -> list[tuple[Tier, list[Record]]]:
        """Mark the records as stored, shrink the large ones, and group them by tier."""
        healthy: list[Record] = []
        notable: list[Record] = []
        failed: list[Record] = []
        for record in records:
            record.stored = True
            record.revision += 1
            took_ns = record.end_ns - record.start_ns
            if took_ns > _TOO_QUICK_TO_BE_LARGE_NS:
                shrink(record)
            if record.findings or record.kind == "load":
                (failed if record.outcome == "error" else notable).append(record)
            else:
                is_spike = self._mean_of(record.model).observe(took_ns)
                (notable if is_spike else healthy).append(record)
        return [(Tier.HEALTHY, healthy), (Tier.NOTABLE, notable), (Tier.FAILED, failed)]
