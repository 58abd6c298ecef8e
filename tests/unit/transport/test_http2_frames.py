"""Whatever HTTP/2 allows is served, and what it forbids ends with the right code."""

import struct

import hpack
import pytest
from h2.errors import ErrorCodes as Code
from h2.settings import SettingCodes
from hyperframe import frame as wire

from e2e.grpc_transport.peer import LARGEST, MIB, WINDOW, noise
from parsers.http2 import REQUEST_FIELDS, prefixed
from unit.transport.memory_peer import MemoryPeer, MemoryServer

REQUEST = b"\x83\x86\x84\x01\x01a"  # POST http://a/, in a block that leaves the table as it is.


@pytest.fixture
def server():
    return MemoryServer()


@pytest.fixture
def peer(server):
    with MemoryPeer(server) as peer:
        yield peer
    assert not server.calls.refusals


def raw(kind, flags, stream, payload=b""):
    return struct.pack(">IBI", len(payload) << 8 | kind, flags, stream) + payload


def setting(key, value):
    return raw(4, 0, 0, struct.pack(">HI", key, value))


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
    data = prefixed(b"padded")
    for piece, padding in ((data[:3], 0), (b"", 255), (data[3:], 7)):
        peer.h2.send_data(stream, piece, pad_length=padding)
    peer.h2.end_stream(stream)
    assert peer.echoed(stream) == b"padded"


def test_padding_gives_its_window_back(peer):
    stream = peer.open()
    for _ in range(5000):
        peer.wait(lambda: peer.h2.local_flow_control_window(stream) > 256)
        peer.h2.send_data(stream, b"", pad_length=255)
    peer.send(stream, prefixed(b"at last"))
    assert peer.echoed(stream) == b"at last"


def test_a_header_block_may_be_cut_anywhere(peer):
    stream, block = opened_but_not_sent(peer)
    middle = [wire.ContinuationFrame(stream, bytes([byte])) for byte in block]
    last = wire.ContinuationFrame(stream, b"", flags=["END_HEADERS"])
    peer.inject(wire.HeadersFrame(stream, b""), *middle, last)
    peer.send(stream, prefixed(b"cut"))
    assert peer.echoed(stream) == b"cut"


def test_a_call_may_arrive_a_byte_at_a_time(server, peer):
    stream = peer.open()
    peer.send(stream, prefixed(b"slowly"))
    for byte in peer.h2.data_to_send():
        server.sendall(bytes([byte]))
    assert peer.echoed(stream) == b"slowly"


def test_calls_may_be_interleaved_and_end_with_trailers(peer):
    sent = {peer.open(): noise(size) for size in (9000, 70_000, 200_000)}
    messages = {stream: prefixed(data) for stream, data in sent.items()}
    for at in range(0, 201_000, 3000):
        for stream, message in messages.items():
            peer.send(stream, message[at : at + 3000], end=False)
    for stream in sent:
        peer.h2.send_headers(stream, [("x-last", "word")], end_stream=True)
    assert {stream: peer.echoed(stream) for stream in sent} == sent


def test_the_same_block_means_something_else_once_the_table_has_changed(server, peer):
    for size in (4096, 0, 100, 4096):
        peer.h2.encoder.header_table_size = size
        for value in "aabbaccb":
            stream = peer.open(metadata={"x-which": value})
            peer.sync()
            (call,) = server.calls.open_calls
            assert call.metadata[b"x-which"] == value.encode()
            peer.h2.reset_stream(stream)


def test_a_client_may_shrink_its_own_table(peer):
    assert peer.echo(b"before") == b"before"
    peer.h2.update_settings({SettingCodes.HEADER_TABLE_SIZE: 0})
    assert peer.echo(b"after") == b"after"


@pytest.mark.parametrize("window", [1, 7, 16_385])
def test_an_answer_passes_through_a_small_window(server, window):
    with MemoryPeer(server, {WINDOW: window}) as peer:
        data = noise(100 * window)
        assert peer.echo(data) == data


def test_a_window_may_shrink_below_zero_and_grow_again(server):
    with MemoryPeer(server, {WINDOW: 1000}, is_generous=False) as peer:
        data = noise(5000)
        stream = peer.start(data)
        answer = peer.answers[stream]
        peer.wait(lambda: len(answer.data) == 1000)
        peer.h2.update_settings({WINDOW: 0})
        peer.h2.increment_flow_control_window(1000, stream)
        peer.sync()
        peer.sync()
        assert len(answer.data) == 1000
        peer.h2.update_settings({WINDOW: 9000})
        assert peer.echoed(stream) == data


def test_a_large_answer_does_not_starve_a_small_one_of_the_connections_window(server):
    with MemoryPeer(server, {WINDOW: LARGEST}, is_generous=False) as peer:
        large = peer.start(noise(MIB))
        peer.wait(lambda: len(peer.answers[large].data) == 65_535)
        small = peer.start(b"small")
        peer.wait(lambda: peer.answers[small].headers)
        for _ in range(2):
            peer.h2.increment_flow_control_window(1000)
            peer.sync()
        assert peer.echoed(small) == b"small"
        peer.h2.increment_flow_control_window(MIB)
        assert peer.echoed(large) == noise(MIB)


def test_a_client_may_allow_large_frames(server):
    with MemoryPeer(server, {WINDOW: LARGEST, SettingCodes.MAX_FRAME_SIZE: 100_000}) as peer:
        peer.h2.increment_flow_control_window(8 * MIB)
        assert peer.echo(noise(2 * MIB)) == noise(2 * MIB)


# Stream 1 is open when each is sent.
BROKEN = {
    "data on stream 0": (raw(0, 0, 0), Code.PROTOCOL_ERROR),
    "data on an unopened stream": (raw(0, 0, 3), Code.PROTOCOL_ERROR),
    "data on an even stream": (raw(1, 5, 3, REQUEST) + raw(0, 0, 2), Code.PROTOCOL_ERROR),
    "headers on an even stream": (raw(1, 4, 2, REQUEST), Code.PROTOCOL_ERROR),
    "too much padding": (raw(0, 8, 1, b"\x05abc"), Code.PROTOCOL_ERROR),
    "a frame too large": (raw(0, 0, 1, bytes(65_537))[:9], Code.FRAME_SIZE_ERROR),
    "a short ping": (raw(6, 0, 0, b"short"), Code.FRAME_SIZE_ERROR),
    "a ping on a stream": (raw(6, 0, 1, bytes(8)), Code.PROTOCOL_ERROR),
    "a push": (raw(5, 4, 1, bytes(4)), Code.PROTOCOL_ERROR),
    "a lone continuation": (raw(9, 4, 1), Code.PROTOCOL_ERROR),
    "an interrupted block": (raw(1, 0, 3) + raw(6, 0, 0, bytes(8)), Code.PROTOCOL_ERROR),
    "a block continued elsewhere": (raw(1, 0, 3) + raw(9, 4, 1), Code.PROTOCOL_ERROR),
    "endless empty continuations": (raw(1, 0, 3) + raw(9, 0, 3) * 16_400, Code.ENHANCE_YOUR_CALM),
    "a block that unpacks to far too much": (
        raw(1, 4, 3, REQUEST + b"\x90" * 3000),
        Code.ENHANCE_YOUR_CALM,
    ),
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
    assert goodbye.error_code == code and goodbye.last_stream_id >= 1
    assert not server.calls.open_calls


def refusal_code(peer, stream):
    """The error that ends a stream. HTTP/2 lets the server end the whole connection with it."""
    peer.bypass_h2()
    peer.wait(lambda: peer.seen((wire.RstStreamFrame, wire.GoAwayFrame)))
    (frame,) = peer.seen((wire.RstStreamFrame, wire.GoAwayFrame))
    assert frame.stream_id in (0, stream)
    return frame.error_code


@pytest.mark.parametrize(
    ("sent", "code"),
    [
        (raw(0, 1, 1) + raw(0, 0, 1, b"more"), Code.STREAM_CLOSED),
        (raw(0, 0, 1, bytes(65_536)) * 40, Code.FLOW_CONTROL_ERROR),
        (raw(8, 0, 1, b"\x7f\xff\xff\xff"), Code.FLOW_CONTROL_ERROR),
        (raw(1, 4, 1, b"\x90"), Code.PROTOCOL_ERROR),
    ],
    ids=["data after the end", "data past the window", "an overflowing window", "open trailers"],
)
def test_a_broken_stream_is_refused_and_its_call_abandoned(server, peer, sent, code):
    stream = peer.open()
    peer.sync()
    (call,) = server.calls.open_calls
    call.set_reading(False)
    peer.inject(sent)
    assert refusal_code(peer, stream) == code
    (why,) = server.calls.abandoned
    assert "the client broke a rule of HTTP/2" in why


MALFORMED = {
    "an upper-case name": [*REQUEST_FIELDS, ("Colour", "red")],
    "a connection header": [*REQUEST_FIELDS, ("connection", "close")],
    "a line break in a value": [*REQUEST_FIELDS, ("colour", "red\r\nsize: 1")],
    "two paths": [(":path", "/other"), *REQUEST_FIELDS],
    "no method or scheme": REQUEST_FIELDS[2:],
    "a pseudo-header after a header": [("colour", "red"), *REQUEST_FIELDS],
}


@pytest.mark.parametrize("fault", MALFORMED)
def test_a_malformed_request_never_becomes_a_call(server, peer, fault):
    peer.inject(raw(1, 4, 1, hpack.Encoder().encode(MALFORMED[fault])))
    assert refusal_code(peer, 1) == Code.PROTOCOL_ERROR
    assert not (server.calls.open_calls or server.calls.abandoned)
    assert [finding.code for finding in server.calls.reports] == ["malformed_request"]


def test_a_burst_of_calls_that_are_reset_at_once_leaves_nothing(server, peer):
    for _ in range(2000):
        stream = peer.open()
        peer.send(stream, prefixed(b"never mind"), end=False)
        peer.h2.reset_stream(stream, Code.CANCEL)
    assert peer.echo(b"next") == b"next"
    assert not server.calls.open_calls


def test_a_client_that_ignores_the_limit_on_open_calls_is_refused(server, peer):
    peer.inject(*(raw(1, 4, stream, REQUEST) for stream in range(1, 20_000, 2)))
    assert len(server.calls.open_calls) == 10_000
    peer.inject(raw(1, 4, 20_001, REQUEST))
    assert refusal_code(peer, 20_001) == Code.PROTOCOL_ERROR


def test_the_metadata_of_a_connections_open_calls_is_bounded(peer):
    first = peer.open(metadata={"x-long": "y" * 3500})
    peer.sync()
    streams = range(first + 2, first + 2 + 2 * 635, 2)
    peer.bypass_h2()
    peer.inject(*(raw(1, 4, stream, REQUEST + b"\xbe" * 15) for stream in streams))
    peer.sync()
    refused = peer.seen(wire.RstStreamFrame)
    assert {frame.error_code for frame in refused} == {Code.REFUSED_STREAM}
    assert refused[-1].stream_id == streams[-1] and len(refused) < 7
