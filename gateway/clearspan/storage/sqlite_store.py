"""The trace store in one SQLite file, which needs no set-up."""

import sqlite3
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ..tracing.records import Record
from .blocks import (
    BLOCKS_PER_PAGE,
    END_OF_TIME_NS,
    FORMAT_VERSION,
    RECORDS_PER_BLOCK,
    Block,
    BlockFilter,
    Hit,
    Tier,
    latest_first,
    max_joined_bytes,
    tier_floor,
    tier_to_drop,
)
from .packing import join_labels, pack, unpack
from .sqlite_file import PAGE_BYTES, DamageError, FileFormat, SqliteFile, used_bytes, vacuum_if_over

FILE_NAME = "traces.sqlite"
_FORMAT = FileFormat(
    FILE_NAME,
    application_id=int.from_bytes(b"clsp"),
    version=FORMAT_VERSION,
    tables="""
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
""",
)
_ROWS_PER_INSERT = 100  # Older versions of SQLite take only 999 values in a statement.
# A scan lets go of the file after this many blocks, whether or not any of them matched.
_BLOCKS_PER_TURN = 4096
# Ids rise with each block, and an index is ordered by id within each value. Earlier releases made
# no such index, and are not disturbed by it.
_INDEX_BY_WRITE_ORDER = "CREATE INDEX IF NOT EXISTS heads_as_written ON heads (tier)"
# This selects a tier's oldest blocks, up to a number of bytes, and gives their IDs and how many
# records they hold.
_OLDEST = """
SELECT group_concat(id), sum(count) FROM (
    SELECT id, count, sum(size) OVER (ORDER BY id) - size AS before FROM (
        SELECT id, count, size FROM heads WHERE tier = ? ORDER BY id LIMIT 256
    )
) WHERE before < ?
"""
_BETWEEN = "tier = ? AND (last_wall_ns, id) < (?, ?) AND (last_wall_ns, id) >= (?, ?)"
_LATEST_FIRST = "ORDER BY last_wall_ns DESC, id DESC"
_END_OF_TURN = (
    f"SELECT last_wall_ns, id FROM heads WHERE {_BETWEEN} {_LATEST_FIRST} "
    f"LIMIT 1 OFFSET {_BLOCKS_PER_TURN}"
)


class SqliteStore:
    """A `DurableStore` in the state folder."""

    def __init__(self, state_dir: Path, max_bytes: int | None) -> None:
        """If `max_bytes` is None, the store is only read."""
        self._file = SqliteFile(state_dir, _FORMAT, is_writable=max_bytes is not None)
        self.max_append_bytes = min(4 << 20, (max_bytes or 0) // 16)
        # The rest is for the journal, which holds the pages that one append replaces.
        self._max_file_bytes = (max_bytes or 0) - 3 * self.max_append_bytes

    @classmethod
    def open_to_read(cls, state_dir: Path) -> "SqliteStore":
        """Open an existing store. Raises StoreError if it is missing or cannot be read."""
        store = cls(state_dir, None)
        with store._file.open():
            return store

    def exists(self) -> bool:
        return self._file.exists()

    def append(self, blocks: Sequence[Block]) -> int:
        """Write blocks in few statements, since each takes the GIL from the gateway's loop."""
        rows: list[Block] = []
        dropped = 0
        for block in sorted(blocks, key=lambda block: block.tier):
            block = replace(block, records=pack(block.records))
            if block.size > self._max_file_bytes // 2:
                dropped += block.count
            elif rows and self._may_join(rows[-1].tier, rows[-1].count, rows[-1].size, block):
                rows[-1] = _joined(rows[-1], block)
            else:
                rows.append(block)
        with self._file.open() as db:
            with db:
                db.execute("BEGIN IMMEDIATE")
                db.execute(_INDEX_BY_WRITE_ORDER)
                dropped += self._make_room(db, sum(row.size for row in rows) + 2 * PAGE_BYTES)
                for _, of_tier in groupby(rows, lambda block: block.tier):
                    self._add(db, list(of_tier))
                dropped += self._make_room(db, 0)
            vacuum_if_over(db, self._max_file_bytes)
            return dropped

    def scan(self, wanted: BlockFilter) -> Iterator[Hit]:
        return latest_first(self._scan_tier(tier, wanted) for tier in wanted.tiers)

    def close(self) -> None:
        """Do nothing, because the file is not held open between operations."""

    def _scan_tier(self, tier: Tier, wanted: BlockFilter) -> Iterator[Hit]:
        tests = ["longest_ns >= ?", "first_wall_ns <= ?"]
        tests += ["instr(labels, ?)"] * len(wanted.labels)
        source = "x'' FROM heads"
        if wanted.any_key:
            source = "keys FROM heads CROSS JOIN bodies USING (id)"
            tests.append(f"({' OR '.join(['instr(keys, ?)'] * len(wanted.any_key))})")
        query = (
            f"SELECT last_wall_ns, id, {source} WHERE {_BETWEEN} AND {' AND '.join(tests)} "
            f"{_LATEST_FIRST} LIMIT {BLOCKS_PER_PAGE}"
        )
        values = (wanted.min_duration_ns, wanted.until_wall_ns, *wanted.labels, *wanted.any_key)
        # These are positions in the index, which is walked from the latest block backwards.
        position, last = (END_OF_TIME_NS, 0), (wanted.since_wall_ns, 0)
        while position != last:
            with self._file.open() as db:
                end = db.execute(_END_OF_TURN, (tier, *position, *last)).fetchone() or last
                rows = db.execute(query, (tier, *position, *end, *values)).fetchall()
            for last_wall_ns, id, keys in rows:
                yield Hit(tier, last_wall_ns, keys, partial(self._read, id))
            position = rows[-1][:2] if len(rows) == BLOCKS_PER_PAGE else end

    def _read(self, id: int) -> list[Record]:
        with self._file.open() as db:
            row = db.execute("SELECT records FROM bodies WHERE id = ?", (id,)).fetchone()
        return unpack(row[0]) if row else []

    def _add(self, db: sqlite3.Connection, rows: list[Block]) -> None:
        """Insert packed blocks of one tier, joining the first to the tier's last if it fits."""
        if latest := self._take_latest(db, rows[0]):
            id, old = latest
            _insert(db, [_joined(old, rows.pop(0))], id)
        for start in range(0, len(rows), _ROWS_PER_INSERT):
            _insert(db, rows[start : start + _ROWS_PER_INSERT], None)

    def _may_join(self, tier: Tier, count: int, size: int, new: Block) -> bool:
        return (
            tier == new.tier
            and count + new.count <= RECORDS_PER_BLOCK
            and size + new.size <= max_joined_bytes(self._max_file_bytes)
        )

    def _take_latest(self, db: sqlite3.Connection, new: Block) -> tuple[int, Block] | None:
        """Remove and return the tier's last block, with its ID, if the new one can join it."""
        latest = db.execute(
            "SELECT id, count, size FROM heads WHERE tier = ? ORDER BY id DESC LIMIT 1",
            (new.tier,),
        ).fetchone()
        if latest is None or not self._may_join(new.tier, latest[1], latest[2], new):
            return None
        row = db.execute(
            "SELECT count, first_wall_ns, last_wall_ns, longest_ns, labels, keys, records "
            "FROM heads JOIN bodies USING (id) WHERE id = ?",
            latest[:1],
        ).fetchone()
        # Records that were joined to a damaged block could not be read.
        if row is None or not unpack(row[-1]):
            return None
        db.execute("DELETE FROM heads WHERE id = ?", latest[:1])
        return latest[0], Block(new.tier, *row)

    def _make_room(self, db: sqlite3.Connection, size: int) -> int:
        """Drop old blocks until `size` more bytes fit. Returns how many records were lost."""
        dropped = 0
        allowed_bytes = (self._max_file_bytes - size) // PAGE_BYTES * PAGE_BYTES
        while (excess := used_bytes(db) - allowed_bytes) > 0:
            sizes = dict(db.execute("SELECT tier, size FROM totals"))
            tier = tier_to_drop(sizes, self._max_file_bytes)
            if tier is None:
                break
            # Dropping stops at the tier's floor, where it may be another tier's turn.
            wanted = max(1, min(excess, sizes[tier] - tier_floor(self._max_file_bytes)))
            ids, count = db.execute(_OLDEST, (tier, wanted)).fetchone()
            if ids is None:
                raise DamageError("its totals are wrong")
            db.execute(f"DELETE FROM heads WHERE id IN ({ids})")
            dropped += count
        return dropped


def _joined(old: Block, new: Block) -> Block:
    return Block(
        new.tier,
        old.count + new.count,
        min(old.first_wall_ns, new.first_wall_ns),
        max(old.last_wall_ns, new.last_wall_ns),
        max(old.longest_ns, new.longest_ns),
        join_labels(old.labels, new.labels),
        old.keys + new.keys,
        old.records + new.records,
    )


def _insert(db: sqlite3.Connection, rows: list[Block], id: int | None) -> None:
    """Insert blocks under the next free IDs, or a single block under the given `id`."""
    heads = [
        (id, b.tier, b.count, b.size, b.first_wall_ns, b.last_wall_ns, b.longest_ns, b.labels)
        for b in rows
    ]
    first_id = _insert_values(db, "heads", heads) - len(rows) + 1
    bodies = [(id, row.keys, row.records) for id, row in enumerate(rows, first_id)]
    _insert_values(db, "bodies", bodies)


def _insert_values(db: sqlite3.Connection, table: str, rows: Sequence[tuple[Any, ...]]) -> int:
    """Insert rows with one statement, and return the last row's ID."""
    places = ",".join([f"({','.join('?' * len(rows[0]))})"] * len(rows))
    values = [value for row in rows for value in row]
    return db.execute(f"INSERT INTO {table} VALUES {places}", values).lastrowid or 0
