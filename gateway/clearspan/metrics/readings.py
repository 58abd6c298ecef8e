"""Values that may be slow to read, and that a scrape therefore waits for only briefly."""

import asyncio
from collections.abc import Callable, Coroutine
from time import monotonic
from typing import Any, Generic, TypeVar

from ..tasks import start_task

T = TypeVar("T")


class BackgroundReading(Generic[T]):
    """Holds the latest result of a read. A read that comes too late for one scrape serves the next.

    Only one read runs at a time, and all scrapes together wait `patience_secs` for it.
    """

    def __init__(self, initial: T, patience_secs: float) -> None:
        self.value = initial
        self._patience_secs = patience_secs
        self._task: asyncio.Task[None] | None = None
        self._deadline = 0.0

    async def refresh(self, read: Callable[[], Coroutine[Any, Any, T | None]]) -> None:
        """Start `read` unless one is running, and wait. A result of None keeps the last value."""
        if self._task is None or self._task.done():
            self._task = start_task(self._store(read))
            self._deadline = monotonic() + self._patience_secs
        await asyncio.wait([self._task], timeout=max(0, self._deadline - monotonic()))

    async def _store(self, read: Callable[[], Coroutine[Any, Any, T | None]]) -> None:
        if (value := await read()) is not None:
            self.value = value
