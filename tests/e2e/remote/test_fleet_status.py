"""`findings`, `ps` and `traces` on servers that share a real Redis."""

import json
import signal
import socket
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from clearspan.storage.fleet_board import PREFIX
from harness import Server, ints, json_tensor, probe, wait_until
from harness.redis_process import RedisProcess
from harness.remotes import remote


def name_of(server):
    return f"{socket.gethostname()}:{server.ports['http']}"


def infer(server, model, headers=None, **parameters):
    body = {"inputs": [json_tensor("IN", ints([1]))], "parameters": parameters}
    return server.http.post(f"/v2/models/{model}/infer", json=body, headers=headers)


def answering(server):
    return {each["server"] for each in server.debug("running")["servers"]}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fleet")
    with ExitStack() as stack:
        redis = stack.enter_context(RedisProcess(directory, "hunter2"))

        def start(name, models, *flags, **options):
            server = Server(directory / name, models, ["--redis-url", redis.url, *flags], **options)
            return stack.enter_context(server)

        node = start("node", [probe("deep"), probe("both")])
        models = [probe("both"), remote("far", [node], remote_model="deep")]
        gateway = start("gateway", models, "--client-header=x-team")
        yield SimpleNamespace(redis=redis, node=node, gateway=gateway, start=start)


def test_like_findings_are_merged_and_their_source_needs_the_token(fleet):
    gateway, node = fleet.gateway, fleet.node
    for server in (gateway, node, node):
        assert infer(server, "both", **{"raise": "no"}).status_code == 500

    (finding,) = gateway.findings("execute_raised", "both")

    assert finding["count"] == 3
    assert finding["servers"] == [
        {"server": name_of(node), "count": 2},
        {"server": name_of(gateway), "count": 1},
    ]
    assert "raise RuntimeError" in finding["source"]
    assert "raise RuntimeError" not in gateway.http.get("/debug/findings").text
    assert f"on {name_of(node)} (2 times), {name_of(gateway)} (once)" in node.cli("findings").stdout
    own = json.loads(gateway.cli("findings", "--local", "--model=both", "--json").stdout)
    assert [each["count"] for each in own["findings"]] == [1]


def test_a_relayed_error_is_one_fault_which_either_models_name_finds(fleet):
    for text in ("first", "second"):
        assert infer(fleet.gateway, "far", **{"raise": text}).status_code == 500

    for model in ("far", "deep"):
        answer = json.loads(fleet.gateway.cli("findings", "--model", model, "--json").stdout)
        (finding,) = answer["findings"]
        assert (finding["count"], finding["context"]["model"]) == (2, "deep")
        assert finding["relayed_by"] == [
            {"server": name_of(fleet.gateway), "count": 2, "models": ["far"]}
        ]


def test_ps_shows_another_servers_request_and_its_line(fleet, gate):
    with ThreadPoolExecutor() as pool:
        pool.submit(infer, fleet.node, "deep", **gate.parameters)
        try:
            gate.wait_for("entered")
            (request,) = fleet.gateway.debug("running")["requests"]
            table = fleet.gateway.cli("ps").stdout
            assert "Nothing is running" in fleet.gateway.cli("ps", "--local").stdout
        finally:
            gate.open()

    assert request["server"] == name_of(fleet.node)
    assert "support.py:" in request["steps"][0]["where"]
    assert "SERVER" in table and name_of(fleet.node) in table
    assert fleet.gateway.debug("running")["requests"] == []


def test_traces_lists_a_remote_request_once_with_its_server(fleet):
    ids = [infer(fleet.gateway, "far").headers["x-span-id"] for _ in range(3)]

    def latest(**query):
        return fleet.node.debug("traces", limit=3, **query)["traces"][::-1]

    wait_until(lambda: [trace["span_id"] for trace in latest()] == ids, "the callers are stored")

    assert {trace["server"] for trace in latest()} == {name_of(fleet.gateway)}
    assert [trace["server"] for trace in latest(model="deep")] == [name_of(fleet.node)] * 3
    heading, *rows = fleet.node.cli("traces", "--limit=3").stdout.splitlines()
    assert "SERVER" in heading and "CLIENT" not in heading
    assert [name_of(fleet.gateway) in row for row in rows] == [True] * 3


def test_traces_filters_by_client_and_shows_the_column(fleet):
    id = infer(fleet.gateway, "far", {"x-team": "[red]search"}).headers["x-span-id"]
    infer(fleet.gateway, "far", {"x-team": "ads"})

    heading, row = fleet.gateway.cli("traces", "--client", "[red]search").stdout.splitlines()

    assert "CLIENT" in heading
    assert row.startswith(id[:8]) and "[red]search" in row


def test_a_redacting_server_posts_no_values_and_leaves_without_a_gap(fleet):
    private = fleet.start("private", [probe("private")], "--redact")
    assert "4111222233334444" in infer(private, "private", **{"raise": "'4111222233334444'"}).text
    private.process.terminate()
    private.process.wait()

    document = fleet.gateway.debug("findings")

    assert "incomplete" not in document
    assert {"server": name_of(private), "answered": False} in document["servers"]
    assert fleet.gateway.findings("execute_raised", "private")
    for key in fleet.redis.client.scan_iter(f"{PREFIX}:member:*"):
        assert fleet.redis.client.ttl(key) > 0
        assert b"4111222233334444" not in zlib.decompress(fleet.redis.client.hget(key, "findings"))


def test_a_killed_servers_requests_vanish_and_its_findings_last_until_it_restarts(
    fleet, gate, tmp_path
):
    doomed = fleet.start("doomed", [probe("doomed")])
    infer(doomed, "doomed", **{"raise": "no"})
    assert fleet.gateway.findings("execute_raised", "doomed")
    with ThreadPoolExecutor() as pool:
        pool.submit(infer, doomed, "doomed", **gate.parameters)
        try:
            gate.wait_for("entered")
            assert fleet.gateway.debug("running")["requests"]
        finally:
            doomed.reap(0)

    running = fleet.gateway.debug("running")

    assert running["requests"] == []
    assert running["incomplete"] == [f"server {name_of(doomed)} does not answer"]
    assert f"on {name_of(doomed)} (gone)" in fleet.gateway.cli("findings").stdout
    with Server(tmp_path, [probe("doomed")], ["--redis-url", fleet.redis.url], ports=doomed.ports):
        assert "incomplete" not in fleet.gateway.debug("running")
        assert not fleet.gateway.findings("execute_raised", "doomed")
        fleet.redis.client.flushall()  # Later tests must not miss the server that was killed.
    wait_until(lambda: name_of(fleet.node) in answering(fleet.gateway), "the node is back")


def test_a_member_of_a_later_format_is_reported_and_not_read(fleet):
    client, key = fleet.redis.client, f"{PREFIX}:member:later"
    client.hset(key, mapping={"format": 2, "server": "later:8000", "findings": "?"})
    client.zadd(f"{PREFIX}:members", {"later": client.time()[0] * 1000})
    try:
        (gap,) = fleet.gateway.debug("findings")["incomplete"]
    finally:
        client.delete(key)
    assert "later:8000" in gap and "format 2" in gap


@pytest.mark.parametrize("outage", ["killed", "frozen"])
def test_without_redis_the_answer_is_local_and_says_so(fleet, outage):
    gateway, redis = fleet.gateway, fleet.redis
    if outage == "killed":
        redis.kill()
    else:
        redis.process.send_signal(signal.SIGSTOP)
    try:
        for route in ("findings", "running"):
            document = gateway.debug(route)
            assert [each["server"] for each in document["servers"]] == [name_of(gateway)]
            assert document["incomplete"][0].startswith("Redis cannot be read")
            assert "hunter2" not in str(document)
        assert "may be incomplete" in gateway.cli("findings").stderr
        assert "may be incomplete" in gateway.cli("ps").stdout
    finally:
        redis.start() if outage == "killed" else redis.process.send_signal(signal.SIGCONT)

    wait_until(lambda: name_of(fleet.node) in answering(gateway), "the node is back")
