"""A request whose head the port has seen before is served just as the first one was."""

import json
import random
import socket
from http.client import HTTPResponse

import pytest

from harness import TIMEOUT, scale

MODELS = [scale("double", 2)]
FLAGS = ["--api-key=right", "--max-json-depth=8"]


def head(length, *lines, key=b"right", version=b"1.1"):
    start = b"POST /v2/models/double/infer HTTP/%b" % version
    fields = [b"Host: h", b"Authorization: Bearer " + key, b"Content-Length: %d" % length, *lines]
    return b"\r\n".join([start, *fields, b"", b""])


def body(number, datatype="INT32"):
    entry = {"name": "IN", "datatype": datatype, "shape": [1], "data": [number]}
    return json.dumps({"inputs": [entry]}).encode().ljust(100)


def request(number, *lines, **options):
    return head(100, *lines, **options) + body(number)


class Peer:
    def __init__(self, server):
        self.socket = socket.create_connection(("127.0.0.1", server.ports["http"]), TIMEOUT)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def makefile(self, _mode):
        return self.socket.makefile("rb", buffering=0)  # so that it reads one answer and no more

    def read(self):
        with HTTPResponse(self) as response:
            response.begin()
            return response.status, json.loads(response.read()), response.headers

    def ask(self, data):
        self.socket.sendall(data)
        return self.read()


@pytest.fixture
def connect(server):
    peers = []
    yield lambda: peers.append(Peer(server)) or peers[-1]
    for peer in peers:
        peer.socket.close()


def value(answer):
    assert answer[0] == 200, answer
    return answer[1]["outputs"][0]["data"][0]


def test_each_request_has_its_own_answer_and_trace(server, connect):
    peer = connect()
    answers = [peer.ask(request(number)) for number in range(5)]

    assert list(map(value, answers)) == [0, 2, 4, 6, 8]
    assert len({answer[2]["x-trace-id"] for answer in answers}) == 5
    assert all(server.trace(answer[2]["x-span-id"])["spans"] for answer in answers)


@pytest.mark.parametrize(
    ("bad", "code"),
    [
        (body(1, "FP32"), "input_mismatch"),
        (body(2**40), "malformed_request"),
        (b"[" * 50 + b"]" * 50, "request_too_large"),
        (b"\r\n\r\n".ljust(100), "malformed_request"),
    ],
)
def test_a_body_is_checked_every_time(connect, bad, code):
    peer = connect()
    first = peer.ask(head(100, b"X-Case: " + bad.hex().encode()) + bad)
    assert value(peer.ask(request(1))) == 2

    again = peer.ask(head(100) + bad)
    assert (again[0], again[1]["code"]) == (first[0], first[1]["code"]) == (400, code)


@pytest.mark.parametrize("name", [b"traceparent", b"Traceparent", b"TRACEPARENT"])
def test_each_request_follows_its_own_traceparent(connect, name):
    peer = connect()
    for trace_id in (b"a" * 32, b"b" * 32, b"0" * 32, b"c" * 32):
        answer = peer.ask(request(1, b"%b: 00-%b-%b-01" % (name, trace_id, b"1" * 16)))
        given = answer[2]["x-trace-id"].encode()
        assert value(answer) == 2
        assert given == trace_id if trace_id.strip(b"0") else len(set(given)) > 1


def test_a_refused_head_is_refused_again(connect):
    peer = connect()
    assert value(peer.ask(request(1))) == 2
    assert [peer.ask(request(1, key=b"wrong"))[0] for _ in range(3)] == [401] * 3


@pytest.mark.parametrize("closing", [request(3, b"Connection: close"), request(3, version=b"1.0")])
def test_a_head_that_asks_to_close_does_so_every_time(connect, closing):
    for _ in range(3):
        peer = connect()
        assert value(peer.ask(closing)) == 6
        assert peer.socket.recv(1) == b""


def test_a_body_that_looks_like_a_known_request_is_still_a_body(connect):
    peer, inner = connect(), request(1)
    assert value(peer.ask(inner)) == 2

    peer.socket.sendall(head(len(inner), b"Expect: 100-continue"))
    assert b" 100 " in peer.socket.recv(100)
    assert peer.ask(inner)[1]["code"] == "malformed_request"
    assert value(peer.ask(request(4))) == 8


def test_an_offer_of_http2_is_declined_and_the_request_served(connect):
    offer = (b"Connection: Upgrade, HTTP2-Settings", b"Upgrade: h2c", b"HTTP2-Settings: ")
    peer = connect()
    assert [value(peer.ask(request(number, *offer))) for number in range(3)] == [0, 2, 4]


@pytest.mark.parametrize("seed", range(5))
def test_answers_keep_their_order_however_requests_are_cut_or_joined(connect, seed):
    chance, peers = random.Random(seed), [connect() for _ in range(4)]
    for start in range(0, 200, 10):
        numbers = range(start, start + chance.randint(1, 4))
        for peer in peers:
            data = b"".join(map(request, numbers))
            cut = chance.choice([0, len(head(100)), len(request(0)), chance.randrange(len(data))])
            peer.socket.sendall(data[:cut])
            peer.socket.sendall(data[cut:])
        for peer in peers:
            assert [value(peer.read()) for _ in numbers] == [2 * number for number in numbers]
