"""A real service is slow for a planted reason, and `why --model` names it first."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from harness import Server, floats, json_tensor, wait_until
from harness.launch import HOST
from harness.remotes import remote

from .pipelines import (
    EXPLICIT,
    TENANTS,
    chain,
    deploy,
    first_cause,
    model,
    send,
    sleeper,
    stats,
)

# A neighbour that took a core halfway through would be a real second cause.
pytestmark = pytest.mark.serial

CALLS_LOOKUP = """
for _ in range({times}):
    inputs = [pb_utils.Tensor("X", x)]
    pb_utils.InferenceRequest(model_name="lookup", requested_output_names=[], inputs=inputs).exec()
"""
DELAY = "dynamic_batching {{ max_queue_delay_microseconds: {} }}"
MODELS = [
    sleeper("tokenize", 0.002),
    sleeper("rank", 0.008),
    chain("search", "tokenize", "rank"),
    sleeper("lookup", 0.005),
    model("agent", CALLS_LOOKUP.format(times=1)),
    model("planner", CALLS_LOOKUP.format(times=1)),
    sleeper("tuned", 0.005, "max_batch_size: 8\ndynamic_batching {}\n"),
    sleeper("embed", "0.004 + x.size / 20_000"),
    sleeper("summarize", "0.004 + x.size / 20_000"),
    sleeper("crawled", 0.01),
    sleeper("score", "0.07 if self.instance.endswith('1') else 0.01", instances=3),
    sleeper("decode", 0.02),
    sleeper("detect", 0.04, instances=4),
    chain("photos", "decode", "detect"),
    sleeper(
        "patient",
        0.003,
        "max_batch_size: 8\ndynamic_batching { max_queue_delay_microseconds: 30000 }",
    ),
    sleeper("ragged", 0.015, "max_batch_size: 16\ndynamic_batching {}\n"),
    sleeper("unbatched", 0.015, "max_batch_size: 16\n"),
    sleeper("gathered", 0.01, f"max_batch_size: 32\n{DELAY.format(80_000)}"),
    sleeper("batcher", 0.008, "max_batch_size: 32\ndynamic_batching {}\n"),
    sleeper("impatient", 0.04),
    model("crashing", "x.size == 1 and os._exit(1)"),
    model("hanging", "while x.size == 1 and not os.path.exists('released'):\n    time.sleep(0.05)"),
    sleeper("stateful", 0.002, "max_batch_size: 1\nsequence_batching {}\n"),
    model("picky", "assert x.size != 5"),
    sleeper("leaky", "0.002 + self.calls / 10_000"),
    sleeper("dependent", "0.03 if self.calls > 100 else 0.003"),
]
FLAGS = [*EXPLICIT, *TENANTS, "--stall-secs=1"]


def test_a_steps_new_version(server):
    send(server, "search", 60)
    deploy(server, sleeper("rank", 0.1), version=2)  # A slow line is named only from 65 ms up.
    send(server, "search", 60, shape=lambda n: [9])

    cause = first_cause(server, "search", "deploy", "`rank` version 2", "back to version 1")

    assert any("waiting at" in line and "rank/2/model.py" in line for line in cause["evidence"])
    versions = stats(server, "version", "rank")
    assert {key: group["count"] for key, group in versions.items()} == {"1": 60, "2": 60}
    assert "`rank` version 2 was deployed" in server.cli("stats", "--model", "search").stdout


def test_a_caller_that_now_makes_more_calls(server):
    send(server, "planner", 40)
    deploy(server, model("planner", CALLS_LOOKUP.format(times=6)), version=2)
    send(server, "planner", 40)

    first_cause(server, "planner", "deploy", "`planner` version 2")


def test_new_code_in_a_called_model(server):
    send(server, "agent", 40)
    deploy(server, sleeper("lookup", 0.03))
    send(server, "agent", 40)

    first_cause(server, "agent", "deploy", "new code of `lookup` version 1")


def test_a_new_config_with_its_diff(server):
    send(server, "tuned", 40, shape=lambda n: [1, 8])
    delay = "dynamic_batching { max_queue_delay_microseconds: 40000 }"
    deploy(server, sleeper("tuned", 0.005, f"max_batch_size: 8\n{delay}\n"))
    send(server, "tuned", 40, shape=lambda n: [1, 8])

    first_cause(server, "tuned", "deploy", "new config of `tuned`")

    page = server.cli("why", "--model", "tuned").stdout
    assert f"+{delay}" in page and "-dynamic_batching {}" in page
    without_token = server.http.get("/debug/diagnosis", params={"model": "tuned"})
    assert without_token.json()["causes"] and delay not in without_token.text


def test_one_clients_long_inputs(server):
    def usual(number):
        return ("shop", "news")[number % 2]

    send(server, "embed", 100, at_once=2, client=usual)
    send(
        server,
        "embed",
        200,
        at_once=3,
        client=lambda n: usual(n) if n % 10 else "archive",
        shape=lambda n: [8 if n % 10 else 3000],
    )

    cause = first_cause(server, "embed", "client", r"`archive` sends `X` as \[3000\]")

    assert {*cause["context"]["waiting_clients"]} == {"shop", "news"}
    assert stats(server, "client", "embed")["archive"]["count"] == 20


def test_one_clients_rate(server):
    send(server, "crawled", 80, client=lambda n: ("shop", "news")[n % 2])
    with ThreadPoolExecutor() as pool:
        flood = pool.submit(send, server, "crawled", 300, at_once=10, client=lambda n: "crawler")
        while not flood.done():
            send(server, "crawled", 1, client=lambda n: "shop")
        flood.result()

    first_cause(server, "crawled", "client", r"`crawler` sends \d+ requests a second, up from none")


def test_inputs_that_grew(server):
    send(server, "summarize", 60, shape=lambda n: [40 + n % 20])
    send(server, "summarize", 60, shape=lambda n: [600 + n % 20])

    first_cause(server, "summarize", "input", r"`X` grew from \[\d\d\] to \[6\d\d\]")


def test_one_slow_instance(server):
    send(server, "score", 300, at_once=3)

    first_cause(server, "score", "instance", "score_0_1")


def test_the_step_that_limits_throughput(server):
    send(server, "photos", 200, at_once=12)

    first_cause(server, "photos", "saturation", "`decode`", "`count`")

    steps = stats(server, "step", "photos")
    assert list(steps) == ["decode", "detect"]
    assert steps["decode"]["busy"] > 0.85 > steps["detect"]["busy"]
    assert (steps["decode"]["instances"], steps["detect"]["instances"]) == (1, 4)


def test_a_delay_that_gathers_nothing(server):
    send(server, "patient", 40, shape=lambda n: [1, 8])

    first_cause(server, "patient", "batching", "max_queue_delay_microseconds")


def test_shapes_that_cannot_batch(server):
    send(server, "ragged", 180, at_once=8, shape=lambda n: [1, 5 + n % 23])

    first_cause(server, "ragged", "batching", "`X` comes in 23 shapes")


def test_a_model_that_could_batch_and_does_not(server):
    send(server, "unbatched", 180, at_once=8, shape=lambda n: [1, 8])

    first_cause(server, "unbatched", "batching", "dynamic_batching")


def test_a_delay_that_gathers_all_the_clients_and_still_waits(server):
    send(server, "gathered", 160, at_once=8, shape=lambda n: [1, 8])

    first_cause(server, "gathered", "batching", "max_queue_delay_microseconds")


def test_a_deploy_is_not_excused_by_the_larger_batches_that_follow(server):
    config = "max_batch_size: 32\ndynamic_batching {}\n"
    send(server, "batcher", 60, shape=lambda n: [1, 8])
    deploy(server, sleeper("batcher", 0.04, config), version=2)
    for at_once in (4, 12):
        send(server, "batcher", 100, at_once=at_once, shape=lambda n: [1, 8])

    first_cause(server, "batcher", "deploy", "version 2")


def test_overload_whose_clients_time_out(server):
    body = {"inputs": [json_tensor("X", floats([1]))]}

    def ask(number):
        time.sleep(max(0, started + number / 40 - time.monotonic()))
        with suppress(httpx.TimeoutException):
            server.http.post("/v2/models/impatient/infer", json=body, timeout=0.5)

    started = time.monotonic()
    with ThreadPoolExecutor(32) as pool:
        list(pool.map(ask, range(160)))

    first_cause(server, "impatient", "saturation", "`impatient` limits throughput")
    assert " cancelled · " in server.cli("why", "--model", "impatient").stdout


def test_a_worker_that_keeps_crashing(server):
    send(server, "crashing", 120, shape=lambda n: [8 if n % 30 else 1], ok=False)

    first_cause(server, "crashing", "restarts", "lost 4 times")


def test_a_model_that_is_stuck_now(server):
    with ThreadPoolExecutor() as pool:
        pool.submit(send, server, "hanging", 1, shape=lambda n: [1])
        try:
            wait_until(lambda: server.findings("stall", "hanging"), "it has stalled")
            cause = first_cause(server, "hanging", "stall", "clearspan ps")
        finally:
            (server.directory / "released").touch()

    assert "hanging/1/model.py" in cause["context"]["where"]
    assert server.debug("diagnosis", model="hanging")["causes"] == []


def test_sequences_that_wait_for_a_slot(server):
    def converse(id):
        for flag in ("sequence_start", "sequence_end"):
            body = {"inputs": [json_tensor("X", floats([[1]]))]}
            body["parameters"] = {"sequence_id": id, flag: True}
            server.http.post("/v2/models/stateful/infer", json=body).raise_for_status()
            time.sleep(0.05 * (flag == "sequence_start"))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(converse, range(1, 45)))

    first_cause(server, "stateful", "saturation", "too few sequence slots")


def test_errors_that_share_a_shape(server):
    send(server, "picky", 150, shape=lambda n: [3 + n % 7], ok=False)

    first_cause(server, "picky", "errors", "execute_raised", r"all of them have `X` as \[5\]")


def test_gradual_decay(server):
    send(server, "leaky", 250)

    first_cause(server, "leaky", "decay", "gradually")


def test_a_dependency_that_slowed(server):
    send(server, "dependent", 160)

    first_cause(server, "dependent", "slowdown", "same code and sizes")


def test_a_deploy_on_a_remote_server_with_no_shared_store(tmp_path):
    with (
        Server(tmp_path / "node", [sleeper("rank", 0.005)], EXPLICIT) as node,
        Server(tmp_path / "gateway", [remote("rank", [node]), chain("search", "rank")]) as gateway,
    ):
        send(gateway, "search", 40)
        deploy(node, sleeper("rank", 0.04))
        send(gateway, "search", 40)

        first_cause(gateway, "search", "deploy", "remote model `rank`")


def test_one_slow_endpoint_of_a_remote_model(tmp_path):
    work = sleeper("rank", "float(os.environ['SECS'])")
    with (
        Server(tmp_path / "quick", [work], env={"SECS": "0.005"}) as quick,
        Server(tmp_path / "slow", [work], env={"SECS": "0.04"}) as slow,
        Server(tmp_path / "gateway", [remote("rank", [quick, slow])]) as gateway,
    ):
        wait_until(lambda: gateway.metric("clearspan_endpoints_up") == 2, "both are ready")
        send(gateway, "rank", 100)

        first_cause(gateway, "rank", "server", slow.address["grpc"])


def test_the_gateways_own_core(tmp_path):
    """Parsing JSON is the gateway's work, and the model has none."""
    with Server(tmp_path, [model("echo", "xs = [x[:1]]")]) as server:
        body = b'{"inputs":[{"name":"X","datatype":"FP32","shape":[9000],"data":[%s1]}]}'
        body %= b"0.1234," * 8999
        head = b"POST /v2/models/echo/infer HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n"
        request, deadline = head % len(body) + body, time.monotonic() + 3.5

        def keep_asking(_):
            with socket.create_connection((HOST, server.ports["http"])) as connection:
                while time.monotonic() < deadline:
                    connection.sendall(request)
                    assert connection.recv(4096).startswith(b"HTTP/1.1 200")

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(keep_asking, range(8)))

        first_cause(server, "echo", "saturation", "the gateway limits throughput")
