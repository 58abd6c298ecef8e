"""The trace store in one SQLite file, which needs no set-up.

Each operation opens the file anew, so one that was deleted, replaced or damaged is noticed at
once. It uses the rollback journal: a write-ahead log is mapped into memory, where a damaged file
would crash the server, and it does not work on network file systems.
"""

import fcntl
import os
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from .blocks import (
    BLOCKS_PER_PAGE,
    END_OF_TIME_NS,
    FORMAT_VERSION,
    RECORDS_PER_BLOCK,
    Block,
    BlockFilter,
    Hit,
    StoreError,
    Tier,
    latest_first,
    max_joined_bytes,
    newer_format,
    tier_to_drop,
)
from .packing import join_labels, pack, unpack
from .records import Record

FILE_NAME = "traces.sqlite"
DAMAGED_FILE_NAME = "traces.sqlite.damaged"
_APPLICATION_ID = int.from_bytes(b"clsp")
_PAGE_BYTES = 4096
_BUSY_SECS = 2
_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB")
_SCHEMA = f"""
PRAGMA page_size = {_PAGE_BYTES};
PRAGMA auto_vacuum = INCREMENTAL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS heads (
    id INTEGER PRIMARY KEY AUTOINCREMENT, tier INTEGER, count INTEGER, size INTEGER,
    first_wall_ns INTEGER, last_wall_ns INTEGER, longest_ns INTEGER, labels BLOB
);
CREATE INDEX IF NOT EXISTS heads_in_order ON heads (tier, last_wall_ns);
-- Apart, so that a scan of the heads does not page through these.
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
# Closing any descriptor of a file drops all of the process's locks on it, so one thread at a time.
_one_at_a_time = threading.Lock()


class _DamageError(StoreError):
    pass


class SqliteStore:
    """Several processes may share the file."""

    def __init__(self, state_dir: Path, max_bytes: int | None) -> None:
        """With no cap, it is only read."""
        self._file = state_dir.absolute() / FILE_NAME
        self._writable = max_bytes is not None
        self.max_append_bytes = min(4 << 20, (max_bytes or 0) // 16)
        # The rest is for the journal, which holds the pages that one append replaces.
        self._max_file_bytes = (max_bytes or 0) - 3 * self.max_append_bytes

    @classmethod
    def open_to_read(cls, state_dir: Path) -> "SqliteStore":
        store = cls(state_dir, None)
        with store._open():
            return store

    def append(self, blocks: Sequence[Block]) -> int:
        rows = [(block, pack(block.records)) for block in blocks]
        with self._open() as db:
            with db:
                db.execute("BEGIN IMMEDIATE")
                dropped = sum(self._add(db, block, packed) for block, packed in rows)
                dropped += self._make_room(db, 0)
            if _pragma(db, "page_count") * _PAGE_BYTES > self._max_file_bytes:
                db.executescript("PRAGMA incremental_vacuum")  # as when the cap has been lowered
            return dropped

    def scan(self, wanted: BlockFilter) -> Iterator[Hit]:
        return latest_first(self._scan_tier(tier, wanted) for tier in wanted.tiers)

    def close(self) -> None:
        """It holds nothing open between operations."""

    def _scan_tier(self, tier: Tier, wanted: BlockFilter) -> Iterator[Hit]:
        tests = ["longest_ns >= ?", "last_wall_ns >= ?", "first_wall_ns <= ?"]
        tests += ["instr(labels, ?)"] * len(wanted.labels)
        source = "x'' FROM heads"
        if wanted.any_key:
            source = "keys FROM heads CROSS JOIN bodies USING (id)"
            tests.append(f"({' OR '.join(['instr(keys, ?)'] * len(wanted.any_key))})")
        query = (
            f"SELECT last_wall_ns, id, {source} WHERE tier = ? AND (last_wall_ns, id) < (?, ?) "
            f"AND {' AND '.join(tests)} ORDER BY last_wall_ns DESC, id DESC LIMIT {BLOCKS_PER_PAGE}"
        )
        bounds = (wanted.min_duration_ns, wanted.since_wall_ns, wanted.until_wall_ns)
        values = (*bounds, *wanted.labels, *wanted.any_key)
        after = (END_OF_TIME_NS, 0)
        while True:
            with self._open() as db:  # a page at a time, so that writers get their turn
                rows = db.execute(query, (tier, *after, *values)).fetchall()
            for last_wall_ns, id, keys in rows:
                yield Hit(tier, last_wall_ns, keys, partial(self._read, id))
            if len(rows) < BLOCKS_PER_PAGE:
                return
            after = rows[-1][:2]

    def _read(self, id: int) -> list[Record]:
        with self._open() as db:
            row = db.execute("SELECT records FROM bodies WHERE id = ?", (id,)).fetchone()
        try:
            return unpack(row[0]) if row else []
        except (TypeError, ValueError):
            return []  # damaged, which does not make the other blocks so

    def _add(self, db: sqlite3.Connection, block: Block, packed: bytes) -> int:
        size = len(block.labels) + len(block.keys) + len(packed)
        if size > self._max_file_bytes // 2:
            return block.count
        dropped = self._make_room(db, size + 2 * _PAGE_BYTES)
        id, whole = self._join(db, block, packed)
        times = (whole.first_wall_ns, whole.last_wall_ns, whole.longest_ns)
        head = (id, whole.tier, whole.count, whole.size, *times, whole.labels)
        id = db.execute("INSERT INTO heads VALUES (?,?,?,?,?,?,?,?)", head).lastrowid
        db.execute("INSERT INTO bodies VALUES (?, ?, ?)", (id, whole.keys, whole.records))
        return dropped

    def _join(self, db: sqlite3.Connection, new: Block, packed: bytes) -> tuple[int | None, Block]:
        """The block to write, packed. If it takes in the latest one, it takes that one's id."""
        times = (new.first_wall_ns, new.last_wall_ns, new.longest_ns)
        alone = Block(new.tier, new.count, *times, new.labels, new.keys, packed)
        latest = db.execute(
            "SELECT id, count, size FROM heads WHERE tier = ? ORDER BY last_wall_ns DESC LIMIT 1",
            (new.tier,),
        ).fetchone()
        if (
            latest is None
            or latest[1] + new.count > RECORDS_PER_BLOCK
            or latest[2] + alone.size > max_joined_bytes(self._max_file_bytes)
        ):
            return None, alone
        row = db.execute(
            "SELECT count, first_wall_ns, last_wall_ns, longest_ns, labels, keys, records "
            "FROM heads JOIN bodies USING (id) WHERE id = ?",
            latest[:1],
        ).fetchone()
        try:
            old = Block(new.tier, *row)
            unpack(old.records)
        except (TypeError, ValueError):  # what follows damage could not be read
            return None, alone
        db.execute("DELETE FROM heads WHERE id = ?", latest[:1])
        return latest[0], Block(
            new.tier,
            old.count + new.count,
            min(old.first_wall_ns, new.first_wall_ns),
            max(old.last_wall_ns, new.last_wall_ns),
            max(old.longest_ns, new.longest_ns),
            join_labels(old.labels, new.labels),
            old.keys + new.keys,
            old.records + packed,
        )

    def _make_room(self, db: sqlite3.Connection, size: int) -> int:
        dropped = 0
        allowed_pages = (self._max_file_bytes - size) // _PAGE_BYTES
        while _pragma(db, "page_count") - _pragma(db, "freelist_count") > allowed_pages:
            sizes = dict(db.execute("SELECT tier, size FROM totals"))
            tier = tier_to_drop(sizes, self._max_file_bytes)
            if tier is None:
                break
            oldest = "SELECT id, count FROM heads WHERE tier = ? ORDER BY last_wall_ns LIMIT 1"
            row = db.execute(oldest, (tier,)).fetchone()
            if row is None:
                raise _DamageError("its totals are wrong")
            db.execute("DELETE FROM heads WHERE id = ?", row[:1])
            dropped += row[1]
        return dropped

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        if not _one_at_a_time.acquire(timeout=2 * _BUSY_SECS):
            raise StoreError("its disk does not answer")
        try:
            header, identity = self._read_header()
            try:
                with self._connect(header) as db:
                    yield db
            except _DamageError as damage:
                if not self._writable:
                    raise
                self._set_aside(identity)
                message = f"it was damaged ({damage}), and is now {DAMAGED_FILE_NAME}"
                raise StoreError(message) from damage
        except OSError as error:
            raise StoreError(f"{error.filename or self._file}: {error.strerror}") from error
        finally:
            _one_at_a_time.release()

    def _read_header(self) -> tuple[bytes, os.stat_result]:
        if not self._file.exists():
            if not self._writable:
                raise StoreError(f"there is no {FILE_NAME} in {self._file.parent}")
            # Private, since traces hold models' logs and tracebacks.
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
                sqlite3.connect(address, _BUSY_SECS, isolation_level=None, uri=True)
            ) as db:
                db.executescript("PRAGMA synchronous = NORMAL; PRAGMA secure_delete = OFF")
                if not _pragma(db, "user_version"):
                    if not self._writable:
                        raise StoreError("it is empty")
                    db.executescript(_SCHEMA)
                yield db
        except sqlite3.Error as error:
            is_damage = getattr(error, "sqlite_errorname", "").startswith(_DAMAGE)
            raise (_DamageError if is_damage else StoreError)(str(error)) from error

    def _set_aside(self, identity: os.stat_result) -> None:
        """Unless a server that shares the folder has done so, and begun a new file."""
        folder = os.open(self._file.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            if self._file.exists() and os.path.samestat(identity, self._file.stat()):
                self._file.with_name(f"{FILE_NAME}-journal").unlink(missing_ok=True)
                self._file.replace(self._file.with_name(DAMAGED_FILE_NAME))
        finally:
            os.close(folder)


def _check_format(header: bytes) -> None:
    """From the bytes, since SQLite may change a file just by opening it."""
    if len(header) < 100 or not header.startswith(b"SQLite format 3\0"):
        raise _DamageError("file is not a database")
    version, application = int.from_bytes(header[60:64]), int.from_bytes(header[68:72])
    if version > FORMAT_VERSION:
        raise newer_format(version)
    # With a write-ahead log, the true version may be in the log.
    if application != _APPLICATION_ID or header[18] == 2:
        raise StoreError("it is from a newer clearspan, or from another program")


def _pragma(db: sqlite3.Connection, name: str) -> Any:
    return db.execute(f"PRAGMA {name}").fetchone()[0]
