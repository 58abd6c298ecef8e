"""The byte budgets: first their arithmetic, and then a server that is full."""

import gzip
import json
import socket

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clearspan.frontends.admission import (
    REQUEST_OVERHEAD_BYTES,
    RESERVED_BYTES,
    Budget,
    Reservation,
)
from clearspan.settings import Settings
from clearspan_engines.findings.finding import Fault
from harness import TIMEOUT, Stream, ensemble, inp, ints, out, probe, rejected, step, wait_until

MIB = 1 << 20
NAMES = ("a", "b", "c")
MODELS = [
    *(probe(name) for name in NAMES),
    ensemble(
        "over_a",
        inp("IN", "INT32", [-1]) + out("REPORT", "STRING", [1]),
        step("a", {"IN": "IN"}, {"REPORT": "REPORT"}),
    ),
]
FLAGS = ["--max-model-inflight-bytes=2MiB", "--max-inflight-bytes=5MiB"]
SMALL, LARGE = {"IN": ints([1])}, {"IN": np.zeros(3 * MIB // 4, np.int32)}


@given(
    st.lists(
        st.tuples(st.integers(0, 9), st.sampled_from([*NAMES, "stray"]), st.integers(-MIB, 3 * MIB))
    )
)
def test_what_is_held_stays_within_the_budget_and_one_request(events):
    budget = Budget(Settings(max_model_inflight_bytes=2 * MIB, max_inflight_bytes=5 * MIB), NAMES)
    claims = [Reservation(budget, "") for _ in range(10)]
    largest = 3 * MIB + REQUEST_OVERHEAD_BYTES
    for index, model, size in events:
        is_alone = budget.in_flight.total == claims[index].size
        try:
            claims[index].hold(size, model) if size >= 0 else claims[index].release()
        except Fault:
            assert not is_alone
        assert (
            budget.in_flight.total
            == sum(c.size for c in claims)
            == sum(budget.in_flight.by_model.values())
        )
        assert budget.in_flight.total <= 5 * MIB + largest + len(NAMES) * RESERVED_BYTES
        assert all(held <= 2 * MIB + largest for held in budget.in_flight.by_model.values())
    for reservation in claims:
        reservation.release()
    assert (budget.in_flight.total, budget.in_flight.by_model) == (0, {})


def hold(client, model, gate):
    future = client.submit(model, LARGE, parameters=gate.parameters)
    gate.wait_for("entered")
    return future


def is_full(server, model):
    response = server.http.post(f"/v2/models/{model}/generate", json={"IN": 1})
    return response.status_code == 503 and response.json()["code"] == "overloaded"


def test_a_full_model_refuses_and_the_others_serve(client, gate):
    held = hold(client, "a", gate)
    with rejected(503, "UNAVAILABLE", naming="--max-model-inflight-bytes"):
        client.infer("a", SMALL)
    assert client.infer("b", LARGE).report
    step_call = client.submit("over_a", SMALL)  # the steps of an admitted request are exempt
    client.server.wait_queued("a", 1)
    gate.open()
    assert held.result(TIMEOUT).report and step_call.result(TIMEOUT).report
    assert client.infer("a", LARGE).report


def test_a_full_server_still_serves_small_requests_to_an_idle_model(client, new_gate):
    gates = [new_gate(), new_gate()]
    held = [hold(client, model, gate) for model, gate in zip("ab", gates, strict=True)]
    with rejected(503, "UNAVAILABLE", naming="--max-inflight-bytes"):
        client.infer("c", LARGE)
    chat = client.server.http.post("/v1/chat/completions", json={"model": "c"})
    assert chat.status_code == 503 and "--max-inflight-bytes" in chat.json()["error"]["message"]
    assert client.infer("c", SMALL).report
    assert client.server.http.get("/v2/health/ready").status_code == 200
    for gate, future in zip(gates, held, strict=True):
        gate.open()
        assert future.result(TIMEOUT).report


def test_bytes_are_charged_as_they_arrive_and_freed_when_the_client_leaves(server):
    with socket.create_connection(("127.0.0.1", server.ports["http"])) as sender:
        sender.sendall(
            b"POST /v2/models/a/infer HTTP/1.1\r\nHost: h\r\nContent-Length: 900000000\r\n\r\n "
        )
        wait_until(lambda: server.debug("traces", status="running")["traces"], "it has begun")
        assert not is_full(server, "a")
        sender.sendall(bytes(2 * MIB))
        wait_until(lambda: is_full(server, "a"), "the bytes are charged")
        assert server.metric("clearspan_inflight_bytes") >= 2 * MIB
    wait_until(lambda: not is_full(server, "a"), "the bytes are freed")


def test_large_bodies_that_are_refused_do_not_stay_in_memory(server):
    gateway, body = psutil.Process(server.process.pid), b" " * (40 * MIB)
    before = gateway.memory_info().rss
    for _ in range(8):
        assert server.http.post("/v2/models/a/infer", content=body).status_code == 400
    assert gateway.memory_info().rss - before < 160 * MIB
    assert server.metric("clearspan_inflight_bytes") == 0


def test_a_compressed_request_is_charged_for_its_tensors(server, gate):
    body = gzip.compress(json.dumps({"IN": LARGE["IN"].tolist(), **gate.parameters}).encode())
    head = b"POST /v2/models/a/generate HTTP/1.1\r\nHost: h\r\n"
    head += b"Content-Encoding: gzip\r\nContent-Length: %d"
    with socket.create_connection(("127.0.0.1", server.ports["http"]), TIMEOUT) as sender:
        sender.sendall(head % len(body) + b"\r\n\r\n" + body)
        gate.wait_for("entered")
        assert is_full(server, "a")
        gate.open()
        assert b" 200 " in sender.recv(100)


def test_a_stream_that_runs_ahead_is_made_to_wait_and_loses_nothing(server, gate):
    with Stream(server) as stream:
        for number in range(30):
            inputs = {"IN": np.zeros(MIB // 16, np.int32)}
            stream.send("a", inputs, gate.parameters, id=str(number))
        gate.wait_for("entered")
        server.wait_queued("a", 3)
        gate.open()
        messages = stream.finish()
    assert [(m.id, m.error) for m in messages] == [(str(number), "") for number in range(30)]


def test_a_refusal_on_a_stream_ends_only_its_request(server, grpc_client, gate):
    held = hold(grpc_client, "a", gate)
    with Stream(server) as stream:
        stream.send("a", LARGE, id="refused")
        stream.send("b", SMALL, id="served")
        refused, served = stream.finish()
    assert refused.id == "refused" and "--max-model-inflight-bytes" in refused.error
    assert served.id == "served" and not served.error
    gate.open()
    held.result(TIMEOUT)


@pytest.fixture(autouse=True)
def nothing_stays_charged(request):
    yield
    if server := request.node.funcargs.get("server"):
        assert not any(is_full(server, model) for model in NAMES)
