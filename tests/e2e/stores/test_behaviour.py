"""What SQLite and Redis both promise."""

import copy
import itertools
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clearspan.storage.blocks import BLOCKS_PER_PAGE, BlockFilter, StoreError, Tier
from clearspan.storage.packing import make_blocks
from clearspan.storage.queries import TraceFilter, find, search
from clearspan.storage.redis_store import PREFIX, RedisStore
from clearspan.storage.sqlite_store import FILE_NAME, SqliteStore
from e2e.stores.samples import EPOCH_NS, callee_of, put, record
from harness.redis_process import RedisProcess

EVERYTHING = TraceFilter(limit=10**6)


class Sqlite:
    def __init__(self, folders):
        self._folders = folders

    def clear(self):
        self.folder = self._folders.mktemp("store")

    def open(self, max_bytes=64 << 20):
        return SqliteStore(self.folder, max_bytes)

    def size(self):
        return sum(file.stat().st_size for file in self.folder.iterdir())

    def contents(self):
        return {file.name: file.read_bytes() for file in self.folder.iterdir()}

    def set_format(self, version):
        with closing(sqlite3.connect(self.folder / FILE_NAME)) as db:
            db.execute(f"PRAGMA user_version = {version}")


class Redis:
    def __init__(self, process):
        self.client, self._url = process.client, process.url

    def clear(self):
        self.client.flushall()

    def open(self, max_bytes=64 << 20):
        return RedisStore(self._url, max_bytes)

    def size(self):
        return sum(self.client.memory_usage(key, samples=0) for key in self.client.scan_iter())

    def contents(self):
        return {key: self.client.dump(key) for key in self.client.scan_iter()}

    def set_format(self, version):
        self.client.set(f"{PREFIX}:format", version)


@pytest.fixture(scope="module", params=["sqlite", "redis"])
def kind(request, tmp_path_factory):
    if request.param == "sqlite":
        yield Sqlite(tmp_path_factory)
    else:
        with RedisProcess(tmp_path_factory.mktemp("redis")) as process:
            yield Redis(process)


@pytest.fixture
def backend(kind):
    kind.clear()
    return kind


@pytest.fixture
def store(backend):
    return backend.open()


def test_a_record_comes_back_whole_to_another_reader(backend):
    failed = record("error", steps=["b", "c"], request_id="r")
    put(backend.open(), [record(), failed, record()])

    assert find(backend.open(), failed.span_id) == (failed, 0, ())
    assert find(backend.open(), failed.span_id, start_wall_ns=failed.wall_ns) == (failed, 0, ())


RECORDS = st.builds(
    record,
    st.sampled_from(["ok", "flagged", "error"]),
    st.sampled_from(["a", "b", "a\nb"]),
    took_ns=st.sampled_from([1, 2**20 - 1, 2**20, 2**21, 3_000_001, 10**9]),
    wall_ns=st.integers(EPOCH_NS, EPOCH_NS + 10**7),
    steps=st.sampled_from([(), ("b",), ("c",)]),
    kind=st.sampled_from(["http", "grpc"]),
    client=st.sampled_from(["", "web", "a\tb"]),
)
FILTERS = st.builds(
    TraceFilter,
    model=st.sampled_from(["", "", "a", "c", "a\nb"]),
    outcome=st.sampled_from([None, None, "ok", "flagged", "error"]),
    code=st.sampled_from(["", "", "", "nan_output"]),
    kind=st.sampled_from([None, None, "grpc"]),
    client=st.sampled_from(["", "", "", "web", "a\tb"]),
    min_duration_ns=st.sampled_from([0, 0, 2**20, 2**21, 3_000_001, 3_000_002]),
    since_wall_ns=st.sampled_from([0, EPOCH_NS + 3 * 10**6]),
    until_wall_ns=st.sampled_from([2**63 - 1, EPOCH_NS + 7 * 10**6]),
    limit=st.sampled_from([1, 3, 100]),
)


@settings(max_examples=15)
@given(st.lists(RECORDS, min_size=15, max_size=30), st.lists(FILTERS, min_size=20, max_size=20))
def test_a_search_gives_the_latest_matches_in_whatever_order_they_were_stored(
    kind, records, filters
):
    kind.clear()
    store = kind.open(256 << 10)  # so small that few records are joined into a block
    assert put(store, records) == 0

    for wanted in filters:
        found = search(store, wanted)
        ends = sorted((r.end_wall_ns for r in records if wanted.admits(r)), reverse=True)
        assert [r.end_wall_ns for r in found] == ends[: wanted.limit]
        assert all(map(wanted.admits, found))


def test_a_scan_crosses_pages_without_loss_or_repeats(store):
    count = 2 * BLOCKS_PER_PAGE + 1
    same_time = [[record(wall_ns=EPOCH_NS) for _ in range(51)] for _ in range(count)]
    store.append([block for group in same_time for block in make_blocks(Tier.HEALTHY, group)])

    keys = [hit.keys for hit in store.scan(BlockFilter(any_key=[b"\n"]))]

    assert len(keys) == len(set(keys)) == count


def test_slow_traffic_fills_blocks(store):
    records = [record(model=f"m{number % 3}") for number in range(150)]
    for one in records:
        put(store, [one])

    assert len(list(store.scan(BlockFilter()))) == 2
    assert search(store, TraceFilter(model="m0", limit=150)) == records[::3][::-1]


def test_the_later_copy_of_a_record_counts(store):
    first = record()
    amended = copy.copy(first)
    amended.revision, amended.findings = 2, record("flagged").findings
    put(store, [first, record(), amended])

    assert find(store, first.span_id) == (amended, 0, ())
    assert search(store, EVERYTHING).count(amended) == 1
    assert first.span_id not in [r.span_id for r in search(store, TraceFilter(outcome="ok"))]


def test_of_several_matches_failed_comes_first_and_then_newest(store):
    outcomes = ["ok", "error", "error", "flagged", "ok"]
    batch = [record(outcome, request_id="job") for outcome in outcomes]
    slow, newest = record(request_id="ok", took_ns=10**10), record(request_id="ok")
    put(store, [*batch, newest, slow])

    assert find(store, "job") == (batch[2], 4, ())
    assert find(store, "ok") == (newest, 1, ())


def test_a_whole_id_wins_over_a_prefix(store):
    named = record(request_id="1234")
    longer = record("error", span_id="1234abcd1234abcd")
    put(store, [named, longer])

    assert find(store, "1234") == (named, 0, ())
    assert find(store, "1234A") == (longer, 0, ())


@pytest.mark.parametrize("id", ["", "req", "abc", "bcd1234", "req-10", "%", ".*", "\n", "\t"])
def test_a_part_of_an_id_names_nothing(store, id):
    put(store, [record(span_id="abcd1234abcd1234", request_id="req-1"), record()])

    assert find(store, id) is None


@pytest.mark.parametrize("id", ["Req-Ü", "a\tb\nc", "'; DROP TABLE heads", "(.*", "x" * 5000])
def test_any_text_can_be_a_request_id(store, id):
    odd = record(request_id=id)
    put(store, [record(request_id="plain"), odd])

    assert find(store, id) == (odd, 0, ())


@pytest.mark.parametrize("id", ["Edge-Ü", "a\tb\nc", "0123456789abcdef", "ab" * 16])
def test_a_request_is_found_once_by_its_header_and_by_each_other_id(store, id):
    both = record(request_id="body", header_id=id)
    put(store, [record(request_id="plain"), both, record()])

    for name in (id, "body", both.span_id, both.trace_id, both.span_id[:15]):
        assert find(store, name) == (both, 0, ())


def test_a_search_keeps_to_one_client(store):
    mine = record(client="shop")
    put(store, [record(client="shopper"), mine, record()])

    assert search(store, TraceFilter(client="shop")) == [mine]


def test_matches_are_counted_beyond_what_is_decoded(store):
    records = [record(request_id="1") for _ in range(12_000)]
    put(store, records)

    assert find(store, "1") == (records[-1], 11_999, ())


def test_any_part_of_a_request_that_crossed_processes_gives_its_whole_tree(store):
    front = record("error", parent_id="f" * 16)
    middle = callee_of(front, "error", wall_ns=front.wall_ns - 10**9)  # its clock is behind
    back = callee_of(middle, "error")
    stranger = record(trace_id=front.trace_id, parent_id="f" * 16)
    put(store, [back, middle, front, stranger])

    tree = [front, middle, back]
    assert find(store, front.trace_id) == (front, 1, tree)
    assert find(store, back.span_id) == (back, 0, tree)
    assert find(store, stranger.span_id) == (stranger, 0, ())


def test_a_running_caller_shows_its_finished_callees(store):
    front = record(end_ns=0)
    back = callee_of(front)
    put(store, [back])

    assert find(store, front.span_id, [front]).tree == [front, back]


def test_under_its_cap_it_drops_healthy_records_first_and_counts_them(backend):
    cap = 1 << 20
    store = backend.open(cap)
    notable = [record("error"), record("flagged")]
    dropped = put(store, notable)
    for _ in range(40):
        healthy = [record() for _ in range(500)]
        dropped += put(store, healthy)
        assert backend.size() <= cap

    kept = search(store, EVERYTHING)
    assert backend.size() > cap // 2
    assert kept[:500] == healthy[::-1] and kept[-2:] == notable[::-1]
    assert dropped == 20_002 - len(kept) > 0


def test_after_the_clock_steps_back_it_still_drops_what_was_written_first(backend):
    store, tomorrow_ns = backend.open(1 << 20), time.time_ns() + 86_400 * 10**9
    early = [record(wall_ns=tomorrow_ns + number) for number in range(20_000)]
    for start in range(0, len(early), 500):
        put(store, early[start : start + 500])

    late = [record() for _ in range(1000)]
    for start in range(0, len(late), 50):
        put(store, late[start : start + 50])

    kept = search(store, EVERYTHING)
    assert kept[:1000] == late[::-1]
    assert kept[1000] == early[-1] and early[0] not in kept


def test_a_flood_of_failures_leaves_healthy_records_to_compare_with(backend):
    store = backend.open(1 << 20)
    healthy = [record() for _ in range(100)]

    assert put(store, healthy + [record("error") for _ in range(15_000)]) > 0
    assert search(store, TraceFilter(outcome="ok", limit=200)) == healthy[::-1]


def test_a_lower_cap_takes_effect(backend):
    put(backend.open(), [record() for _ in range(10_000)])
    assert backend.size() > 512 << 10

    backend.open(256 << 10).append([])

    assert backend.size() <= 256 << 10


def test_a_record_too_large_for_the_store_pushes_out_no_other(backend):
    store = backend.open(256 << 10)
    small = record()
    noise = "".join(record().trace_id for _ in range(20_000))

    assert put(store, [small, record("error", route=noise)]) == 1
    assert search(store, EVERYTHING) == [small]


def test_writers_at_once_lose_nothing(backend):
    shares = [[record() for _ in range(40)] for _ in range(3)]

    def write(share):
        store = backend.open()
        for one in share:
            put(store, [one])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, shares))

    assert search(backend.open(), EVERYTHING) == list(itertools.chain(*shares))[::-1]


def test_a_newer_format_is_refused_and_left_untouched(backend, store):
    put(store, [record()])
    backend.set_format(2)
    before = backend.contents()

    for use in (lambda: put(store, [record()]), lambda: search(backend.open(), EVERYTHING)):
        with pytest.raises(StoreError, match="format version 2, from a newer clearspan"):
            use()
    assert backend.contents() == before


def test_a_record_that_cannot_be_written_or_read_spoils_no_other(store):
    good = [record(), record()]
    put(store, [good[0], record(route="\ud800"), record(kind="from_the_future"), good[1]])

    assert search(store, EVERYTHING) == good[::-1]
