"""A store's SQLite file: opening it, checking its format, and setting a damaged one aside.

Each operation opens the file anew, so one that was deleted, replaced or damaged is noticed at
once. It uses the rollback journal: a write-ahead log is mapped into memory, where a damaged file
would crash the server, and it does not work on network file systems.
"""

import fcntl
import os
import sqlite3
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

from .blocks import BusyError, StoreError, newer_format

_DAMAGED_SUFFIX = ".damaged"
PAGE_BYTES = 4096
_BUSY_SECS = 2
# No single operation reads or writes more than some megabytes, so one this slow is stuck.
_STUCK_SECS = 10
_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB")


@dataclass(frozen=True)
class FileFormat:
    """A kind of file: its name, the marks in its header, and the SQL that makes its tables."""

    name: str
    application_id: int
    version: int
    tables: str

    @property
    def schema(self) -> str:
        return f"""
PRAGMA page_size = {PAGE_BYTES};
PRAGMA auto_vacuum = INCREMENTAL;
BEGIN IMMEDIATE;
{self.tables}
PRAGMA application_id = {self.application_id};
PRAGMA user_version = {self.version};
COMMIT;
"""


class DamageError(StoreError):
    """The file is corrupt. A `SqliteFile` that may write sets it aside, and starts a new one."""


class _StuckAwareLock:
    """A lock whose waiters time out only if one holder is stuck, however long the queue is."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._changed_at = monotonic()

    @contextmanager
    def take(self) -> Iterator[None]:
        while not self._lock.acquire(timeout=_BUSY_SECS):
            if monotonic() - self._changed_at > _STUCK_SECS:
                raise StoreError("its disk does not answer")
        self._changed_at = monotonic()
        try:
            yield
        finally:
            self._lock.release()


# Closing any descriptor of a file drops all of the process's locks on it, so only one thread at a
# time may have a file open. The key is the file's name.
_file_locks: dict[str, _StuckAwareLock] = defaultdict(_StuckAwareLock)


class SqliteFile:
    """Opens the store's file for one operation at a time. Several processes may share it."""

    def __init__(self, state_dir: Path, format: FileFormat, *, is_writable: bool) -> None:
        self._format = format
        self._file = state_dir.absolute() / format.name
        self._lock = _file_locks[format.name]
        self._writable = is_writable

    def exists(self) -> bool:
        """Say whether there is anything to read. A writer makes the file before its tables."""
        try:
            return self._file.stat().st_size > 0
        except OSError as error:  # Opening the file explains any other error.
            return not isinstance(error, (FileNotFoundError, NotADirectoryError))

    @contextmanager
    def open(self) -> Iterator[sqlite3.Connection]:
        with self._lock.take(), self._open() as db:
            yield db

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            header, identity = self._read_header()
            try:
                with self._connect(header) as db:
                    yield db
            except DamageError as damage:
                if not self._writable:
                    raise
                self._set_aside(identity)
                name = self._file.name + _DAMAGED_SUFFIX
                raise StoreError(f"it was damaged ({damage}), and is now {name}") from damage
        except OSError as error:
            raise StoreError(f"{error.filename or self._file}: {error.strerror}") from error

    def _read_header(self) -> tuple[bytes, os.stat_result]:
        if not self._file.exists():
            if not self._writable:
                raise StoreError(f"there is no {self._file.name} in {self._file.parent}")
            # The file is private, since traces hold models' logs and tracebacks.
            self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._file.touch(mode=0o600)
        with self._file.open("rb") as file:
            return file.read(100), os.fstat(file.fileno())

    @contextmanager
    def _connect(self, header: bytes) -> Iterator[sqlite3.Connection]:
        if header:
            _check_format(header, self._format)
        # Even a reader asks to write, to undo what a killed server left half done. If it may
        # not, SQLite opens the file read-only.
        address = f"{self._file.as_uri()}?mode=rw"
        try:
            with closing(
                sqlite3.connect(address, timeout=_BUSY_SECS, isolation_level=None, uri=True)
            ) as db:
                db.executescript("PRAGMA synchronous = NORMAL; PRAGMA secure_delete = OFF")
                if not pragma(db, "user_version"):
                    if not self._writable:
                        raise StoreError("it is empty")
                    db.executescript(self._format.schema)
                yield db
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY"):
                raise BusyError("another process has it locked") from error
            raise (DamageError if is_damage(error) else StoreError)(str(error)) from error

    def _set_aside(self, identity: os.stat_result) -> None:
        """Rename the damaged file, unless a server that shares the folder has replaced it."""
        folder = os.open(self._file.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            if self._file.exists() and os.path.samestat(identity, self._file.stat()):
                self._file.with_name(f"{self._file.name}-journal").unlink(missing_ok=True)
                self._file.replace(self._file.with_name(self._file.name + _DAMAGED_SUFFIX))
        finally:
            os.close(folder)


def _check_format(header: bytes, format: FileFormat) -> None:
    """Check the format from the header's bytes, since SQLite may change a file by opening it."""
    if len(header) < 100 or not header.startswith(b"SQLite format 3\0"):
        raise DamageError("file is not a database")
    version, application = int.from_bytes(header[60:64]), int.from_bytes(header[68:72])
    if version > format.version:
        raise newer_format(version, format.version)
    # A server that stopped while making the file leaves it with no tables. Bytes 40 to 43 of the
    # header count schema changes.
    is_blank = not (version or application or int.from_bytes(header[40:44]))
    # With a write-ahead log, the true version may be in the log.
    if not (is_blank or application == format.application_id) or header[18] == 2:
        raise StoreError("it is from a newer clearspan, or from another program")


def is_damage(error: Exception) -> bool:
    """Say whether an error from SQLite means that the file is corrupt."""
    return getattr(error, "sqlite_errorname", "").startswith(_DAMAGE)


def pragma(db: sqlite3.Connection, name: str) -> int:
    return int(db.execute(f"PRAGMA {name}").fetchone()[0])


def used_bytes(db: sqlite3.Connection) -> int:
    return (pragma(db, "page_count") - pragma(db, "freelist_count")) * PAGE_BYTES


def vacuum_if_over(db: sqlite3.Connection, max_bytes: int) -> None:
    """Give free pages back if the file is over its cap, as it is after the cap was lowered."""
    if pragma(db, "page_count") * PAGE_BYTES > max_bytes:
        db.executescript("PRAGMA incremental_vacuum")
