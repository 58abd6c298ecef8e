"""Both stores of the history keep, merge and drop rows alike."""

import random
from contextlib import closing

import pytest

from clearspan.storage.blocks import StoreError
from clearspan.storage.history import redis_history
from clearspan.storage.history.compaction import compact
from clearspan.storage.history.redis_history import RedisHistory
from clearspan.storage.history.rows import RowFilter, RowLevel, change_row, summary_in, summary_row
from clearspan.storage.history.source import HistorySource
from clearspan.storage.history.sqlite_history import FILE_NAME, SqliteHistory
from clearspan.tracing.changes import Change
from harness.redis_process import RedisProcess
from harness.simulated_service import (
    EPOCH_NS,
    SECOND_NS,
    Request,
    Stage,
    arrivals,
    simulate,
    summarize,
)

DAY_SECS = 86_400


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    with RedisProcess(tmp_path_factory.mktemp("redis")) as process:
        yield process


@pytest.fixture(params=["sqlite", "redis"])
def open_store(request, tmp_path):
    if request.param == "sqlite":
        return lambda max_bytes=64 << 20: SqliteHistory(tmp_path, max_bytes)
    redis = request.getfixturevalue("redis")
    redis.client.flushall()
    return lambda max_bytes=64 << 20: RedisHistory(redis.url, max_bytes)


def rows_of(requests, model="rank"):
    records = simulate(random.Random(len(requests)), requests, Stage(model, lambda r, _: 0.001))
    return list(map(summary_row, summarize(records)))


def total(rows):
    return sum(summary_in(row).counts.requests[""][""].count for row in rows)


def at(secs):
    return EPOCH_NS + int(secs * SECOND_NS)


def test_rows_are_found_by_model_and_time_across_pages(open_store):
    store, requests = open_store(), [Request(n) for n in range(700)]
    rows = rows_of(requests) + rows_of(requests, "ran") + rows_of(requests, "%' OR 1 --")
    store.write([*rows, change_row(Change("load", at(5), "a", "rank"))])
    store.write(rows[:10])

    assert total(store.read(RowFilter())) == 2100
    assert total(store.read(RowFilter(model="ran"))) == 700
    assert total(store.read(RowFilter(model="%' OR 1 --", since_ns=at(10), until_ns=at(20)))) == 10
    assert {row.samples for row in store.read(RowFilter(with_samples=False))} == {b""}
    assert len(store.read(RowFilter([RowLevel.CHANGE]))) == 1


def test_compaction_loses_no_request_and_leaves_few_rows(open_store):
    store = open_store()
    requests = arrivals(random.Random(0), 0, 4 * DAY_SECS, 0.005)
    store.write(rows_of(requests))

    list(compact(store, at(4 * DAY_SECS)))

    rows = store.read(RowFilter())
    assert total(rows) == len(requests) > 10 * len(rows)
    assert {row.head.level for row in rows} >= {RowLevel.MINUTE, RowLevel.HOUR, RowLevel.SIX_HOURS}
    assert not list(compact(store, at(4 * DAY_SECS)))


def test_two_servers_that_merge_the_same_rows_count_them_once(open_store):
    one, other = open_store(), open_store()
    one.write(rows_of([Request(n) for n in range(200)]))

    first, second = compact(one, at(3600)), compact(other, at(3600))
    next(first)
    list(second)
    list(first)

    assert total(one.read(RowFilter())) == 200


def test_the_oldest_rows_go_to_keep_the_cap(open_store, tmp_path):
    cap, rows = 256 << 10, rows_of([Request(n) for n in range(2000)])
    store = open_store(cap)

    for start in range(0, len(rows), 20):
        store.write(rows[start : start + 20])

    kept = store.read(RowFilter())
    assert [row.head for row in kept] == [row.head for row in rows[-len(kept) :]]
    assert cap / 4 < sum(row.size for row in kept) < cap
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= cap


def test_a_newer_format_in_redis_is_left_alone(redis):
    redis.client.flushall()
    redis.client.set(f"{redis_history.PREFIX}:format", 2)

    with (
        closing(RedisHistory(redis.url, 1 << 20)) as store,
        pytest.raises(StoreError, match="newer"),
    ):
        store.write(rows_of([Request(0)]))

    assert redis.client.dbsize() == 1


def test_a_servers_rows_count_once_though_its_two_stores_are_merged_apart(redis, tmp_path):
    redis.client.flushall()
    local, shared = SqliteHistory(tmp_path, 1 << 20), RedisHistory(redis.url, 1 << 20)
    own = rows_of([Request(n) for n in range(100)])
    local.write(own)
    shared.write(own + rows_of([Request(n, server="b:8000") for n in range(50)]))
    list(compact(shared, at(3600)))

    summaries = HistorySource(tmp_path, redis.url).summaries("", 0, at(3600))

    assert sum(summary.counts.requests[""][""].count for summary in summaries) == 150


def test_a_damaged_file_is_a_gap_and_not_an_empty_history(tmp_path):
    (tmp_path / FILE_NAME).write_bytes(b"noise" * 100)
    source = HistorySource(tmp_path)

    assert source.summaries("", 0, at(0)) == []
    assert source.gaps == ["the history cannot be read: file is not a database"]
