"""The history outlives traces and restarts, is read with no server, and covers a fleet."""

import json
import random
import shutil
import subprocess
from pathlib import Path

import pytest

from clearspan.storage.history.sqlite_history import FILE_NAME
from clearspan.storage.sqlite_store import SqliteStore
from e2e.stores.samples import put
from harness import LENIENT, Server, wait_until
from harness.launch import CLEARSPAN
from harness.redis_process import RedisProcess
from harness.remotes import remote
from harness.simulated_service import Stage, arrivals, simulate

from .pipelines import EXPLICIT, deploy, first_cause, model, send, sleeper, stats

SAMPLE = Path(__file__).with_name("history-format-1")
TRACES_SAMPLE = Path(__file__).parents[1] / "stores/format-1"
ALWAYS = ("--since", "2000-01-01", "--until", "2100-01-01")


def offline(folder, *words):
    command = [CLEARSPAN, *words, "--state-dir", str(folder)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def offline_json(folder, *words):
    result = offline(folder, *words, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def counts(document):
    return {group["key"]: group["count"] for group in document["groups"]}


def test_counts_outlive_their_traces_a_restart_and_the_server(tmp_path):
    models, flags = [sleeper("quick", "0.03 * (x.size == 5)")], ["--max-store-bytes=128KiB"]
    with Server(tmp_path, models, flags) as server:
        send(server, "quick", 2000, shape=lambda n: [8 if n % 50 else 5])
        wait_until(
            lambda: server.metric("clearspan_traces_dropped_total", reason="store_full"),
            "the store has dropped traces",
        )
    with Server(tmp_path, models, flags) as server:
        send(server, "quick", 1)
        (group,) = stats(server).values()

    assert (group["key"], group["count"], group["errors"]) == ("quick", 2001, 0)
    assert group["p99_ns"] > 29e6
    stopped = offline_json(tmp_path / ".clearspan", "stats", "--by", "input:X")
    assert counts(stopped) == {"[8]": 1961, "[5]": 40}
    assert [change["kind"] for change in stopped["changes"]] == ["server_start", "load"] * 2


def test_loads_failures_and_restarts_are_kept_as_changes(tmp_path):
    with Server(tmp_path, [model("parse", "x.size == 1 and os._exit(1)")], EXPLICIT) as server:
        send(server, "parse", 1, shape=lambda n: [1], ok=False)
        send(server, "parse", 1)
        deploy(server, model("parse", "pass"))
        deploy(server, model("parse", "pass", instances=2))
        deploy(server, model("parse", "pass", instances=2), version=2)
        with pytest.raises(Exception, match=r"Client error|Server error"):
            deploy(server, model("parse", "not Python at all!"), version=3)
        changes = server.debug("stats")["changes"]
        page = server.cli("stats").stdout

        assert [(change["kind"], change["changed"]) for change in changes] == [
            *(("server_start", []), ("load", []), ("restart", [])),
            *(("load", ["code"]), ("load", ["config"]), ("load", ["version"]), ("load_failed", [])),
        ]
        assert "+instance_group { count: 2" in changes[4]["config_diff"]
        assert all(server.trace(change["span_id"])["kind"] == "load" for change in changes[1:])
    for words in ("instance parse_0_0 of `parse` restarted", "got new code", "failed to load"):
        assert words in page


def test_a_request_that_is_stored_twice_counts_once(tmp_path):
    late = "import threading\nthreading.Timer(0.5, lambda: 1 / 0).start()"
    with Server(tmp_path, [model("late", late)]) as server:
        (reply,) = send(server, "late", 1)
        assert stats(server)["late"]["count"] == 1
        wait_until(lambda: server.trace(reply.headers["x-span-id"])["codes"], "the fault is added")

        assert stats(server)["late"]["count"] == 1


def test_a_damaged_history_is_set_aside_and_serving_goes_on(tmp_path):
    (tmp_path / ".clearspan").mkdir()
    (tmp_path / ".clearspan" / FILE_NAME).write_bytes(b"noise" * 100)
    with Server(tmp_path, [sleeper("quick", 0)]) as server:
        send(server, "quick", 3)
        wait_until(lambda: server.findings("store_recovered"), "a new file is begun")

        assert stats(server)["quick"]["count"] == 3
        assert f"{FILE_NAME}.damaged" in server.findings("store_degraded")[0]["message"]


@pytest.mark.serial
def test_a_fleet_is_one_service_through_redis(tmp_path):
    with RedisProcess(tmp_path) as redis:
        shared = ["--redis-url", redis.url]
        with (
            Server(tmp_path / "node", [sleeper("rank", 0.005)], shared + EXPLICIT) as node,
            Server(tmp_path / "gateway", [remote("rank", [node])], shared) as gateway,
            Server(tmp_path / "onlooker", [], [*shared, *LENIENT]) as onlooker,
        ):
            send(gateway, "rank", 40)
            deploy(node, sleeper("rank", 0.04, "# slower\n"))
            send(gateway, "rank", 40)

            def by_server():
                return [group["count"] for group in stats(onlooker, "server").values()]

            wait_until(lambda: by_server() == [80, 80], "both servers have posted")
            for server in (gateway, node, onlooker):
                assert counts(server.debug("stats")) == {"rank": 80}
            cause = first_cause(onlooker, "rank", "deploy", "new config of `rank`")
            assert "+# slower" in cause["context"]["config_diff"]

            redis.kill()
            alone = node.debug("stats")
            assert (
                counts(alone) == {"rank": 80} and "Redis cannot be read" in alone["incomplete"][0]
            )
            redis.start()


def test_a_store_of_the_first_release_has_statistics_and_a_diagnosis(tmp_path):
    folder = shutil.copytree(TRACES_SAMPLE, tmp_path / ".clearspan")
    traces = [json.loads(line) for line in (folder / "traces.jsonl").read_text().splitlines()]
    requests = [trace for trace in traces if trace["kind"] in ("http", "grpc", "grpc_stream")]

    before = counts(offline_json(folder, "stats", *ALWAYS))

    assert sum(before.values()) == len(requests)
    for name in filter(None, before):
        diagnosis = offline_json(folder, "why", "--model", name, *ALWAYS)
        assert diagnosis["requests"]["count"] >= before[name]
        assert diagnosis["causes"] == diagnosis["incomplete"] == []
    assert not (folder / FILE_NAME).exists()
    with Server(tmp_path, [sleeper("new", 0)]) as server:
        send(server, "new", 2)
        assert counts(server.debug("stats", since_ns=1)) == before | {"new": 2}


def test_a_bad_deploy_is_found_in_traces_that_have_no_history(tmp_path):
    rng = random.Random(0)
    rank = Stage("rank", lambda r, _: 0.01 if r.at < 9 else 0.04)
    rank.version = lambda request: "1" if request.at < 9 else "2"
    put(SqliteStore(tmp_path, 64 << 20), simulate(rng, arrivals(rng, 0, 18, 10, server=""), rank))

    (cause,) = offline_json(tmp_path, "why", "--model", "rank", *ALWAYS)["causes"]

    assert cause["message"].startswith("`rank` version 2 takes")
    assert offline_json(tmp_path, "why", cause["example_ids"][0])["model"] == "rank"


def test_the_stored_sample_of_format_1_reads_as_it_did(tmp_path):
    folder = shutil.copytree(SAMPLE, tmp_path / "state")

    for by, groups in json.loads((folder / "stats.json").read_text()).items():
        now = offline_json(folder, "stats", "--by", by, *ALWAYS)["groups"]
        assert [
            {key: new[key] for key in old} for new, old in zip(now, groups, strict=True)
        ] == groups
    deployed = offline_json(folder, "why", "--model", "search", *ALWAYS)["causes"]
    assert {cause["kind"] for cause in deployed} == {"deploy", "errors"}
    assert any("config_diff" in cause["context"] for cause in deployed)


def test_the_stored_sample_with_tokens_reads_as_it_did(tmp_path):
    folder = shutil.copytree(SAMPLE.with_name("token-history-format-1"), tmp_path / "state")

    groups = offline_json(folder, "stats", "--by", "client", *ALWAYS)["groups"]
    now = {group["key"]: group["tokens"] for group in groups}
    for client, tokens in json.loads((folder / "tokens.json").read_text()).items():
        assert {name: now[client][name] for name in tokens} == tokens
    causes = offline_json(folder, "why", "--model", "chat", *ALWAYS)["causes"]
    assert {cause["kind"] for cause in causes} == {"saturation", "client"}


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["why", "--model", "serach"], "Did you mean `search`?"),
        (["why", "abcd", "--model", "search"], "not both"),
        (["why", "--since", "1h"], "need --model"),
        (["why", "--model", ""], "name is empty"),
        (["stats", "--by", "colour"], "Choose one of model, client"),
        (["stats", "--since", "1h", "--until", "2h"], "ends before it begins"),
    ],
)
def test_a_mistake_on_the_command_line_is_named(tmp_path, words, complaint):
    result = offline(shutil.copytree(SAMPLE, tmp_path / "state"), *words)

    assert (result.returncode, result.stdout) == (1, "")
    assert complaint in result.stderr
