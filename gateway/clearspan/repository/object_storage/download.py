"""Downloads the files that a copy of a model lacks, several ranges at a time."""

import asyncio
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from time import monotonic
from typing import Any, Protocol

from ... import wording
from .cache import Copy
from .client import Client
from .contents import Revision

# Each range is a request of its own, so a dropped connection costs one range and not a whole file.
RANGE_BYTES = 8 << 20
PARALLEL_RANGES = 8
_PROGRESS_SECS = 5.0


class EventLog(Protocol):
    """Takes an event's name and fields, for the server's log or a terminal."""

    def __call__(self, event: str, /, **fields: Any) -> None: ...


class Download:
    """One attempt to fill a copy of a model.

    `slots` is shared by a repository's downloads, which bounds the memory that they take.
    """

    def __init__(
        self, client: Client, model: str, copy: Copy, slots: asyncio.Semaphore, log: EventLog
    ) -> None:
        self._client = client
        self._model = model
        self._copy = copy
        self._slots = slots
        self._log = log
        self._bytes_left: dict[str, int] = {}

    async def run(self) -> None:
        """Make the copy whole. Raises Fault, OSError or ObjectChangedError."""
        missing = await asyncio.to_thread(self._copy.missing)
        self._bytes_left = {path: self._copy.contents[path].size for path in missing}
        total = sum(self._bytes_left.values())
        _require_room(self._copy.folder, total)
        fields = {"model": self._model, "url": self._client.url.of(self._model), "bytes": total}
        cached = len(self._copy.contents) - len(missing)
        self._log("download_started", **fields, files=len(missing), cached_files=cached)
        began, ranges = monotonic(), self._ranges(missing)
        readers = {asyncio.create_task(self._read(ranges)) for _ in range(PARALLEL_RANGES)}
        try:
            running = readers
            while running:
                done, running = await asyncio.wait(
                    running, timeout=_PROGRESS_SECS, return_when=asyncio.FIRST_EXCEPTION
                )
                for reader in done:
                    reader.result()
                if running:
                    received = total - sum(self._bytes_left.values())
                    self._log("download_progress", **fields, received_bytes=received)
        finally:
            for reader in readers:
                reader.cancel()
            await asyncio.gather(*readers, return_exceptions=True)
        self._log("download_finished", **fields, secs=round(monotonic() - began, 3))

    def _ranges(self, paths: list[str]) -> Iterator[tuple[str, int, int]]:
        for path in paths:
            size = self._copy.contents[path].size
            for start in range(0, size or 1, RANGE_BYTES):
                yield path, start, min(size, start + RANGE_BYTES)

    async def _read(self, ranges: Iterator[tuple[str, int, int]]) -> None:
        for path, start, end in ranges:
            revision, file = self._copy.contents[path], self._copy.folder / path
            remote_path, data = f"{self._model}/{path}", memoryview(b"")
            async with self._slots:
                if revision.size:
                    data = await self._client.read(remote_path, revision, start, end)
                elif not await self._client.has_object(remote_path):
                    # Its real key ends in a slash, so it marks an empty folder.
                    await asyncio.to_thread(file.mkdir, exist_ok=True)
                    continue
                await asyncio.to_thread(_write_at, file, start, data)
            self._bytes_left[path] -= end - start
            if not self._bytes_left[path]:
                await asyncio.to_thread(_mark_whole, file, revision)


def _require_room(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        reason = f"it needs {wording.size(needed)}, and {wording.size(free)} is free"
        raise OSError(errno.ENOSPC, reason)


def _write_at(path: Path, offset: int, data: memoryview) -> None:
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.seek(offset)
        file.write(data)


def _mark_whole(path: Path, revision: Revision) -> None:
    # The modification time marks a file as whole, so its data must reach the disk first.
    with path.open("r+b") as file:
        os.fsync(file)
    os.utime(path, (revision.modified_secs, revision.modified_secs))
