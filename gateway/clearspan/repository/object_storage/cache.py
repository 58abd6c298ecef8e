"""The copies of one repository's models on this machine, which several processes may share.

    format-1/BUCKET-HASH/
        models/NAME                     a link to the latest whole copy
        copies/NAME/.lock               held by whoever adds, pins or removes a copy of the model
        copies/NAME/ID/.manifest.json   the revisions that this copy is of
        copies/NAME/ID/.unfinished      there until the download ends, so that it can be resumed
        copies/NAME/ID/NAME/            the model's folder, which workers are given

A copy's manifest is written first. A file gets its object's modification time only once it is all
on disk, so a copy is whole if each file has the manifest's size and time. That one test finds a
download that was cut short, and a file that was deleted or edited later.

Nothing is written to a copy once it is whole. A change makes a new one, with hard links to the
files that are the same. A process *pins* each copy that it uses with a shared lock on the manifest,
and the kernel releases that if it dies. `models/` is an ordinary repository, and is where captures
say that their models are.
"""

import asyncio
import fcntl
import os
import secrets
import shutil
import stat
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path
from typing import BinaryIO

import msgspec

from .. import layout
from .contents import Contents
from .urls import BucketUrl

_FORMAT = "format-1"
_MANIFEST = ".manifest.json"
_UNFINISHED = ".unfinished"
_LOCK_POLL_SECS = 0.05


@dataclass(frozen=True)
class Copy:
    """A local copy of one state of a model's files. Its download may not have finished."""

    folder: Path
    contents: Contents

    def has(self, path: str) -> bool:
        """Say whether a file is as it was downloaded."""
        revision = self.contents[path]
        try:
            status = (self.folder / path).lstat()
        except OSError:
            return False
        if stat.S_ISDIR(status.st_mode):
            return revision.size == 0  # The object is the marker of an empty folder.
        return (status.st_size, status.st_mtime) == (revision.size, revision.modified_secs)

    def missing(self) -> list[str]:
        return [path for path in self.contents if not self.has(path)]

    def pin(self) -> BinaryIO:
        """Keep every process from removing the copy, until the returned file is closed."""
        manifest = (self.folder.parent / _MANIFEST).open("rb")
        fcntl.flock(manifest, fcntl.LOCK_SH)
        return manifest


class Cache:
    """Makes, finds and removes the copies of one repository's models.

    Its methods raise OSError. Those that take a model's name need that model's lock.
    """

    def __init__(self, directory: Path, url: BucketUrl) -> None:
        place = blake2b(f"{url.endpoint} {url}".encode(), digest_size=6).hexdigest()
        self.directory = directory.absolute()
        self._url = url
        self._root = self.directory / _FORMAT / f"{url.bucket}-{place}"
        self.models = self._root / "models"

    def create(self) -> None:
        self.models.mkdir(parents=True, exist_ok=True)
        if layout.origin_of(self.models) != str(self._url):
            layout.write_origin(self.models, str(self._url))

    def model_names(self) -> list[str]:
        """Name the models that have a copy."""
        names = layout.names_in(self._root / "copies")
        return [name for name in names if self._copy_folders(name)]

    @asynccontextmanager
    async def locked(self, model: str) -> AsyncIterator[None]:
        """Wait for a model's lock. Another server may hold it for all of a download."""
        with await asyncio.to_thread(self._open_lock, model) as lock:
            while not _try_lock(lock):
                await asyncio.sleep(_LOCK_POLL_SECS)
            yield

    def whole_copy(self, model: str, contents: Contents) -> Copy | None:
        copies = (copy for copy in self._copies(model) if copy.contents == contents)
        return next((copy for copy in copies if not copy.missing()), None)

    def begin_copy(self, model: str, contents: Contents) -> Copy:
        """Make a copy that has the files which need no download, and remove unused ones."""
        earlier = self._copies(model)
        home = self._root / "copies" / model / secrets.token_hex(4)
        copy = Copy(home / model, contents)
        copy.folder.mkdir(parents=True)
        layout.write_origin(home, str(self._url))
        (home / _UNFINISHED).touch()
        (home / _MANIFEST).write_bytes(msgspec.json.encode(contents))
        for path, revision in contents.items():
            (copy.folder / path).parent.mkdir(parents=True, exist_ok=True)
            for other in earlier:
                if other.contents.get(path) == revision and other.has(path):
                    with suppress(OSError):  # What cannot be linked is downloaded again.
                        os.link(other.folder / path, copy.folder / path)
                    break
        with copy.pin():
            self.prune(model, unfinished_too=True)
        return copy

    def make_latest(self, model: str, copy: Copy) -> None:
        self.create()  # Someone may have emptied the cache since the start.
        (copy.folder.parent / _UNFINISHED).unlink(missing_ok=True)
        target = Path("..", copy.folder.relative_to(self._root))
        link = copy.folder.parent / ".link"
        link.unlink(missing_ok=True)
        link.symlink_to(target)
        link.replace(self.models / model)

    def prune(self, model: str, *, unfinished_too: bool = False) -> None:
        """Remove a model's copies, except the latest and those that are pinned."""
        latest = (self.models / model).resolve().parent.name
        for home in self._copy_folders(model):
            is_kept = home.name == latest or (not unfinished_too and (home / _UNFINISHED).exists())
            if not (is_kept or _is_pinned(home)):
                shutil.rmtree(home, ignore_errors=True)

    def forget(self, model: str) -> None:
        """Remove all of a model's copies that are not pinned."""
        (self.models / model).unlink(missing_ok=True)
        self.prune(model, unfinished_too=True)

    def _open_lock(self, model: str) -> BinaryIO:
        folder = self._root / "copies" / model
        folder.mkdir(parents=True, exist_ok=True)
        return (folder / ".lock").open("ab")

    def _copy_folders(self, model: str) -> list[Path]:
        folder = self._root / "copies" / model
        return [folder / name for name in layout.names_in(folder) if not name.startswith(".")]

    def _copies(self, model: str) -> list[Copy]:
        copies = []
        for home in self._copy_folders(model):
            with suppress(OSError, msgspec.DecodeError):
                contents = msgspec.json.decode((home / _MANIFEST).read_bytes(), type=Contents)
                copies.append(Copy(home / model, contents))
        return copies


def _try_lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_pinned(home: Path) -> bool:
    try:
        # NFS grants an exclusive lock only on a file that is open for writing.
        with (home / _MANIFEST).open("r+b") as manifest:
            return not _try_lock(manifest)
    except FileNotFoundError:
        return False
