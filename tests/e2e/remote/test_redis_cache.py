"""The response cache in a real Redis."""

import signal

import pytest

from harness import Client, Server, ints, probe, scale, wait_until
from harness.launch import HOST
from harness.redis_process import RedisProcess

CACHED = "response_cache { enable: true }"
ONE = {"IN": ints([1])}


@pytest.fixture
def redis(tmp_path):
    with RedisProcess(tmp_path, password="open sesame") as redis:
        yield redis


def flags(redis, **more):
    given = {"host": HOST, "port": redis.port, "password": "open sesame", **more}
    return [f"--cache-config=redis,{key}={value}" for key, value in given.items()]


def test_replicas_share_answers_only_for_the_same_code(tmp_path, redis):
    def models(factor):
        return [probe("probe", CACHED), scale("scale", factor, CACHED)]

    with (
        Server(tmp_path / "a", models(2), flags(redis)) as a,
        Server(tmp_path / "b", models(3), flags(redis)) as b,
        Client(a, "http") as first,
        Client(b, "grpc") as second,
    ):
        report = first.infer("probe", ONE).report
        assert first.infer("scale", ONE).lists() == {"OUT": [2]}
        wait_until(lambda: redis.client.dbsize() == 2, "both answers are stored")

        assert second.infer("probe", ONE).report == report
        assert second.infer("scale", ONE).lists() == {"OUT": [3]}
        assert b.statistics("probe")["inference_stats"]["cache_hit"]["count"] == 1
        assert a.findings() == []


def test_serving_goes_on_while_redis_is_frozen_or_gone_and_the_cache_comes_back(tmp_path, redis):
    with (
        Server(tmp_path / "a", [probe("probe", CACHED)], flags(redis, wait_timeout=300)) as server,
        Client(server, "http") as client,
    ):

        def is_caching():
            return client.infer("probe", ONE).report == client.infer("probe", ONE).report

        wait_until(is_caching, "the cache works")
        redis.process.send_signal(signal.SIGSTOP)
        assert not is_caching()
        redis.kill()
        assert not is_caching()
        redis.start()
        wait_until(is_caching, "the cache works again")

        assert server.findings("cache_unavailable")
        assert "sesame" not in server.log() + str(server.findings())


def test_a_setting_that_we_lack_stops_the_server(tmp_path, redis):
    server = Server(tmp_path / "a", [], flags(redis, tls_enabled="true"))
    server.reap(60)

    assert server.process.returncode == 1 and "`tls_enabled`" in server.log()
