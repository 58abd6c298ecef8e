"""Whatever HTTP/2 allows is served, and what it forbids ends with the right code."""

import socket
import struct
from threading import Thread

import pytest
from h2.errors import ErrorCodes as Code
from h2.settings import SettingCodes
from hyperframe import frame as wire
from tritonclient.grpc import service_pb2

from e2e.grpc_transport.peer import ECHO, LARGEST, MIB, WINDOW, Peer, echo_request, framed, noise
from harness import TIMEOUT, grpc_request, ints, probe
from parsers.http2 import prefixed

MODELS = [ECHO, probe("probe")]
FLAGS = ["--grpc-header-forward-pattern=^x-"]


@pytest.fixture
def peer(server):
    with Peer(server) as peer:
        yield peer
    assert not server.findings("internal_error")


def raw(kind, flags, stream, payload=b""):
    return struct.pack(">IBI", len(payload) << 8 | kind, flags, stream) + payload


def setting(key, value):
    return raw(4, 0, 0, struct.pack(">HI", key, value))


def forwarded(peer, metadata):
    stream = peer.start(grpc_request("probe", {"IN": ints([1])}), metadata=metadata)
    (message,) = peer.answer(stream).messages()
    return service_pb2.ModelInferResponse.FromString(message).raw_output_contents[0]


def opened_but_not_sent(peer):
    """A new stream, and its header block."""
    peer.flush()
    stream = peer.open()
    return stream, peer.h2.data_to_send()[9:]


def test_padding_priorities_and_unknown_frames_change_nothing(peer):
    stream, block = opened_but_not_sent(peer)
    flags = ["END_HEADERS", "PADDED", "PRIORITY"]
    peer.inject(
        wire.PriorityFrame(99, depends_on=1),
        wire.HeadersFrame(stream, block, flags=flags, pad_length=255, stream_weight=9),
        raw(0xEE, 0xFF, stream, b"an extension"),
    )
    data = framed(echo_request(b"padded"))
    for piece, padding in ((data[:3], 0), (b"", 255), (data[3:], 7)):
        peer.h2.send_data(stream, piece, pad_length=padding)
    peer.h2.end_stream(stream)
    assert peer.answer(stream).echoed() == b"padded"


def test_padding_gives_its_window_back(peer):
    stream = peer.open()
    for _ in range(5000):
        peer.wait(lambda: peer.h2.local_flow_control_window(stream) > 256)
        peer.h2.send_data(stream, b"", pad_length=255)
    peer.send(stream, framed(echo_request(b"at last")))
    assert peer.answer(stream).echoed() == b"at last"


def test_a_header_block_may_be_cut_anywhere(peer):
    stream, block = opened_but_not_sent(peer)
    middle = [wire.ContinuationFrame(stream, bytes([byte])) for byte in block]
    last = wire.ContinuationFrame(stream, b"", flags=["END_HEADERS"])
    peer.inject(wire.HeadersFrame(stream, b""), *middle, last)
    peer.send(stream, framed(echo_request(b"cut")))
    assert peer.answer(stream).echoed() == b"cut"


def test_a_call_may_arrive_a_byte_at_a_time(server, peer):
    stream = peer.open()
    peer.send(stream, framed(echo_request(b"slowly")))
    with Peer(server) as other:
        for byte in peer.h2.data_to_send():
            peer.socket.sendall(bytes([byte]))
            other.sync()
    assert peer.answer(stream).echoed() == b"slowly"


def test_calls_may_be_interleaved_and_end_with_trailers(peer):
    sent = {peer.open(): noise(size) for size in (9000, 70_000, 200_000)}
    messages = {stream: framed(echo_request(data)) for stream, data in sent.items()}
    for at in range(0, 201_000, 3000):
        for stream, message in messages.items():
            peer.send(stream, message[at : at + 3000], end=False)
    for stream in sent:
        peer.h2.send_headers(stream, [("x-last", "word")], end_stream=True)
    assert {stream: peer.answer(stream).echoed() for stream in sent} == sent


def test_the_same_block_means_something_else_once_the_table_has_changed(peer):
    for size in (4096, 0, 100, 4096):
        peer.h2.encoder.header_table_size = size
        for value in "aabbaccb":
            assert f'"x-which": "{value}"'.encode() in forwarded(peer, {"x-which": value})


def test_a_client_may_shrink_its_own_table(peer):
    assert peer.echo(b"before") == b"before"
    peer.h2.update_settings({SettingCodes.HEADER_TABLE_SIZE: 0})
    assert peer.echo(b"after") == b"after"


def test_metadata_past_the_limit_fails_only_its_call(peer):
    assert b"y" * 60_000 in forwarded(peer, {"x-long": "y" * 60_000})
    refused = peer.answer(peer.start(echo_request(b""), metadata={"x-long": "y" * 70_000}))
    assert refused.status == 8 and "--max-header-bytes" in refused.problem
    assert peer.echo(b"next") == b"next"


@pytest.mark.parametrize("window", [1, 7, 16_385])
def test_an_answer_passes_through_a_small_window(server, window):
    with Peer(server, {WINDOW: window}) as peer:
        data = noise(100 * window)
        assert peer.echo(data) == data


def test_a_window_may_shrink_below_zero_and_grow_again(server):
    with Peer(server, {WINDOW: 1000}, is_generous=False) as peer:
        data = noise(5000)
        stream = peer.start(echo_request(data))
        answer = peer.answers[stream]
        peer.wait(lambda: len(answer.data) == 1000)
        peer.h2.update_settings({WINDOW: 0})
        peer.h2.increment_flow_control_window(1000, stream)
        peer.sync()
        peer.sync()
        assert len(answer.data) == 1000
        peer.h2.update_settings({WINDOW: 9000})
        assert peer.answer(stream).echoed() == data


def test_a_large_answer_does_not_starve_a_small_one_of_the_connections_window(server):
    with Peer(server, {WINDOW: LARGEST}, is_generous=False) as peer:
        large = peer.start(echo_request(noise(MIB)))
        peer.wait(lambda: len(peer.answers[large].data) == 65_535)
        small = peer.start(echo_request(b"small"))
        peer.wait(lambda: peer.answers[small].headers)
        for _ in range(2):
            peer.h2.increment_flow_control_window(1000)
            peer.sync()
        assert peer.answer(small).echoed() == b"small"
        peer.h2.increment_flow_control_window(MIB)
        assert peer.answer(large).echoed() == noise(MIB)


def test_frames_are_as_large_as_the_client_allows(server):
    with Peer(server, {WINDOW: LARGEST, SettingCodes.MAX_FRAME_SIZE: 100_000}) as peer:
        peer.h2.increment_flow_control_window(8 * MIB)
        assert peer.echo(noise(6 * MIB)) == noise(6 * MIB)
        assert max(len(frame.data) for frame in peer.seen(wire.DataFrame)) == 100_000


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


def test_http_1_is_told_of_its_own_port(server):
    with socket.create_connection(("127.0.0.1", server.ports["grpc"]), TIMEOUT) as connection:
        connection.sendall(b"GET /v2 HTTP/1.1\r\n\r\n")
        answer = connection.makefile("rb").read()
    assert answer.startswith(b"HTTP/1.1 400 ") and b"This port speaks gRPC" in answer


# Stream 1 is open when each is sent.
BROKEN = {
    "data on stream 0": (raw(0, 0, 0), Code.PROTOCOL_ERROR),
    "data on an unopened stream": (raw(0, 0, 3), Code.PROTOCOL_ERROR),
    "data on an even stream": (raw(1, 5, 3, b"\x83") + raw(0, 0, 2), Code.PROTOCOL_ERROR),
    "headers on an even stream": (raw(1, 4, 2, b"\x83"), Code.PROTOCOL_ERROR),
    "too much padding": (raw(0, 8, 1, b"\x05abc"), Code.PROTOCOL_ERROR),
    "a frame too large": (raw(0, 0, 1, bytes(65_537))[:9], Code.FRAME_SIZE_ERROR),
    "a short ping": (raw(6, 0, 0, b"short"), Code.FRAME_SIZE_ERROR),
    "a ping on a stream": (raw(6, 0, 1, bytes(8)), Code.PROTOCOL_ERROR),
    "a push": (raw(5, 4, 1, bytes(4)), Code.PROTOCOL_ERROR),
    "a lone continuation": (raw(9, 4, 1), Code.PROTOCOL_ERROR),
    "an interrupted block": (raw(1, 0, 3) + raw(6, 0, 0, bytes(8)), Code.PROTOCOL_ERROR),
    "a block continued elsewhere": (raw(1, 0, 3) + raw(9, 4, 1), Code.PROTOCOL_ERROR),
    "endless empty continuations": (raw(1, 0, 3) + raw(9, 0, 3) * 16_400, Code.ENHANCE_YOUR_CALM),
    "a block that unpacks to far too much": (raw(1, 4, 3, b"\x90" * 3000), Code.ENHANCE_YOUR_CALM),
    "an index outside the table": (raw(1, 4, 3, b"\xff\x40"), Code.COMPRESSION_ERROR),
    "an endless index": (raw(1, 4, 3, b"\xff" * 9000 + b"\x01"), Code.COMPRESSION_ERROR),
    "a table too large": (raw(1, 4, 3, b"\x3f\xff\x7f"), Code.COMPRESSION_ERROR),
    "cut settings": (raw(4, 0, 0, bytes(5)), Code.FRAME_SIZE_ERROR),
    "settings in an acknowledgement": (raw(4, 1, 0, bytes(6)), Code.FRAME_SIZE_ERROR),
    "push neither on nor off": (setting(2, 2), Code.PROTOCOL_ERROR),
    "frames too small": (setting(5, 100), Code.PROTOCOL_ERROR),
    "a window too large": (setting(4, 2**31), Code.FLOW_CONTROL_ERROR),
    "settings that overflow a window": (
        raw(8, 0, 1, b"\0\0\0\1") + setting(4, LARGEST),
        Code.FLOW_CONTROL_ERROR,
    ),
    "an empty window update": (raw(8, 0, 0, bytes(4)), Code.PROTOCOL_ERROR),
    "an overflowing window update": (wire.WindowUpdateFrame(0, LARGEST), Code.FLOW_CONTROL_ERROR),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_protocol_ends_the_connection_with_its_code(server, peer, fault):
    sent, code = BROKEN[fault]
    peer.open()
    peer.inject(sent)
    peer.bypass_h2()
    goodbye = peer.last_words()
    assert goodbye.error_code == code and goodbye.last_stream_id >= 1 and goodbye.additional_data
    assert not server.debug("traces", status="running")["traces"]


@pytest.mark.parametrize(
    ("is_ended", "sent", "code"),
    [
        (True, raw(0, 0, 1, b"more"), Code.STREAM_CLOSED),
        (False, raw(0, 0, 1, bytes(65_536)) * 17, Code.FLOW_CONTROL_ERROR),
        (False, raw(8, 0, 1, b"\x7f\xff\xff\xff"), Code.FLOW_CONTROL_ERROR),
    ],
    ids=["data after the end", "data past the window", "an overflowing window"],
)
def test_a_broken_stream_is_reset_and_its_request_cancelled(peer, gate, is_ended, sent, code):
    stream = peer.open()
    request = grpc_request("probe", {"IN": ints([1])}, gate.parameters)
    peer.send(stream, framed(request), end=is_ended)
    peer.flush()
    gate.wait_for("entered")
    peer.inject(sent)
    assert peer.answer(stream).reset == code
    gate.wait_for("cancelled")
    assert peer.echo(b"next") == b"next"


def test_a_stream_of_tiny_messages_lets_other_calls_have_their_turn(server):
    with Peer(server, {WINDOW: LARGEST}) as peer:
        peer.h2.increment_flow_control_window(8 * MIB)
        flood = peer.open("ModelStreamInfer")
        peer.send(flood, prefixed(b"") * 1000)
        other = peer.start(service_pb2.ServerLiveRequest(), "ServerLive")
        assert len(peer.answer(flood).streamed()) == 1000
        ends = [f.stream_id for f in peer.seen(wire.HeadersFrame) if "END_STREAM" in f.flags]
        assert ends == [other, flood]


def test_a_burst_of_calls_that_are_reset_at_once_leaves_nothing(server, peer):
    for _ in range(2000):
        stream = peer.open()
        peer.send(stream, framed(echo_request(b"never mind")), end=False)
        peer.h2.reset_stream(stream, Code.CANCEL)
    assert peer.echo(b"next") == b"next"
    assert not server.debug("traces", status="running")["traces"]


def test_a_flood_of_pings_is_answered_for_as_long_as_the_answers_are_read(peer):
    flood, answers = raw(6, 0, 0, b"flooding") * 100_000, raw(6, 1, 0, b"flooding") * 100_000
    peer.sync()
    sender = Thread(target=peer.socket.sendall, args=[flood])
    sender.start()
    assert peer.socket.makefile("rb").read(len(answers)) == answers
    sender.join()


def test_a_client_that_pings_and_never_reads_is_dropped(server):
    with Peer(server, receive_bytes=4096) as peer, pytest.raises(ConnectionError):
        for _ in range(1000):
            peer.inject(raw(6, 0, 0, b"flooding") * 10_000)


@pytest.mark.parametrize(
    ("block", "most"),
    [(b"", 10_000), (b"\xbe" * 15, 635)],
    ids=["by their number", "by their metadata"],
)
def test_the_open_calls_of_a_connection_are_bounded(peer, block, most):
    first = peer.open("ModelStreamInfer", {"x-long": "y" * 3500})
    peer.sync()
    path_and_type = b"\xc1\xc0"  # as the first call left them in the table
    streams = range(first + 2, first + 2 + 2 * most, 2)
    peer.bypass_h2()
    peer.inject(*(raw(1, 4, stream, path_and_type + block) for stream in streams))
    peer.sync()
    refused = peer.seen(wire.RstStreamFrame)
    assert {frame.error_code for frame in refused} == {Code.REFUSED_STREAM}
    assert refused[-1].stream_id == streams[-1] and len(refused) < most / 100
