"""What only a whole server shows about the gRPC port: its refusals, and floods on a socket."""

import socket
from threading import Thread

import pytest
from h2.errors import ErrorCodes as Code
from hyperframe import frame as wire
from tritonclient.grpc import service_pb2

from e2e.grpc_transport.peer import ECHO, LARGEST, MIB, WINDOW, Peer, echo_request
from harness import TIMEOUT, grpc_request, ints, probe
from parsers.http2 import prefixed

MODELS = [ECHO, probe("probe")]
FLAGS = ["--grpc-header-forward-pattern=^x-"]
PING = wire.PingFrame(opaque_data=b"flooding").serialize()
PING_ACK = wire.PingFrame(opaque_data=b"flooding", flags=["ACK"]).serialize()


@pytest.fixture
def peer(server):
    with Peer(server) as peer:
        yield peer
    assert not server.findings("internal_error")


def forwarded(peer, metadata):
    stream = peer.start(grpc_request("probe", {"IN": ints([1])}), metadata=metadata)
    (message,) = peer.answer(stream).messages()
    return service_pb2.ModelInferResponse.FromString(message).raw_output_contents[0]


def test_metadata_past_the_limit_fails_only_its_call(peer):
    assert b"y" * 60_000 in forwarded(peer, {"x-long": "y" * 60_000})
    refused = peer.answer(peer.start(echo_request(b""), metadata={"x-long": "y" * 70_000}))
    assert refused.status == 8 and "--max-header-bytes" in refused.problem
    assert peer.echo(b"next") == b"next"


def test_a_refused_call_is_told_to_stop_sending_and_what_crossed_that_is_ignored(peer):
    stream = peer.open("Unknown")
    peer.wait(lambda: peer.seen(wire.RstStreamFrame))
    assert peer.answers[stream].status == 12
    assert peer.seen(wire.RstStreamFrame)[0].error_code == Code.NO_ERROR
    peer.inject(wire.DataFrame(stream, b"late"), wire.WindowUpdateFrame(stream, 1))
    assert peer.echo(b"next") == b"next"


def test_a_clients_text_is_escaped_in_the_status(peer):
    name = "a\r\nx-injected: 1\0 é 100% " + "😀" * 5000
    answer = peer.answer(peer.start(echo_request(b"", name)))
    assert answer.status == 5 and "é 100%" in answer.problem
    assert all(value.isascii() and value.isprintable() for value in answer.headers.values())
    assert "x-injected" not in answer.headers and len(answer.headers["grpc-message"]) <= 1024


@pytest.mark.parametrize(
    ("data", "metadata", "status", "words"),
    [
        (b"", {}, 3, "without a message"),
        (prefixed(b"abc")[:-1], {}, 3, "middle of a message"),
        (b'{"json": 1}', {}, 3, "not gRPC messages"),
        (prefixed(b"\xff"), {}, 3, "not a ModelInferRequest"),
        (b"\0\xff\xff\xff\xff", {}, 8, "--max-request-bytes"),
        (prefixed(b"abc", True), {}, 3, "grpc-encoding"),
        (prefixed(b"abc", True), {"grpc-encoding": "gzip"}, 3, "not whole gzip"),
        (prefixed(b"abc", True), {"grpc-encoding": "snappy"}, 12, "grpc-encoding"),
    ],
)
def test_a_bad_message_fails_only_its_call(peer, data, metadata, status, words):
    stream = peer.open(metadata=metadata)
    peer.send(stream, data)
    answer = peer.answer(stream)
    assert answer.status == status and words in answer.problem
    assert peer.echo(b"next") == b"next"


@pytest.mark.parametrize("content_type", ["application/json", "application/grpc-web"])
def test_another_kind_of_client_is_not_told_200(peer, content_type):
    answer = peer.answer(peer.open(metadata={"content-type": content_type}))
    assert answer.headers[":status"] == "415" and "speaks gRPC" in answer.problem
    assert peer.echo(b"next", {"content-type": "application/grpc+proto"}) == b"next"


def test_a_call_must_be_a_post(peer):
    answer = peer.answer(peer.start(echo_request(b""), metadata={":method": "GET"}))
    assert answer.headers[":status"] == "405" and "must be POST" in answer.problem
    assert peer.echo(b"next") == b"next"


def test_http_1_is_told_of_its_own_port(server):
    with socket.create_connection(("127.0.0.1", server.ports["grpc"]), TIMEOUT) as connection:
        connection.sendall(b"GET /v2 HTTP/1.1\r\n\r\n")
        answer = connection.makefile("rb").read()
    assert answer.startswith(b"HTTP/1.1 400 ") and b"which speaks gRPC" in answer


def test_a_stream_of_tiny_messages_lets_other_calls_have_their_turn(server):
    with Peer(server, {WINDOW: LARGEST}) as peer:
        peer.h2.increment_flow_control_window(8 * MIB)
        flood = peer.open("ModelStreamInfer")
        peer.send(flood, prefixed(b"") * 1000)
        other = peer.start(service_pb2.ServerLiveRequest(), "ServerLive")
        assert len(peer.answer(flood).streamed()) == 1000
        ends = [f.stream_id for f in peer.seen(wire.HeadersFrame) if "END_STREAM" in f.flags]
        assert ends == [other, flood]


def test_a_flood_of_pings_is_answered_for_as_long_as_the_answers_are_read(peer):
    flood, answers = PING * 100_000, PING_ACK * 100_000
    peer.sync()
    sender = Thread(target=peer.socket.sendall, args=[flood])
    sender.start()
    assert peer.socket.makefile("rb").read(len(answers)) == answers
    sender.join()


def test_a_client_that_pings_and_never_reads_is_dropped(server):
    with Peer(server, receive_bytes=4096) as peer, pytest.raises(ConnectionError):
        for _ in range(1000):
            peer.inject(PING * 10_000)
