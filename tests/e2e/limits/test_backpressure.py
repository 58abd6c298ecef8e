"""Unread answers stay within the budget, and the budget never stops work that could finish."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPResponse

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2_grpc

from harness import (
    NUMBERS,
    TIMEOUT,
    ensemble,
    grpc_request,
    ints,
    json_tensor,
    python_model,
    scale,
    step,
    wait_until,
)
from harness.launch import HOST
from harness.server import CHANNEL_OPTIONS

MIB = 1 << 20
BUDGET = 16 * MIB
ONES = """
import support

class TritonPythonModel:
    def execute(self, requests):
        if gate := support.parameters(requests[0]).get("gate"):
            support.wait_at(gate)
        size = requests[0].inputs()[0].as_numpy().flat[0]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", np.ones(size, np.int32))])]
"""
FIRST = """
import time

class TritonPythonModel:
    def execute(self, requests):
        time.sleep(0.01)  # This lets the clients get ahead.
        firsts = [request.inputs()[0].as_numpy()[:, :1] for request in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", first)]) for first in firsts]
"""
ONE_SLOT = "max_batch_size: 1 sequence_batching { max_sequence_idle_microseconds: 600000000 %s }"
MODELS = [
    scale("small", 2),
    python_model("ones", NUMBERS, ONES),
    python_model("cached", NUMBERS + "response_cache { enable: true }", ONES),
    ensemble("over_ones", NUMBERS, step("ones", {"IN": "IN"}, {"OUT": "OUT"})),
    python_model("direct", NUMBERS + ONE_SLOT % "direct {}", FIRST),
    python_model("oldest", NUMBERS + ONE_SLOT % "oldest { max_candidate_sequences: 1 }", FIRST),
    ensemble(
        "over_direct", NUMBERS + "max_batch_size: 1", step("direct", {"IN": "IN"}, {"OUT": "OUT"})
    ),
]
FLAGS = [f"--max-model-inflight-bytes={BUDGET}", f"--cache-config=local,size={BUDGET}"]
CLIENTS = 40
ANSWER_BYTES = 8 * MIB


def held_bytes(server):
    return server.metric("clearspan_inflight_bytes")


def assert_held_back(server):
    """The requests that were admitted wait in the queue, once unread answers fill the budget."""
    wait_until(lambda: held_bytes(server) > BUDGET // 2, "answers are waiting for their readers")
    for _ in range(200):
        assert server.http.post("/v2/models/small/generate", json={"IN": 1}).is_success
    assert held_bytes(server) < BUDGET + 4 * ANSWER_BYTES
    assert server.metric("nv_inference_pending_request_count", model="ones") > CLIENTS // 2


@pytest.mark.parametrize("model", ["ones", "over_ones"])
def test_unread_http_answers_hold_the_queue_and_all_arrive_in_the_end(server, gate, model):
    parameters = {"binary_data_output": True, **gate.parameters}
    entry = json_tensor("IN", ints([ANSWER_BYTES // 4]))
    body = json.dumps({"inputs": [entry], "parameters": parameters})
    head = f"POST /v2/models/{model}/infer HTTP/1.1\r\nHost: h\r\nContent-Length: {len(body)}"

    def read(connection):
        with HTTPResponse(connection) as response:
            response.begin()
            return response.status, len(response.read()) > ANSWER_BYTES

    with ExitStack() as stack, ThreadPoolExecutor(CLIENTS) as pool:
        address = (HOST, server.ports["http"])
        connections = [
            stack.enter_context(socket.create_connection(address, TIMEOUT)) for _ in range(CLIENTS)
        ]
        for connection in connections:
            connection.sendall(f"{head}\r\n\r\n{body}".encode())
        server.wait_queued("ones", CLIENTS - 1)
        gate.open()
        assert_held_back(server)
        assert set(pool.map(read, connections)) == {(200, True)}
    wait_until(lambda: held_bytes(server) == 0, "the budget is free again")


def test_an_unread_grpc_stream_holds_its_queue_and_all_arrives_in_the_end(server, gate):
    inputs = {"IN": ints([ANSWER_BYTES // 4])}
    ids = [str(number) for number in range(CLIENTS)]
    requests = [grpc_request("ones", inputs, gate.parameters, id=id) for id in ids]
    options = [*CHANNEL_OPTIONS, ("grpc.http2.bdp_probe", 0)]  # or the client would buffer them
    with grpc.insecure_channel(server.address["grpc"], options) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        call = stub.ModelStreamInfer(iter(requests), TIMEOUT)
        server.wait_queued("ones", CLIENTS - 1)
        gate.open()
        assert_held_back(server)
        assert [(m.infer_response.id, m.error_message) for m in call] == [(id, "") for id in ids]
    wait_until(lambda: held_bytes(server) == 0, "the budget is free again")


def test_cache_hits_wait_for_readers_too(server):
    request = grpc_request("cached", {"IN": ints([ANSWER_BYTES // 4])})
    server.stub.ModelInfer(request, TIMEOUT)
    options = [*CHANNEL_OPTIONS, ("grpc.http2.bdp_probe", 0)]
    with grpc.insecure_channel(server.address["grpc"], options) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        call = stub.ModelStreamInfer(iter([request] * CLIENTS), TIMEOUT)
        wait_until(lambda: held_bytes(server) > BUDGET // 2, "answers are waiting for the reader")
        assert held_bytes(server) < BUDGET + 4 * ANSWER_BYTES
        assert [message.error_message for message in call] == [""] * CLIENTS
    assert server.metric("nv_cache_num_hits_per_model", model="cached") == CLIENTS


def sequence_request(model, id, **flags):
    inputs = {"IN": np.full((1, MIB // 4), id, np.int32)}
    return grpc_request(model, inputs, {"sequence_id": id, **flags})


def errors_on_one_stream(server, requests):
    messages = list(server.stub.ModelStreamInfer(iter(requests), TIMEOUT))
    assert len(messages) == len(requests)
    return {message.error_message for message in messages}


@pytest.mark.parametrize("model", ["direct", "oldest", "over_direct"])
def test_a_stream_is_read_on_to_the_end_that_frees_a_slot(server, model):
    """All twelve STARTs come first, and they take more than a stream may otherwise hold."""
    ids = range(1, 13)
    requests = [sequence_request(model, id, sequence_start=True) for id in ids]
    requests += [sequence_request(model, id, sequence_end=True) for id in ids]

    assert errors_on_one_stream(server, requests) == {""}
    wait_until(lambda: held_bytes(server) == 0, "the budget is free again")


def test_that_also_holds_if_the_sequence_began_in_another_call(server):
    server.stub.ModelInfer(sequence_request("direct", 1, sequence_start=True), TIMEOUT)
    whole = {"sequence_start": True, "sequence_end": True}
    requests = [sequence_request("direct", id, **whole) for id in range(2, 12)]
    requests.append(sequence_request("direct", 1, sequence_end=True))

    assert errors_on_one_stream(server, requests) == {""}


def test_a_stream_that_is_far_ahead_of_its_model_waits_and_is_not_refused(server):
    """It holds five budgets of whole sequences, while it keeps one of another model open."""
    requests = [
        sequence_request("direct", id, sequence_start=index == 0, sequence_end=index == 4)
        for id in range(1, 17)
        for index in range(5)
    ]
    requests.insert(0, sequence_request("oldest", 99, sequence_start=True))
    requests.append(sequence_request("oldest", 99, sequence_end=True))

    assert errors_on_one_stream(server, requests) == {""}


def test_two_such_streams_leave_each_other_room(server):
    def send_sequences(first_id):
        requests = [
            sequence_request("direct", id, sequence_start=index == 0, sequence_end=index == 2)
            for id in range(first_id, first_id + 20)
            for index in range(3)
        ]
        return errors_on_one_stream(server, requests)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(send_sequences, [100, 200])) == [{""}, {""}]


def test_the_end_of_the_running_sequence_gets_in_while_waiting_ones_fill_their_budget(server):
    def send(id, **flags):
        return server.stub.ModelInfer.future(sequence_request("direct", id, **flags), TIMEOUT)

    send(1, sequence_start=True).result()
    others = []
    while not any(other.done() for other in others):
        others.append(send(len(others) + 2, sequence_start=True, sequence_end=True))
        wait_until(
            lambda: (
                others[-1].done()
                or server.metric("nv_inference_pending_request_count", model="direct")
                == len(others)
            ),
            "the sequence waits or is refused",
        )

    assert "wait for a sequence slot" in others.pop().exception().details()
    assert send(1, sequence_end=True).result()
    assert len(others) >= BUDGET // MIB - 1 and all(other.result() for other in others)
