"""Moves finished records to the store, off the event loop. It never blocks or fails a request."""

import asyncio
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from clearspan_engines.contract.catalogue.workers import STORE_DEGRADED
from clearspan_engines.contract.findings import Finding

from ..settings import Settings
from .blocks import Block, Store, StoreError, Tier, make_block
from .records import Record
from .sqlite_store import SqliteStore

T = TypeVar("T")

_FLUSH_SECS = 0.25
# Few enough to be encoded, and freed, while they are still in the processor's cache.
_RECORDS_PER_BLOCK = 100
_MAX_UNWRITTEN_BYTES = 64 << 20
_SLOW_FACTOR = 5
_MAX_MODELS_TIMED = 4096


def open_archive(settings: Settings, report: Callable[[Finding], None]) -> "Archive":
    """Call this on the event loop. `report` is called there too, but not before this returns."""

    def degraded(problem: str) -> None:
        hint = "give --state-dir a folder that is writable and has room"
        report(STORE_DEGRADED(f"the traces in {settings.state_dir} {problem}", hint))

    try:
        store = SqliteStore.create(settings.state_dir, settings.max_store_bytes)
    except StoreError as error:
        problem = f"cannot be opened ({error}), so they stay in memory"
        asyncio.get_running_loop().call_soon(degraded, problem)
        store = SqliteStore.create(None, min(settings.max_store_bytes, 64 << 20))
    return Archive(store, lambda error: degraded(f"cannot be written ({error})"))


class Archive:
    def __init__(self, store: Store, on_error: Callable[[str], None]) -> None:
        self._store = store
        self._on_error = on_error
        self._loop = asyncio.get_running_loop()
        # One thread, so a read sees every write that was queued before it.
        self._thread = ThreadPoolExecutor(1, "clearspan-store")
        self._finished: list[Record] = []
        self._sealed: list[Block] = []
        self._timer: asyncio.TimerHandle | None = None
        self._unwritten_bytes = 0
        self._usual_ns: dict[str, float] = {}
        self._closed = False
        self.dropped: Counter[str] = Counter()  # records, by reason

    def keep(self, record: Record) -> None:
        self._finished.append(record)
        if self._timer is None:
            self._timer = self._loop.call_later(_FLUSH_SECS, self._flush)
        elif len(self._finished) == _RECORDS_PER_BLOCK:
            self._loop.call_soon(self._seal)

    async def read(self, query: Callable[[Store], T]) -> T:
        self._flush()
        return await self._loop.run_in_executor(self._thread, query, self._store)

    async def close(self) -> None:
        try:
            await self.read(lambda store: store.close())
        except StoreError as error:
            self._on_error(str(error))
        self._closed = True
        self._thread.shutdown()

    def _seal(self) -> None:
        records, self._finished = self._finished, []
        self._sealed += (make_block(tier, group) for tier, group in self._sort(records) if group)

    def _flush(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._seal()
        blocks, self._sealed, self._timer = self._sealed, [], None
        if not blocks or self._closed:
            return
        if self._unwritten_bytes > _MAX_UNWRITTEN_BYTES:
            self.dropped["backlog"] += sum(block.count for block in blocks)
            return
        self._unwritten_bytes += sum(len(block.records) for block in blocks)
        self._thread.submit(self._store.append, blocks).add_done_callback(
            lambda result: self._loop.call_soon_threadsafe(self._written, blocks, result)
        )

    def _sort(self, records: list[Record]) -> list[tuple[Tier, list[Record]]]:
        healthy: list[Record] = []
        notable: list[Record] = []
        failed: list[Record] = []
        usual_ns = self._usual_ns
        if len(usual_ns) > _MAX_MODELS_TIMED:
            usual_ns.clear()
        for record in records:
            record.stored = True
            if record.findings or record.kind == "load":
                (failed if record.outcome == "error" else notable).append(record)
                continue
            took_ns = record.end_ns - record.start_ns
            usual = usual_ns.get(record.model, took_ns)
            usual_ns[record.model] = usual + (took_ns - usual) / 16
            (notable if took_ns > _SLOW_FACTOR * usual else healthy).append(record)
        return [(Tier.HEALTHY, healthy), (Tier.NOTABLE, notable), (Tier.FAILED, failed)]

    def _written(self, blocks: list[Block], result: Future[int]) -> None:
        self._unwritten_bytes -= sum(len(block.records) for block in blocks)
        try:
            self.dropped["store_full"] += result.result()
        except StoreError as error:
            self.dropped["write_failed"] += sum(block.count for block in blocks)
            self._on_error(str(error))
