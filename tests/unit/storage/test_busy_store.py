"""A SQLite store that is large, busy or half made still finds what it is given."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import pytest

from clearspan.storage import sqlite_file, sqlite_store
from clearspan.storage.blocks import StoreError
from clearspan.storage.queries import TraceFilter, find, search
from e2e.stores.samples import put, record


@pytest.fixture
def store(tmp_path):
    return sqlite_store.SqliteStore(tmp_path, 64 << 20)


def test_a_lookup_waits_for_its_turn(store, monkeypatch):
    monkeypatch.setattr(sqlite_file, "_BUSY_SECS", 0.01)
    put(store, [wanted := record()])

    with ThreadPoolExecutor(1) as pool:
        with store._file.open():
            lookup = pool.submit(find, store, wanted.span_id)
            assert wait([lookup], timeout=0.2).not_done

        assert lookup.result().record == wanted


def test_a_lookup_gives_up_on_a_holder_that_is_stuck(store, monkeypatch):
    monkeypatch.setattr(sqlite_file, "_BUSY_SECS", 0.01)
    monkeypatch.setattr(sqlite_file, "_STUCK_SECS", 0.02)

    with ThreadPoolExecutor(1) as pool, store._file.open():
        error = pool.submit(find, store, "an id").exception()

    assert isinstance(error, StoreError) and "does not answer" in str(error)


def test_a_scan_that_lets_go_of_the_file_between_turns_misses_nothing(store, monkeypatch):
    short_turns = sqlite_store._END_OF_TURN.replace(str(sqlite_store._BLOCKS_PER_TURN), "2")
    monkeypatch.setattr(sqlite_store, "_END_OF_TURN", short_turns)
    records = [record() for _ in range(1500)]
    put(store, records)

    assert search(store, TraceFilter(limit=2000)) == records[::-1]
    assert all(find(store, wanted.span_id).record == wanted for wanted in records[::100])


def test_a_file_that_a_stopped_server_left_without_tables_is_taken_as_new(store, tmp_path):
    with closing(sqlite3.connect(tmp_path / sqlite_store.FILE_NAME)) as db:
        db.execute("PRAGMA auto_vacuum = INCREMENTAL")

    put(store, [wanted := record()])

    assert find(store, wanted.span_id).record == wanted
