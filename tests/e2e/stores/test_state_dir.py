"""Whatever becomes of the state directory, no request fails, and the store recovers."""

import random
import resource
import shutil
import sqlite3
import threading
import time
from contextlib import closing, suppress

import httpx
import pytest

from clearspan.storage.queries import TraceFilter, search
from clearspan.storage.sqlite_store import FILE_NAME, SqliteStore
from e2e.stores.samples import PICKY, ask, put, record, stored, times_found
from harness import Server, Stream, ints, wait_until

MODELS = [PICKY]
DAMAGED_FILE_NAME = f"{FILE_NAME}.damaged"
NOISE = random.Random(0).randbytes(64 << 10)


def contents(folder):
    return {file.name: file.read_bytes() for file in trace_files(folder)}


def trace_files(folder):
    """The store with its journal. The history beside it has a cap and a format of its own."""
    return folder.glob(f"{FILE_NAME}*")


@pytest.fixture
def state(server):
    """The shared server's state directory, once the store is at rest."""
    folder, id = server.directory / ".clearspan", ask(server)
    wait_until(lambda: stored(folder, id), "a request is stored")
    return folder


def assert_serves_and_explains(server):
    ids = [ask(server), ask(server, -1)]
    assert [server.trace(id)["status"] for id in ids] == ["ok", "error"]
    return ids


def test_a_full_disk_loses_nothing(server, state):
    """A limit on file sizes fails writes as a full disk does, and needs no privileges."""
    earlier, warned = ask(server), times_found(server, "store_degraded")
    wait_until(lambda: stored(state, earlier), "a request is stored")
    limits = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        ids = assert_serves_and_explains(server)
        wait_until(lambda: times_found(server, "store_degraded") > warned, "it warns")
        assert server.trace(earlier) and server.trace(ids[0]) and not stored(state, *ids)
    finally:
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)

    wait_until(lambda: stored(state, earlier, *ids), "what waited in memory is stored")
    wait_until(lambda: server.findings("store_recovered"), "it says so")


def overwrite(file, offset):
    with file.open("r+b") as opened:
        opened.seek(offset)
        opened.write(NOISE)


DAMAGE = {
    "noise": lambda file: file.write_bytes(NOISE),
    "noise after the header": lambda file: overwrite(file, 100),
    "noise in the tables": lambda file: overwrite(file, 2 * 4096),
    "cut short": lambda file: file.write_bytes(file.read_bytes()[:5000]),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_file_damaged_in_mid_run_is_set_aside(server, state, damage):
    (state / DAMAGED_FILE_NAME).unlink(missing_ok=True)
    warned = times_found(server, "store_degraded")

    DAMAGE[damage](state / FILE_NAME)
    ids = assert_serves_and_explains(server)

    wait_until(lambda: stored(state, *ids), "a new file has the requests")
    assert (state / DAMAGED_FILE_NAME).exists()
    assert times_found(server, "store_degraded") > warned


def test_a_deleted_folder_is_made_again_and_private(server, state, tmp_path):
    # The folder is moved first, because a write to the history would make `rmtree` fail halfway.
    shutil.rmtree(state.rename(tmp_path / "deleted"))

    ids = assert_serves_and_explains(server)

    wait_until(lambda: stored(state, *ids), "a new file has the requests")
    assert (state.stat().st_mode & 0o777, (state / FILE_NAME).stat().st_mode & 0o777) == (
        0o700,
        0o600,
    )


def test_a_file_that_another_program_has_locked_delays_only_storage(server, state):
    with closing(sqlite3.connect(state / FILE_NAME, timeout=60)) as db:
        db.execute("BEGIN EXCLUSIVE")
        id = ask(server)
        assert server.trace(id)

    wait_until(lambda: stored(state, id), "the request is stored")


def test_a_locked_file_makes_a_lookup_say_so_and_never_that_the_request_is_unknown(server, state):
    id = ask(server)
    wait_until(lambda: stored(state, id), "the request is stored")
    # A request stays in memory for a moment after it is stored, but not beyond the next write.
    later = ask(server)
    wait_until(lambda: stored(state, later), "the writer has moved on")
    with closing(sqlite3.connect(state / FILE_NAME, timeout=60)) as db:
        db.execute("BEGIN EXCLUSIVE")
        reply = server.http.get(f"/debug/traces/{id}")
        assert "locked" in server.debug("traces")["incomplete"][0]

    assert (reply.status_code, reply.json()["code"]) == (503, "search_incomplete")
    assert server.trace(id)


def test_an_unusable_folder_and_then_a_damaged_file_at_the_start(tmp_path):
    """A file in the folder's place stops even root from writing."""
    state = tmp_path / "state"
    state.write_text("in the way")
    with Server(tmp_path, MODELS, ["--state-dir", str(state)]) as server:
        wait_until(lambda: server.findings("store_degraded"), "it warns")
        ids = assert_serves_and_explains(server)
        state.unlink()
        wait_until(lambda: stored(state, *ids), "what waited in memory is stored")

    (state / FILE_NAME).write_bytes(NOISE)
    with Server(tmp_path, MODELS, ["--state-dir", str(state)]) as server:
        ids = assert_serves_and_explains(server)
        wait_until(lambda: stored(state, *ids), "a new file has the requests")
        assert DAMAGED_FILE_NAME in server.findings("store_degraded")[0]["message"]
    assert (state / DAMAGED_FILE_NAME).read_bytes() == NOISE


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_a_newer_file_is_left_as_it_is(tmp_path, journal):
    """The folder is copied while the file is open, as a killed server would leave it."""
    original, state = tmp_path / "original", tmp_path / "state"
    put(SqliteStore(original, 1 << 20), [record()])
    with closing(sqlite3.connect(original / FILE_NAME)) as db:
        db.executescript(f"PRAGMA journal_mode = {journal}; PRAGMA user_version = 2")
        shutil.copytree(original, state)
    before = contents(state)

    with Server(tmp_path, MODELS, ["--state-dir", str(state)]) as server:
        assert_serves_and_explains(server)
        (finding,) = wait_until(lambda: server.findings("store_degraded"), "it warns")

    assert "newer clearspan" in finding["message"]
    assert contents(state) == before


def test_two_servers_share_a_folder(server, state, tmp_path):
    with Server(tmp_path, MODELS, ["--state-dir", str(state)]) as other:
        ids = [ask(either) for _ in range(150) for either in (server, other)]
        wait_until(lambda: stored(state, *ids[-2:]), "both have written")

        assert {r.span_id for r in search(SqliteStore(state, None), TraceFilter(limit=999))} >= {
            *ids
        }
        assert server.trace(ids[-1]) and other.trace(ids[-2])
        assert not other.findings("store_degraded")


def test_after_sigkill_all_but_the_last_second_can_be_read(tmp_path):
    answered = []

    def keep_asking():
        with suppress(httpx.TransportError):
            for _ in range(100_000):
                answered.append((ask(server), time.monotonic()))

    with Server(tmp_path, MODELS) as server:
        client = threading.Thread(target=keep_asking)
        client.start()
        wait_until(lambda: answered and answered[-1][1] > answered[0][1] + 2, "two seconds pass")
        killed_at = time.monotonic()
        server.process.kill()
        client.join()

    found = search(SqliteStore.open_to_read(tmp_path / ".clearspan"), TraceFilter(limit=10**6))
    assert {id for id, at in answered if at < killed_at - 1} <= {r.span_id for r in found}


def test_in_a_soak_the_store_stays_under_the_cap(tmp_path):
    """The burst is many times the cap. Old traces make room, and none is lost on the way."""
    cap, state, sizes = 512 << 10, tmp_path / ".clearspan", []

    def measure_store():
        with suppress(FileNotFoundError):  # The journal comes and goes.
            sizes.append(sum(file.stat().st_size for file in trace_files(state)))

    def dropped(reason):
        return server.metric("clearspan_traces_dropped_total", reason=reason)

    def has_made_room():
        measure_store()
        assert dropped("store_backlog") == 0
        return dropped("store_full") > 10_000

    with Server(tmp_path, MODELS, ["--max-store-bytes", str(cap)]) as server:
        failed = ask(server, -1)
        with Stream(server) as stream:
            for _ in range(100):
                for _ in range(200):
                    stream.send("picky", {"IN": ints([1])})
                for number in range(200):
                    assert not stream.read().error
                    if number % 20 == 0:
                        measure_store()
        wait_until(has_made_room, "the store has dropped half of the requests")

        assert cap // 2 < max(sizes) <= cap
        assert server.trace(failed)["status"] == "error"


def test_one_damaged_block_spoils_no_other(tmp_path):
    store = SqliteStore(tmp_path, 1 << 20)
    failed, later = record("error"), record()
    put(store, [record(), failed])
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as db, db:
        db.execute("UPDATE bodies SET records = substr(records, 1, 20) WHERE id = 1")

    put(store, [later])

    assert search(store, TraceFilter()) == [later, failed]
