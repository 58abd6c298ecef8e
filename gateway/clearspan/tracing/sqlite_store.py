"""The trace store in one SQLite file, which needs no set-up."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from .blocks import Block, BlockFilter, Hit, StoreError, Tier, decode_records
from .records import Record

FORMAT_VERSION = 1
FILE_NAME = "traces.sqlite"
_MAX_JOURNAL_BYTES = 4 << 20
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS blocks (
    id INTEGER PRIMARY KEY AUTOINCREMENT, tier INTEGER, count INTEGER, size INTEGER,
    first_wall_ns INTEGER, last_wall_ns INTEGER, longest_ns INTEGER, labels BLOB, keys BLOB
);
CREATE INDEX IF NOT EXISTS blocks_by_tier ON blocks (tier, id);
-- Apart, so that a scan of the blocks does not page through their records.
CREATE TABLE IF NOT EXISTS records (block INTEGER PRIMARY KEY, data BLOB);
CREATE TABLE IF NOT EXISTS totals (tier INTEGER PRIMARY KEY, size INTEGER);
INSERT OR IGNORE INTO totals VALUES (0, 0), (1, 0), (2, 0);
CREATE TRIGGER IF NOT EXISTS block_added AFTER INSERT ON blocks BEGIN
    UPDATE totals SET size = size + new.size WHERE tier = new.tier;
END;
CREATE TRIGGER IF NOT EXISTS block_dropped AFTER DELETE ON blocks BEGIN
    UPDATE totals SET size = size - old.size WHERE tier = old.tier;
    DELETE FROM records WHERE block = old.id;
END;
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


@contextmanager
def _as_store_error() -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError, msgspec.DecodeError) as error:
        raise StoreError(str(error)) from error


class SqliteStore:
    def __init__(self, connection: sqlite3.Connection, max_bytes: int) -> None:
        self._db = connection
        self._journal_bytes = min(_MAX_JOURNAL_BYTES, max_bytes // 8)
        self._max_data_bytes = max_bytes - 3 * self._journal_bytes

    @classmethod
    def create(cls, state_dir: Path | None, max_bytes: int) -> "SqliteStore":
        """Open the store for writing. With no directory, it lives in memory."""
        with _as_store_error():
            if state_dir is not None:
                # Traces hold models' logs and tracebacks.
                state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
                with suppress(FileExistsError):
                    (state_dir / FILE_NAME).touch(mode=0o600, exist_ok=False)
            store = cls(
                _connect(str(state_dir / FILE_NAME) if state_dir else ":memory:"), max_bytes
            )
            store._db.executescript(
                f"""
                PRAGMA journal_mode = WAL;
                PRAGMA synchronous = NORMAL;
                PRAGMA journal_size_limit = {store._journal_bytes};
                PRAGMA wal_autocheckpoint = {max(1, store._journal_bytes // 4096)};
                {_SCHEMA}"""
            )
            return store

    @classmethod
    def open_to_read(cls, state_dir: Path) -> "SqliteStore":
        file = (state_dir / FILE_NAME).resolve()
        if not file.is_file():
            raise StoreError(f"there is no {FILE_NAME} in {state_dir}")
        with _as_store_error():
            try:
                return cls(_connect(f"{file.as_uri()}?mode=ro", uri=True), 0)
            except sqlite3.OperationalError:  # in a read-only folder, it cannot make its journal
                return cls(_connect(f"{file.as_uri()}?immutable=1", uri=True), 0)

    def append(self, blocks: Sequence[Block]) -> int:
        with _as_store_error(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            sizes = [len(block.records) + len(block.keys) + len(block.labels) for block in blocks]
            dropped = self._make_room(sum(sizes))
            for block, size in zip(blocks, sizes, strict=True):
                times = (block.first_wall_ns, block.last_wall_ns, block.longest_ns)
                row = (block.tier, block.count, size, *times, block.labels, block.keys)
                added = self._db.execute("INSERT INTO blocks VALUES (NULL,?,?,?,?,?,?,?,?)", row)
                self._db.execute(
                    "INSERT INTO records VALUES (?, ?)", (added.lastrowid, block.records)
                )
            # These blocks alone may be more than a small store holds.
            return dropped + self._make_room(0)

    def scan(self, wanted: BlockFilter) -> Iterator[Hit]:
        # The + keeps SQLite on the id order, which lets a caller stop early.
        tests = [f"+tier IN ({', '.join('?' * len(wanted.tiers))})"]
        tests += ["longest_ns >= ?", "last_wall_ns >= ?", "first_wall_ns <= ?"]
        tests += ["instr(labels, ?)"] * len(wanted.labels)
        if wanted.any_key:
            tests.append(f"({' OR '.join(['instr(keys, ?)'] * len(wanted.any_key))})")
        bounds = (wanted.min_duration_ns, wanted.since_wall_ns, wanted.until_wall_ns)
        keys = "keys" if wanted.any_key else "x''"
        with _as_store_error():
            rows = self._db.execute(
                f"SELECT id, tier, last_wall_ns, {keys} FROM blocks "
                f"WHERE {' AND '.join(tests)} ORDER BY id DESC",
                (*wanted.tiers, *bounds, *wanted.labels, *wanted.any_key),
            )
            for id, tier, last_wall_ns, found_keys in rows:
                yield Hit(id, Tier(tier), last_wall_ns, found_keys)

    def read(self, block_id: int) -> list[Record]:
        with _as_store_error():
            row = self._db.execute(
                "SELECT data FROM records WHERE block = ?", (block_id,)
            ).fetchone()
            return decode_records(row[0]) if row else []

    def close(self) -> None:
        with _as_store_error():
            self._db.close()

    def _make_room(self, size: int) -> int:
        dropped = 0
        while self._used_bytes() + size > self._max_data_bytes:
            sizes = dict(self._db.execute("SELECT tier, size FROM totals WHERE size > 0"))
            if not sizes:
                break
            # Each tier keeps a floor, or a flood of failures would leave nothing to compare with.
            above_floor = [tier for tier in sizes if sizes[tier] > self._max_data_bytes // 8]
            oldest = "SELECT id, count FROM blocks WHERE tier = ? ORDER BY id LIMIT 1"
            id, count = self._db.execute(oldest, (min(above_floor or sizes),)).fetchone()
            self._db.execute("DELETE FROM blocks WHERE id = ?", (id,))
            dropped += count
        return dropped

    def _used_bytes(self) -> int:
        pages, free, page_size = (
            self._db.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("page_count", "freelist_count", "page_size")
        )
        return int((pages - free) * page_size)


def _connect(address: str, **options: Any) -> sqlite3.Connection:
    """Reads the format version before anything can write to the file."""
    connection: sqlite3.Connection = sqlite3.connect(
        address, timeout=5, isolation_level=None, check_same_thread=False, **options
    )
    try:
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise StoreError(
                f"it has format version {version}, from a newer clearspan; this one reads "
                f"{FORMAT_VERSION}"
            )
    except BaseException:
        connection.close()
        raise
    return connection
