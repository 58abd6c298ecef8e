"""HTTP/1.1 on real sockets: whole URLs, early refusals, their traces, and slow readers."""

import json
import socket
import time
from contextlib import closing
from http.client import HTTPConnection, HTTPResponse

import pytest

from harness import TIMEOUT, inp, out, python_model, scale, wait_until

MIB = 1 << 20
ZEROS = """
class TritonPythonModel:
    def execute(self, requests):
        size = pb_utils.get_input_tensor_by_name(requests[0], "IN").as_numpy()[0]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", np.zeros(size, np.int8))])]
"""
MODELS = [
    scale("double", 2),
    python_model("zeros", inp("IN", "INT32", [1]) + out("OUT", "INT8", [-1]), ZEROS),
]
FLAGS = [
    "--api-key=right",
    "--http-restricted-api=statistics:x-admin=yes",
    "--max-request-bytes=32MiB",
    "--half-sent-secs=1",
]
KEY = {"Authorization": "Bearer right"}


def body(number, **more):
    entry = {"name": "IN", "datatype": "INT32", "shape": [1], "data": [number]}
    return json.dumps({"inputs": [entry], **more}).encode()


def head(path, *lines):
    start = [f"POST {path} HTTP/1.1", "Host: localhost", "Authorization: Bearer right"]
    return "\r\n".join([*start, *lines, "", ""]).encode()


def post(path, data):
    return head(path, f"Content-Length: {len(data)}") + data


def connect(server, port="http"):
    return socket.create_connection(("127.0.0.1", server.ports[port]), TIMEOUT)


def call(server, method, target, data=None, headers=KEY, port="http"):
    """This client sends the target as it is, and all of a body before it reads anything."""
    with closing(HTTPConnection(server.address[port], timeout=TIMEOUT)) as client:
        client.request(method, target, data, headers)
        response = client.getresponse()
        return response.status, response.read()


def read_until_closed(connection):
    with connection.makefile("rb") as stream:
        return stream.read()


def test_a_whole_url_is_served_on_both_ports(server):
    status, answer = call(server, "POST", "http://there/v2/models/double/infer", body(2))
    assert (status, json.loads(answer)["outputs"][0]["data"]) == (200, [4])
    assert call(server, "GET", "http://there/metrics", port="metrics")[0] == 200


@pytest.mark.parametrize(
    ("target", "headers", "status"),
    [
        ("http://there/v2/health/live", {}, 200),
        ("http://there/v2", {}, 401),
        ("http://debug/v2", {}, 401),
        ("http://there?/debug/", {"Host": "there"}, 401),
        ("http://there/debug/findings", {"Host": "localhost"}, 401),
        ("http://there/v2/models/stats", KEY, 403),
        ("http://there/v2/models/stats", KEY | {"x-admin": "yes"}, 200),
    ],
)
def test_a_whole_url_meets_the_same_access_checks_as_its_path(server, target, headers, status):
    assert call(server, "GET", target, headers=headers)[0] == status


@pytest.mark.parametrize("port", ["http", "metrics"])
def test_a_second_host_is_refused_on_both_ports(server, port):
    with connect(server, port) as connection:
        connection.sendall(head("/metrics", "Host: other"))
        answer = read_until_closed(connection)
    assert answer.startswith(b"HTTP/1.1 400 ") and b"more than one Host" in answer


def test_garbage_behind_a_good_request_is_refused_after_its_answer(server):
    with connect(server) as connection:
        connection.sendall(post("/v2/models/double/infer", body(1)) + b"garbage\r\n\r\n")
        answers = read_until_closed(connection)
    assert answers.startswith(b"HTTP/1.1 200 ") and b"}HTTP/1.1 400 " in answers


@pytest.mark.parametrize("lines", [[], ["Expect: 100-continue"]])
def test_a_declared_excess_is_refused_before_any_of_it_is_sent(server, lines):
    with connect(server) as connection:
        connection.sendall(head("/v2/models/double/infer", "Content-Length: 5000000000", *lines))
        assert connection.recv(13) == b"HTTP/1.1 413 "


@pytest.mark.parametrize(
    ("headers", "size", "status"),
    [
        ({}, 64 * MIB, 413),
        ({"Expect": "100-continue"}, 64 * MIB, 413),
        ({"Connection": "close"}, 64 * MIB, 413),
        ({"Padding": "a" * 70_000}, 24 * MIB, 431),
        ({"Host": "not a host"}, 24 * MIB, 400),
    ],
)
def test_a_client_that_is_still_sending_gets_its_refusal(server, headers, size, status):
    assert call(server, "POST", "/v2/models/double/infer", bytes(size), KEY | headers)[0] == status


@pytest.mark.parametrize(
    ("lines", "data", "status", "code"),
    [
        (["Padding: " + "a" * 70_000], b"", 431, "request_too_large"),
        (["Transfer-Encoding: chunked"], b"ZZ\r\n", 400, "malformed_request"),
        (["Transfer-Encoding: made-up, chunked"], b"", 501, "feature_unavailable"),
        (["Content-Length: 9"], b"{", 408, "request_half_sent"),
    ],
)
def test_an_unreadable_inference_leaves_one_trace_with_its_cause(server, lines, data, status, code):
    model = f"case{status}"
    with connect(server) as connection, HTTPResponse(connection) as response:
        connection.sendall(head(f"/v2/models/{model}/infer", *lines) + data)
        response.begin()
        error = json.loads(response.read())
    assert (response.status, error["code"]) == (status, code)

    traces = wait_until(lambda: server.debug("traces", model=model)["traces"], "it is traced")
    assert [(trace["span_id"], trace["code"]) for trace in traces] == [(error["span_id"], code)]


def test_a_slow_reader_is_served_while_one_that_has_stopped_is_dropped(server):
    size = 16 * MIB
    request = post("/v2/models/zeros/infer", body(size, parameters={"binary_data_output": True}))
    with connect(server) as slow, connect(server) as stopped, HTTPResponse(slow) as response:
        slow.sendall(request)
        stopped.sendall(request)
        response.begin()
        stopped.recv(1)
        received = 0
        # At this pace the kernel takes nothing more from the server for several time-outs.
        for _ in range(80):
            received += len(response.read(12 << 10))
            time.sleep(0.05)
        assert received + len(response.read()) > size
        assert len(read_until_closed(stopped)) < size
