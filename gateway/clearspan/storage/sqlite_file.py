"""The trace store's SQLite file: its schema, opening it, and setting a damaged one aside.

Each operation opens the file anew, so one that was deleted, replaced or damaged is noticed at
once. It uses the rollback journal: a write-ahead log is mapped into memory, where a damaged file
would crash the server, and it does not work on network file systems.
"""

import fcntl
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from time import monotonic

from .blocks import FORMAT_VERSION, BusyError, StoreError, newer_format

FILE_NAME = "traces.sqlite"
DAMAGED_FILE_NAME = "traces.sqlite.damaged"
_APPLICATION_ID = int.from_bytes(b"clsp")
PAGE_BYTES = 4096
_BUSY_SECS = 2
# No single operation reads or writes more than some megabytes, so one this slow is stuck.
_STUCK_SECS = 10
_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB")
_SCHEMA = f"""
PRAGMA page_size = {PAGE_BYTES};
PRAGMA auto_vacuum = INCREMENTAL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS heads (
    id INTEGER PRIMARY KEY AUTOINCREMENT, tier INTEGER, count INTEGER, size INTEGER,
    first_wall_ns INTEGER, last_wall_ns INTEGER, longest_ns INTEGER, labels BLOB
);
CREATE INDEX IF NOT EXISTS heads_in_order ON heads (tier, last_wall_ns);
-- Bodies have their own table, so that a scan of the heads does not page through them.
CREATE TABLE IF NOT EXISTS bodies (id INTEGER PRIMARY KEY, keys BLOB, records BLOB);
CREATE TABLE IF NOT EXISTS totals (tier INTEGER PRIMARY KEY, size INTEGER);
INSERT OR IGNORE INTO totals VALUES (0, 0), (1, 0), (2, 0);
CREATE TRIGGER IF NOT EXISTS block_added AFTER INSERT ON heads BEGIN
    UPDATE totals SET size = size + new.size WHERE tier = new.tier;
END;
CREATE TRIGGER IF NOT EXISTS block_dropped AFTER DELETE ON heads BEGIN
    UPDATE totals SET size = size - old.size WHERE tier = old.tier;
    DELETE FROM bodies WHERE id = old.id;
END;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class DamageError(StoreError):
    """The file is corrupt. A writer sets it aside, and starts a new one."""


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
# time may have the file open.
_file_lock = _StuckAwareLock()


class SqliteFile:
    """Opens the store's file for one operation at a time. Several processes may share it."""

    def __init__(self, state_dir: Path, *, is_writable: bool) -> None:
        self._file = state_dir.absolute() / FILE_NAME
        self._writable = is_writable

    @contextmanager
    def open(self) -> Iterator[sqlite3.Connection]:
        with _file_lock.take(), self._open() as db:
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
                message = f"it was damaged ({damage}), and is now {DAMAGED_FILE_NAME}"
                raise StoreError(message) from damage
        except OSError as error:
            raise StoreError(f"{error.filename or self._file}: {error.strerror}") from error

    def _read_header(self) -> tuple[bytes, os.stat_result]:
        if not self._file.exists():
            if not self._writable:
                raise StoreError(f"there is no {FILE_NAME} in {self._file.parent}")
            # The file is private, since traces hold models' logs and tracebacks.
            self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._file.touch(mode=0o600)
        with self._file.open("rb") as file:
            return file.read(100), os.fstat(file.fileno())

    @contextmanager
    def _connect(self, header: bytes) -> Iterator[sqlite3.Connection]:
        if header:
            _check_format(header)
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
                    db.executescript(_SCHEMA)
                yield db
        except sqlite3.Error as error:
            name = getattr(error, "sqlite_errorname", "")
            if name.startswith("SQLITE_BUSY"):
                raise BusyError("another process has it locked") from error
            raise (DamageError if name.startswith(_DAMAGE) else StoreError)(str(error)) from error

    def _set_aside(self, identity: os.stat_result) -> None:
        """Rename the damaged file, unless a server that shares the folder has replaced it."""
        folder = os.open(self._file.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            if self._file.exists() and os.path.samestat(identity, self._file.stat()):
                self._file.with_name(f"{FILE_NAME}-journal").unlink(missing_ok=True)
                self._file.replace(self._file.with_name(DAMAGED_FILE_NAME))
        finally:
            os.close(folder)


def _check_format(header: bytes) -> None:
    """Check the format from the header's bytes, since SQLite may change a file by opening it."""
    if len(header) < 100 or not header.startswith(b"SQLite format 3\0"):
        raise DamageError("file is not a database")
    version, application = int.from_bytes(header[60:64]), int.from_bytes(header[68:72])
    if version > FORMAT_VERSION:
        raise newer_format(version)
    # A server that stopped while making the file leaves it with no tables. Bytes 40 to 43 of the
    # header count schema changes.
    is_blank = not (version or application or int.from_bytes(header[40:44]))
    # With a write-ahead log, the true version may be in the log.
    if not (is_blank or application == _APPLICATION_ID) or header[18] == 2:
        raise StoreError("it is from a newer clearspan, or from another program")


def pragma(db: sqlite3.Connection, name: str) -> int:
    return int(db.execute(f"PRAGMA {name}").fetchone()[0])
