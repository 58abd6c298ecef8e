"""Each limit lets through what is just within it, and refuses by name what is just past it."""

import gzip
import json
import queue
import socket
import time
import uuid
from contextlib import ExitStack
from http.client import HTTPResponse
from pathlib import Path

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from harness import (
    TIMEOUT,
    Model,
    Server,
    grpc_request,
    inp,
    ints,
    out,
    probe,
    python_model,
    rejected,
    wait_until,
)
from harness.server import CHANNEL_OPTIONS

MIB = 1 << 20
TENSORS = inp("IN", "INT32", [1]) + out("OUT", "INT32", [1])
FAN = """
import asyncio

class TritonPythonModel:
    async def execute(self, requests):
        count = pb_utils.get_input_tensor_by_name(requests[0], "IN").as_numpy()
        tensor = pb_utils.Tensor("IN", count[None])
        calls = [
            pb_utils.InferenceRequest(model_name="slow", inputs=[tensor], requested_output_names=[])
            for _ in range(count.item())
        ]
        answers = await asyncio.gather(*(call.async_exec() for call in calls))
        errors = [answer.error() for answer in answers if answer.has_error()]
        outputs = [pb_utils.Tensor("OUT", count)]
        return [pb_utils.InferenceResponse(outputs, errors[0] if errors else None)]
"""
ZEROS = """
import support

class TritonPythonModel:
    def execute(self, requests):
        if gate := support.parameters(requests[0]).get("gate"):
            support.wait_at(gate)
        sizes = [pb_utils.get_input_tensor_by_name(r, "IN").as_numpy().flat[0] for r in requests]
        tensors = [pb_utils.Tensor("OUT", np.zeros(size, np.int32)) for size in sizes]
        return [pb_utils.InferenceResponse([tensor]) for tensor in tensors]
"""
MODELS = [
    probe("probe"),
    Model("grid", "echo.py", inp("IN_X", "INT8", [-1, -1]) + out("OUT_X", "INT8", [-1, -1])),
    python_model("fan", TENSORS, FAN),
    python_model("zeros", inp("IN", "INT32", [1]) + out("OUT", "INT32", [-1]), ZEROS),
    # Its batch never fills, so calls to it stay open for the whole delay.
    python_model(
        "slow",
        "max_batch_size: 64 dynamic_batching { max_queue_delay_microseconds: 2000000 }"
        + inp("IN", "INT32", [1])
        + out("OUT", "INT32", [-1]),
        ZEROS.replace("np.zeros(size,", "np.zeros((1, size),"),
    ),
]
FLAGS = [
    "--max-request-bytes=2MiB",
    "--max-decompressed-bytes=3MiB",
    "--max-header-bytes=4KiB",
    "--max-json-depth=8",
    "--max-request-tensors=3",
    "--max-tensor-elements=1000000",
    "--max-call-fanout=4",
    "--max-model-inflight-bytes=8MiB",
    "--max-stream-buffer-bytes=10MiB",
    "--half-sent-secs=3",
    "--http-header-forward-pattern=^x-",
]
GENERATE = "/v2/models/probe/generate"
POST = b"POST %b HTTP/1.1\r\nHost: h\r\n" % GENERATE.encode()


def connect(server, port="http"):
    return socket.create_connection(("127.0.0.1", server.ports[port]), TIMEOUT)


def answer_to(connection, data):
    connection.sendall(data)
    with HTTPResponse(connection) as response:
        response.begin()
        return response.status, response.read().decode()


def names(response, status, flag):
    assert response.status_code == status, response.text
    return flag in response.json()["error"] and response.json()["context"]["setting"] == flag


def test_body_size(server):
    body = b'{"IN": 1}'.ljust(2 * MIB)
    assert server.http.post(GENERATE, content=body).status_code == 200
    for route in (GENERATE, "/v2/repository/index"):
        assert names(server.http.post(route, content=body + b" "), 413, "--max-request-bytes")
        assert names(
            server.http.post(route, content=iter([body, b" "])), 413, "--max-request-bytes"
        )


def test_a_declared_size_is_refused_without_waiting_for_the_body(server):
    with connect(server) as connection:
        status, text = answer_to(connection, POST + b"Content-Length: 99999999999\r\n\r\n{")
    assert status == 413 and "--max-request-bytes" in text


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_message_size(grpc_client, compression):
    options = {"compression_algorithm": compression}
    assert grpc_client.infer("probe", {"IN": np.zeros(500_000, np.int32)}, **options).report
    with rejected("RESOURCE_EXHAUSTED", naming="--max-request-bytes"):
        grpc_client.infer("probe", {"IN": np.zeros(600_000, np.int32)}, **options)


def test_decompressed_size(server):
    def post(size):
        body = gzip.compress(b'{"IN": 1}'.ljust(size))
        return server.http.post(GENERATE, content=body, headers={"content-encoding": "gzip"})

    assert post(3 * MIB).status_code == 200
    assert names(post(3 * MIB + 1), 413, "--max-decompressed-bytes")


def test_json_depth(server):
    def nested(levels):
        return b'{"IN": %b1%b}' % (b"[" * (levels - 1), b"]" * (levels - 1))

    assert server.http.post(GENERATE, content=nested(8)).status_code == 200
    assert server.http.post(GENERATE, json={"IN": 1, "text": '\\"' + "[" * 99}).status_code == 200
    for route in (GENERATE, "/v2/models/probe/infer", "/v2/logging"):
        assert names(server.http.post(route, content=nested(9)), 400, "--max-json-depth")
    assert "--max-json-depth" in server.http.post("/v1/completions", content=nested(9)).text


def test_a_misspelt_input_of_generate_is_not_taken_for_a_parameter(server):
    document = server.http.post(GENERATE, json={"INN": [1]}).json()
    assert (document["code"], document["hint"]) == ("unknown_tensor", "did you mean `IN`?")


def test_shape_product(client):
    assert client.infer("grid", {"IN_X": np.zeros((1000, 1000), np.int8)})["OUT_X"].size == 10**6
    for shape in ((1000, 1001), (0, 2**62)):
        with rejected(400, "INVALID_ARGUMENT", naming="--max-tensor-elements"):
            client.infer("grid", {"IN_X": np.zeros(shape, np.int8)})


def test_number_of_tensors(client):
    with rejected(413, "RESOURCE_EXHAUSTED", naming="--max-request-tensors"):
        client.infer("probe", dict.fromkeys("ABCD", ints([1])))
    with rejected(413, "RESOURCE_EXHAUSTED", naming="--max-request-tensors"):
        client.infer("probe", {"IN": ints([1])}, list("ABCD"))


def test_header_size(server):
    assert server.http.get("/v2", headers={"padding": "x" * 3500}).status_code == 200
    for headers in ({"padding": "x" * 4100}, [("a", "")] * 200):
        assert names(server.http.get("/v2", headers=headers), 431, "--max-header-bytes")
    request = grpc_request("probe", {"IN": ints([1])})
    server.stub.ModelInfer(request, TIMEOUT, [("padding", "x" * 3000)])
    with pytest.raises(grpc.RpcError, match="4096 bytes, the value of --max-header-bytes"):
        server.stub.ModelInfer(request, TIMEOUT, [("padding", "x" * 4100)])


def test_a_trailer_is_not_a_header_and_is_bounded(server):
    chunked = POST + b'Transfer-Encoding: chunked\r\n\r\n9\r\n{"IN": 1}\r\n0\r\nx-late: '
    with connect(server) as connection:
        status, text = answer_to(connection, chunked + b"smuggled\r\n\r\n")
        assert status == 200 and "smuggled" not in text
    with connect(server) as connection, pytest.raises(OSError):
        connection.sendall(chunked + b"x" * (64 * MIB))


@pytest.mark.parametrize("sent", [POST, POST + b"Content-Length: 9\r\n\r\n{"])
def test_a_half_sent_request_is_told_why_it_is_dropped(server, sent):
    with connect(server) as connection:
        status, text = answer_to(connection, sent)
        assert status == 408 and "--half-sent-secs" in text
        assert connection.recv(1) == b""


def test_a_head_that_trickles_gets_no_more_time(server):
    with connect(server) as connection, pytest.raises(OSError):
        connection.sendall(POST + b"x-slow: ")
        for _ in range(1000):
            connection.sendall(b"x")
            time.sleep(0.05)


def test_a_slow_answer_and_an_idle_connection_are_not_half_sent(server, gate):
    body = json.dumps({"IN": 1, **gate.parameters}).encode()
    request = POST + b"Content-Length: %d\r\n\r\n%b" % (len(body), body)
    with connect(server) as idle, connect(server) as waiting:
        waiting.sendall(request + POST)
        gate.wait_for("entered")
        time.sleep(4.5)
        gate.open()
        assert answer_to(waiting, b"")[0] == answer_to(idle, request)[0] == 200


def test_a_grpc_message_that_never_comes_holds_up_no_other(tmp_path):
    with (
        Server(tmp_path, MODELS[:1], ["--half-sent-secs=1"]) as server,
        grpc.insecure_channel(server.address["grpc"], CHANNEL_OPTIONS) as channel,
    ):
        method = channel.stream_unary("/inference.GRPCInferenceService/ModelInfer")
        messages = queue.Queue()
        calls = [method.future(iter(messages.get, None), TIMEOUT) for _ in range(40)]
        server.stub.ModelInfer(grpc_request("probe", {"IN": ints([1])}), TIMEOUT)
        assert not calls[-1].done()
        assert all("--half-sent-secs" in call.exception().details() for call in calls)
        for _ in calls:
            messages.put(None)


def test_an_unread_answer_is_charged_and_then_dropped(server):
    def ask():
        return server.http.post("/v2/models/zeros/generate", json={"IN": 1}).status_code

    entry = {"name": "IN", "datatype": "INT32", "shape": [1], "data": [16 * MIB]}
    body = json.dumps({"inputs": [entry], "parameters": {"binary_data_output": True}}).encode()
    head = b"POST /v2/models/zeros/infer HTTP/1.1\r\nHost: h\r\nContent-Length: %d\r\n\r\n" % len(
        body
    )
    with connect(server) as connection:
        connection.sendall(head + body)
        assert connection.recv(12) == b"HTTP/1.1 200"
        assert ask() == 503
        wait_until(lambda: ask() == 200, "the answer is dropped")


def test_call_fanout(http_client):
    assert http_client.infer("fan", {"IN": ints([4])})["OUT"] == 4
    with rejected(naming="--max-call-fanout"):
        http_client.infer("fan", {"IN": ints([5])})


def test_one_region_cannot_be_read_many_times_over(server):
    path = Path(f"/dev/shm/clearspan-test-{uuid.uuid4().hex}")
    path.write_bytes(bytes(MIB))
    try:
        region = {"key": path.name, "byte_size": MIB}
        server.http.post("/v2/systemsharedmemory/region/r/register", json=region).raise_for_status()
    finally:
        path.unlink()
    place = {"shared_memory_region": "r", "shared_memory_byte_size": MIB}
    entry = {"name": "IN", "datatype": "INT32", "shape": [MIB // 4], "parameters": place}
    body = {"inputs": [entry], "outputs": [{"name": "REPORT", "parameters": place}]}
    (output,) = server.http.post("/v2/models/probe/infer", json=body).json()["outputs"]
    assert "parameters" not in output  # Triton's C++ client would look for binary data
    response = server.http.post("/v2/models/probe/infer", json={"inputs": [entry] * 3})
    assert names(response, 413, "--max-request-bytes")


def test_connections(tmp_path):
    get = b"GET /v2 HTTP/1.1\r\nHost: h\r\n\r\n"
    flags = ["--max-connections=3", "--half-sent-secs=5"]
    with Server(tmp_path, [], flags) as server, ExitStack() as stack:

        def newcomer(request=get):
            with connect(server) as connection:
                return answer_to(connection, request)

        admitted = []
        while answer_to(connection := stack.enter_context(connect(server)), get)[0] == 200:
            admitted.append(connection)
            assert len(admitted) <= 3
        status, text = newcomer()
        assert status == 503 and "--max-connections" in text
        assert newcomer(b"GET /v2/health/live HTTP/1.1\r\nHost: h\r\n\r\n")[0] == 200
        assert answer_to(admitted[0], get)[0] == 200
        wait_until(lambda: newcomer()[0] == 200, "idle connections make room")


def test_grpc_connections(tmp_path):
    options = [*CHANNEL_OPTIONS, ("grpc.use_local_subchannel_pool", 1)]

    def is_served(channel):
        try:
            stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
            return bool(stub.ServerMetadata(service_pb2.ServerMetadataRequest(), TIMEOUT).name)
        except grpc.RpcError as error:
            assert "--max-connections" in error.details()
            return False

    def newcomer_is_served():
        with grpc.insecure_channel(server.address["grpc"], options) as channel:
            return is_served(channel)

    with Server(tmp_path, [], ["--max-connections=3"]) as server:
        with ExitStack() as stack:
            channels = [grpc.insecure_channel(server.address["grpc"], options) for _ in range(5)]
            assert 0 < sum(is_served(stack.enter_context(channel)) for channel in channels) <= 3
            with grpc.insecure_channel(server.address["grpc"], options) as channel:
                probes = service_pb2_grpc.GRPCInferenceServiceStub(channel)
                assert probes.ServerLive(service_pb2.ServerLiveRequest(), TIMEOUT).live
        wait_until(newcomer_is_served, "closed connections make room")
