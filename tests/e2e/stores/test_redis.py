"""Gateways that share a real Redis, and what they do without it."""

import signal
from urllib.parse import quote

import pytest

from clearspan.storage.blocks import StoreError
from clearspan.storage.queries import TraceFilter, search
from clearspan.storage.redis_store import PREFIX, RedisStore
from e2e.stores.samples import PICKY, ask, put, record, times_found
from harness import Server, wait_until
from harness.launch import HOST
from harness.redis_process import RedisProcess

PASSWORD = "hunter2/@#secret"


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    with RedisProcess(tmp_path_factory.mktemp("redis"), PASSWORD) as process:
        yield process


@pytest.fixture(scope="module")
def gateways(redis, tmp_path_factory):
    folders = [tmp_path_factory.mktemp("gateway") for _ in range(2)]
    with (
        Server(folders[0], [PICKY], ["--redis-url", redis.url]) as first,
        Server(folders[1], [PICKY], env={"CLEARSPAN_REDIS_URL": redis.url}) as second,
    ):
        yield first, second


def knows(server, id):
    return server.http.get(f"/debug/traces/{id}").status_code == 200


def assert_no_password(server):
    traces = [server.trace(summary["span_id"]) for summary in server.debug("traces")["traces"]]
    said = f"{server.log()} {server.findings()} {traces}"
    assert "hunter2" not in said and "secret" not in said


def test_a_request_through_one_gateway_is_explained_through_the_other(gateways):
    first, second = gateways
    id = ask(first, -1, id="order-17")

    wait_until(lambda: knows(second, "order-17"), "the other gateway has it")

    assert second.trace(id) == first.trace(id)
    assert first.trace("order-17")["more_matches"] == 0  # though it has two copies
    assert [t["span_id"] for t in first.debug("traces", status="error")["traces"]] == [id]
    assert "ValueError: negative" in second.cli("why").stdout


@pytest.mark.parametrize("outage", ["killed", "frozen"])
def test_without_redis_serving_and_local_tracing_go_on_and_then_it_catches_up(
    gateways, redis, outage
):
    first, second = gateways
    warned, recovered = (
        times_found(first, "redis_unavailable"),
        times_found(first, "redis_recovered"),
    )
    if outage == "killed":
        redis.kill()
    else:
        redis.process.send_signal(signal.SIGSTOP)
    try:
        ids = [ask(first), ask(first, -1)]
        wait_until(lambda: times_found(first, "redis_unavailable") > warned, "it warns")
        assert all(knows(first, id) for id in ids)
        assert not knows(second, ids[0])
    finally:
        redis.start() if outage == "killed" else redis.process.send_signal(signal.SIGCONT)

    wait_until(lambda: all(knows(second, id) for id in ids), "the other gateway has them")
    wait_until(lambda: times_found(first, "redis_recovered") > recovered, "it says so")
    assert_no_password(first)


def test_a_wrong_password_is_a_warning_that_does_not_hold_it(redis, tmp_path):
    url = f"redis://:{quote('hunter2-old')}@{HOST}:{redis.port}"
    with Server(tmp_path, [PICKY], ["--redis-url", url, "--log-verbose=1"]) as server:
        (finding,) = wait_until(lambda: server.findings("redis_unavailable"), "it warns")

        assert knows(server, ask(server))
        assert f"{HOST}:{redis.port}" in finding["message"] and "password" in finding["message"]
        assert_no_password(server)


@pytest.mark.parametrize(
    "login", [":hunter2/x@", ":hunter2#x@", ":hunter2?x@", ":[hunter2@", "me:1/hunter2@"]
)
def test_a_password_that_is_not_percent_encoded_is_refused_and_not_quoted(redis, login):
    with pytest.raises(StoreError, match="percent-encoded") as caught:
        RedisStore(f"redis://{login}{HOST}:{redis.port}", 1 << 20)

    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("evicted", ["0:heads", "0:bodies", "format"])
def test_it_goes_on_after_redis_has_evicted_one_of_its_keys(redis, evicted):
    store = RedisStore(f"{redis.url}/1", 1 << 20)
    put(store, [record() for _ in range(150)])
    with redis.client.from_url(f"{redis.url}/1") as client:
        assert client.delete(f"{PREFIX}:{evicted}")
    later = record()

    search(store, TraceFilter())
    put(store, [later])

    assert search(store, TraceFilter(limit=1)) == [later]
