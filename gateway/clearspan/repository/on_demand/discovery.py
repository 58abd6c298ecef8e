"""Finds the models that could be loaded, so that a new folder needs no restart."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from time import monotonic

from ..aliases import aliases_in
from ..model_source import ReadOptions
from ..reader import read_model
from ..registry import ModelEntry, Registry

# Any client can ask for an unknown name, so scans may take only this share of the time.
_MAX_SCAN_SHARE = 0.05
_MAX_PAUSE_SECS = 1.0


class Discovery:
    """Scans the repositories when asked. Those who ask at the same time share one scan."""

    def __init__(
        self,
        registry: Registry,
        options: ReadOptions,
        rescan: Callable[[], Awaitable[None]],
        finish_rescan: Callable[[], Awaitable[None]],
    ) -> None:
        """`rescan` does not wait long for object storage, and `finish_rescan` does."""
        self._registry = registry
        self._options = options
        self._rescan = rescan
        self._finish_rescan = finish_rescan
        self._lock = asyncio.Lock()
        self._scanned_at = self._next_scan_at = 0.0

    async def look_for(self, names: Iterable[str]) -> None:
        """Scan for these models. One with no entry afterwards does not exist. Raises Fault."""
        await self._refresh()
        if any(name not in self._registry.entries for name in names):
            await self._finish_rescan()

    async def _refresh(self) -> None:
        """Return after a scan that began later than this call. Raises Fault."""
        asked_at = monotonic()
        async with self._lock:
            if self._scanned_at > asked_at:
                return
            await asyncio.sleep(self._next_scan_at - monotonic())
            self._scanned_at = monotonic()
            await self._rescan()
            pause_secs = (monotonic() - self._scanned_at) / _MAX_SCAN_SHARE
            self._next_scan_at = monotonic() + min(pause_secs, _MAX_PAUSE_SECS)
            await self.read_new_configs()

    async def read_new_configs(self) -> None:
        """Read each unseen model's config, which gives its steps and its names on the OpenAI API.

        One that had a fault is read again, because its folder may have been half copied.
        A config's faults are reported when the model loads, and not here.
        """
        for entry in list(self._registry.entries.values()):
            if _is_unread(entry) and entry.directories and entry.directories[0].is_dir():
                source = await asyncio.to_thread(read_model, entry.directories[0], self._options)
                if _is_unread(entry):  # A load may have read it meanwhile.
                    entry.source, entry.aliases = source, aliases_in(source.config)


def _is_unread(entry: ModelEntry) -> bool:
    return entry.source is None or (entry.source.failed and not entry.load_span_id)
