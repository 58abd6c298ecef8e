"""Writes rows to one history store from a thread, and compacts that store."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from time import monotonic, time_ns

from ..blocks import BusyError, StoreError
from .compaction import compact
from .rows import HistoryStore, Row

_RETRY_SECS = 0.5
_COMPACT_SECS = 60
_ROWS_PER_WRITE = 64
_MAX_BACKLOG_BYTES = 16 << 20


class HistoryWriter:
    """Holds rows in memory until the store takes them. It never raises, and only `close` waits."""

    def __init__(self, name: str, store: HistoryStore, on_change: Callable[[str], None]) -> None:
        """`on_change` gets each new problem, and "" when it is over, on the writer's thread."""
        self._store = store
        self._on_change = on_change
        self._problem = ""
        self._backlog: deque[Row] = deque()
        self._backlog_bytes = 0
        self._lock = threading.Lock()
        self._woken = threading.Event()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"clearspan-{name}", daemon=True)
        self._thread.start()

    def add(self, rows: Sequence[Row]) -> None:
        with self._lock:
            self._backlog += rows
            self._backlog_bytes += sum(row.size for row in rows)
            while self._backlog_bytes > _MAX_BACKLOG_BYTES:
                self._backlog_bytes -= self._backlog.popleft().size
        self._woken.set()

    def unwritten(self) -> list[Row]:
        with self._lock:
            return list(self._backlog)

    def close(self, timeout_secs: float) -> None:
        self._closing.set()
        self._woken.set()
        self._thread.join(_RETRY_SECS if self._problem else timeout_secs)

    def _run(self) -> None:
        compact_at = 0.0
        while True:
            self._woken.wait(max(0, compact_at - monotonic()))
            self._woken.clear()
            is_last = self._closing.is_set()
            try:
                self._write_backlog()
                if monotonic() >= compact_at and not is_last:
                    self._compact(compact(self._store, time_ns()))
                    compact_at = monotonic() + _COMPACT_SECS
                self._set_problem("")
            except Exception as error:  # Whatever the error is, this thread must go on.
                # A long query from another process keeps the file locked, and that is no fault.
                if not isinstance(error, BusyError):
                    self._set_problem(str(error) if isinstance(error, StoreError) else repr(error))
                self._closing.wait(_RETRY_SECS)
                self._woken.set()
            if is_last:
                return self._store.close()

    def _compact(self, merges: Iterator[None]) -> None:
        for _ in merges:
            self._write_backlog()
            if self._closing.is_set():
                return

    def _write_backlog(self) -> None:
        while True:
            with self._lock:
                rows = list(islice(self._backlog, _ROWS_PER_WRITE))
            if not rows:
                return
            self._store.write(rows)
            with self._lock:
                for row in rows:
                    # A full backlog may have dropped it meanwhile.
                    if self._backlog and self._backlog[0] is row:
                        self._backlog_bytes -= self._backlog.popleft().size

    def _set_problem(self, problem: str) -> None:
        if problem != self._problem:
            self._problem = problem
            self._on_change(problem)
