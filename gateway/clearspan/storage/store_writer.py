"""Writes blocks to one store from a thread. Until it has them, they can be read from memory."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from ..tasks import reporting_thread_exceptions
from ..tracing.records import Record
from .blocks import (
    Block,
    BlockFilter,
    BusyError,
    DurableStore,
    Hit,
    StoreError,
    Tier,
    latest_first,
    tier_to_drop,
)
from .packing import decode_records

_RETRY_SECS = 0.5
_MAX_BLOCKS_PER_APPEND = 256
_BLOCK_OVERHEAD_BYTES = 256


class StoreBacklog:
    """Blocks in memory, under a cap. It drops them in the order that a store would."""

    def __init__(self, max_bytes: int) -> None:
        self.dropped = 0
        self._max_bytes = max_bytes
        self._blocks = {tier: deque[Block]() for tier in Tier}
        self._sizes = dict.fromkeys(Tier, 0)
        self._lock = threading.Lock()

    def add(self, blocks: Sequence[Block]) -> None:
        with self._lock:
            for block in blocks:
                self._blocks[block.tier].append(block)
                self._sizes[block.tier] += block.size + _BLOCK_OVERHEAD_BYTES
            while sum(self._sizes.values()) > self._max_bytes:
                self.dropped += self._pop(tier_to_drop(self._sizes, self._max_bytes) or Tier(0))

    def next_to_write(self, max_bytes: int) -> list[Block]:
        """Return the oldest blocks, failures first. They stay here until `remove` is called."""
        taken: list[Block] = []
        with self._lock:
            for tier in reversed(Tier):
                for block in self._blocks[tier]:
                    max_bytes -= block.size
                    if taken and (max_bytes < 0 or len(taken) == _MAX_BLOCKS_PER_APPEND):
                        return taken
                    taken.append(block)
        return taken

    def remove(self, written: Sequence[Block]) -> None:
        with self._lock:
            for block in written:
                waiting = self._blocks[block.tier]
                if waiting and waiting[0] is block:
                    self._pop(block.tier)
                else:  # It was pushed out while it was being written, so it was not lost after all.
                    self.dropped -= block.count

    def scan(self, wanted: BlockFilter) -> Iterator[Hit]:
        with self._lock:
            blocks = [block for tier in wanted.tiers for block in self._blocks[tier]]
        blocks.sort(key=lambda block: block.last_wall_ns, reverse=True)
        return (
            Hit(block.tier, block.last_wall_ns, block.keys, partial(decode_records, block.records))
            for block in blocks
            if wanted.admits(block)
        )

    def _pop(self, tier: Tier) -> int:
        block = self._blocks[tier].popleft()
        self._sizes[tier] -= block.size + _BLOCK_OVERHEAD_BYTES
        return block.count


class StoreWriter:
    """Writes to one store, and retries. It never raises, and only `scan` and `close` wait."""

    def __init__(
        self,
        name: str,
        store: DurableStore,
        max_backlog_bytes: int,
        on_change: Callable[[str], None],
        *,
        slow_to_fail: bool = False,
    ) -> None:
        """`on_change` gets each new problem, and "" when it is over, on any thread.

        A store that is `slow_to_fail` is not read while it has a problem.
        """
        self.name = name
        self.backlog = StoreBacklog(max_backlog_bytes)
        self.dropped = 0  # The store dropped this many records to stay under its cap.
        self._store = store
        self._on_change = on_change
        self._slow_to_fail = slow_to_fail
        self._problem = ""
        self._changing = threading.Lock()
        self._woken = threading.Event()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"clearspan-{name}", daemon=True)
        self._thread.start()

    def add(self, blocks: Sequence[Block]) -> None:
        self.backlog.add(blocks)
        self._woken.set()

    def scan(self, wanted: BlockFilter, failures: dict[str, str]) -> Iterator[Hit]:
        """Scan the backlog and the store. If the store fails, `failures` gets the reason."""
        # The backlog is looked at first, or a block that is being written could be in neither.
        return latest_first([self.backlog.scan(wanted), self._scan_store(wanted, failures)])

    def close(self, timeout_secs: float) -> None:
        self._closing.set()
        self._woken.set()
        self._thread.join(_RETRY_SECS if self._problem else timeout_secs)

    def _run(self) -> None:
        while True:
            with reporting_thread_exceptions():
                self._write_until_closed()
                break
            if self._closing.wait(_RETRY_SECS):
                break
        self._store.close()

    def _write_until_closed(self) -> None:
        untried = True  # An empty first write reports a broken store before any request comes.
        while True:
            self._woken.clear()
            closing = self._closing.is_set()
            blocks = self.backlog.next_to_write(self._store.max_append_bytes)
            if blocks or untried or self._problem:
                untried = False
                if not self._write(blocks):
                    if closing:
                        break
                    self._closing.wait(_RETRY_SECS)
            elif closing:
                break
            else:
                self._woken.wait()

    def _write(self, blocks: Sequence[Block]) -> bool:
        try:
            self.dropped += self._store.append(blocks)
        except Exception as error:  # Whatever the error is, this thread must go on.
            self._set_problem(str(error) if isinstance(error, StoreError) else repr(error))
            return False
        self.backlog.remove(blocks)
        self._set_problem("")
        return True

    def _scan_store(self, wanted: BlockFilter, failures: dict[str, str]) -> Iterator[Hit]:
        with self._noting_failure(failures):
            if self._is_avoided(failures):
                return
            for hit in self._store.scan(wanted):
                yield hit._replace(read=partial(self._read, hit, failures), copy=self.name)

    def _read(self, hit: Hit, failures: dict[str, str]) -> list[Record]:
        with self._noting_failure(failures):
            if not self._is_avoided(failures):
                return hit.read()
        return []

    def _is_avoided(self, failures: dict[str, str]) -> bool:
        """Whether to skip the store, so that a query does not wait twice for one that fails."""
        if self._slow_to_fail and (problem := self._problem):
            failures[self.name] = problem
        return self.name in failures

    @contextmanager
    def _noting_failure(self, failures: dict[str, str]) -> Iterator[None]:
        try:
            yield
        except StoreError as error:
            failures[self.name] = str(error)
            if not isinstance(error, BusyError):
                self._set_problem(str(error))
                self._woken.set()

    def _set_problem(self, problem: str) -> None:
        with self._changing:
            if problem != self._problem:
                self._problem = problem
                self._on_change(problem)
