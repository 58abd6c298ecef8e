"""Each way to call a model, with Triton's own clients."""

import json

import grpc
import numpy as np
from grpc_health.v1 import health_pb2, health_pb2_grpc

from harness import TIMEOUT, assert_same, ints, json_tensor, rejected, sse_events, strings


def test_metadata_and_config(client):
    assert client.json("get_model_metadata", "double")["inputs"][0]["datatype"] == "INT32"
    assert "TYPE_INT32" in json.dumps(client.json("get_model_config", "double"))


def test_the_grpc_health_service(server):
    with grpc.insecure_channel(server.address["grpc"], [("grpc.enable_http_proxy", 0)]) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), TIMEOUT)
    assert reply.status == reply.SERVING


def test_numbers(client):
    assert_same(client.infer("double", {"IN": ints([1, 2])})["OUT"], ints([2, 4]))


def test_text(client):
    text = strings(["café".encode(), b""])
    assert_same(client.infer("text", {"IN": text})["OUT"], text)


def test_a_tensor_that_reaches_the_worker_through_shared_memory(client):
    large = np.arange(1 << 20, dtype=np.int32)
    assert_same(client.infer("double", {"IN": large})["OUT"], large * 2)


def test_json_tensors(server):
    body = {"inputs": [json_tensor("IN", ints([3]))]}
    reply = server.http.post("/v2/models/double/infer", json=body)
    assert reply.json()["outputs"][0]["data"] == [6]


def test_a_compressed_request(client):
    option = {"http": "request_compression_algorithm", "grpc": "compression_algorithm"}
    result = client.infer("double", {"IN": ints([1] * 4000)}, **{option[client.protocol]: "gzip"})
    assert_same(result["OUT"], ints([2] * 4000))


def test_a_misspelt_input_is_refused_by_name(client):
    with rejected(400, "INVALID_ARGUMENT", naming="INN"):
        client.infer("double", {"INN": ints([1])})


def test_an_ensemble(client):
    assert client.infer("double_then_divide", {"IN": ints([5])}).lists() == {"OUT": [6]}


def test_requests_share_a_batch(client):
    calls = [client.submit("batched", {"IN": ints([[1]])}, request_id=id) for id in "abc"]
    assert [sorted(call.result(TIMEOUT).report["batch"]) for call in calls] == [list("abc")] * 3


def test_a_sequence_keeps_its_state(client):
    client.infer("total", {"IN": ints([[2]])}, sequence_id=7, sequence_start=True)
    last = client.infer("total", {"IN": ints([[3]])}, sequence_id=7, sequence_end=True)
    assert last.lists() == {"OUT": [[5]]}


def test_a_model_calls_a_model(client):
    parameters = {"target": "double", "how": "sync", "options": "{}"}
    assert client.infer("caller", {"IN": ints([4])}, parameters=parameters).report == {"OUT": [8]}


def test_a_grpc_stream_through_an_ensemble(stream):
    stream.send("double_each", {"IN": ints([1, 2, 3])})
    assert [message.outputs["OUT"] for message in stream.finish()] == [[2], [4], [6]]


def test_server_sent_events(server):
    path = "/v2/models/repeat/generate_stream"
    with server.http.stream("POST", path, json={"IN": [1, 2, 3]}) as reply:
        assert [event["OUT"] for event in sse_events(reply.iter_lines())] == [1, 2, 3]
