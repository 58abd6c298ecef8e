"""The history in one SQLite file, beside the trace store's."""

import sqlite3
from collections.abc import Sequence
from pathlib import Path

from ..sqlite_file import FileFormat, SqliteFile, used_bytes, vacuum_if_over
from .rows import FORMAT_VERSION, Head, Row, RowFilter, RowLevel
from .summaries import Series

FILE_NAME = "history.sqlite"
_FORMAT = FileFormat(
    FILE_NAME,
    application_id=int.from_bytes(b"clsh"),
    version=FORMAT_VERSION,
    tables="""
CREATE TABLE IF NOT EXISTS rows (
    id TEXT UNIQUE, level INTEGER, server TEXT, model TEXT, caller TEXT,
    first_ns INTEGER, last_ns INTEGER, models TEXT, body BLOB, samples BLOB
);
-- A search tests these columns, and so it reads no row that it will not return.
CREATE INDEX IF NOT EXISTS rows_by_time ON rows (level, last_ns, first_ns, models);
""",
)
_SELECT = """
SELECT id, server, model, caller, first_ns, last_ns, models, body, {samples} FROM rows
WHERE level = ? AND last_ns >= ? AND first_ns <= ? AND instr(models, ?) ORDER BY last_ns LIMIT ?
"""
_OLDEST = "SELECT last_ns, rowid FROM rows WHERE level = ? ORDER BY last_ns LIMIT 1"


class SqliteHistory:
    """A `HistoryStore` in the state folder."""

    def __init__(self, state_dir: Path, max_bytes: int | None) -> None:
        """If `max_bytes` is None, the history is only read."""
        self._file = SqliteFile(state_dir, _FORMAT, is_writable=max_bytes is not None)
        # The rest is for the journal, which holds the pages that one write replaces.
        self._max_file_bytes = (max_bytes or 0) * 7 // 8

    def exists(self) -> bool:
        return self._file.exists()

    def read(self, wanted: RowFilter) -> list[Row]:
        query = _SELECT.format(samples="samples" if wanted.with_samples else "x''")
        values = (wanted.since_ns, wanted.until_ns, wanted.label, wanted.limit)
        with self._file.open() as db, db:
            db.execute("BEGIN")  # No row can move to another level between the statements.
            return [
                Row(Head(id, level, Series(*series), first_ns, last_ns, models), body, samples)
                for level in wanted.levels
                for id, *series, first_ns, last_ns, models, body, samples in db.execute(
                    query, (level, *values)
                )
            ]

    def earliest_ns(self) -> int | None:
        """Return the time at which the history begins, or None if it is empty."""
        with self._file.open() as db:
            earliest: int | None = db.execute("SELECT min(first_ns) FROM rows").fetchone()[0]
            return earliest

    def write(self, rows: Sequence[Row], replacing: Sequence[Head] = ()) -> None:
        with self._file.open() as db:
            with db:
                db.execute("BEGIN IMMEDIATE")
                ids = [(head.id,) for head in replacing]
                if ids and db.executemany("DELETE FROM rows WHERE id = ?", ids).rowcount < len(ids):
                    db.rollback()
                    return
                places = ",".join("?" * 10)
                db.executemany(f"INSERT OR IGNORE INTO rows VALUES ({places})", map(_values, rows))
                self._make_room(db)
            vacuum_if_over(db, self._max_file_bytes)

    def close(self) -> None:
        """Do nothing, because the file is not held open between operations."""

    def _make_room(self, db: sqlite3.Connection) -> None:
        while used_bytes(db) > self._max_file_bytes:
            oldest = [row for level in RowLevel for row in db.execute(_OLDEST, (level,))]
            if not oldest:
                return
            db.execute("DELETE FROM rows WHERE rowid = ?", min(oldest)[1:])


def _values(row: Row) -> tuple[str | int | bytes, ...]:
    head, series = row.head, row.head.series
    names = (series.server, series.model, series.caller)
    times = (head.first_ns, head.last_ns)
    return (head.id, int(head.level), *names, *times, head.models, row.body, row.samples)
