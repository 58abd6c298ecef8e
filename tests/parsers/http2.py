"""The `http2_framing` target: a connection with no socket, whose gRPC calls echo their messages."""

import asyncio
import gzip
import struct
from functools import cache
from types import SimpleNamespace

import hpack
from hyperframe import frame as wire

from clearspan.frontends.admission import Budget
from clearspan.frontends.errors import ErrorFormat
from clearspan.frontends.kserve_grpc import messages, status
from clearspan.frontends.kserve_grpc.rpc import Rpc
from clearspan.settings import Settings
from clearspan.transport.http2.connection import PREFACE, Http2Connection
from clearspan.transport.http2.keepalive import KeepalivePolicy

SETTINGS = Settings(max_header_bytes=1024, max_request_bytes=20_000, max_inflight_bytes=10_000)
REQUEST_FIELDS = [(":method", "POST"), (":scheme", "http"), (":authority", "a"), (":path", "/echo")]


def cut_frames(data):
    """The whole frames, as another library reads them, and the bytes that are left."""
    found, at, view = [], 0, memoryview(data)
    while at + 9 <= len(data):
        frame, length = wire.Frame.parse_frame_header(view[at : at + 9])
        if at + 9 + length > len(data):
            break
        frame.parse_body(view[at + 9 : at + 9 + length])
        found.append(frame)
        at += 9 + length
    return found, data[at:]


def prefixed(message, is_compressed=False):
    return struct.pack(">BI", is_compressed, len(message)) + message


@cache
def _loop():
    return asyncio.new_event_loop()


def run(work):
    """Also fails for an exception in one of the loop's callbacks."""
    errors = []
    _loop().set_exception_handler(lambda _, context: errors.append(context))
    result = _loop().run_until_complete(work)
    assert not errors, errors
    return result


async def settle():
    for _ in range(3):
        await asyncio.sleep(0)


class Socket:
    """Stands in for a connection's transport and its tracker."""

    def __init__(self):
        self.written, self.is_closed, self.is_reading = bytearray(), False, True
        self.is_half_closed = False
        self.undelivered_bytes = 0

    def write(self, data):
        assert not self.is_half_closed
        self.written += data

    def write_eof(self):
        self.is_half_closed = True

    def close(self):
        self.is_closed = True

    def is_closing(self):
        return self.is_closed

    def pause_reading(self):
        self.is_reading = False

    def resume_reading(self):
        self.is_reading = True

    def get_write_buffer_size(self):
        return self.undelivered_bytes

    def get_extra_info(self, _name):
        return self

    def fileno(self):
        return -1

    def ignore(self, *_):
        pass

    abort = close
    add = remove = ignore


class Echo(Rpc):
    is_unary = False

    def refuse(self, finding):
        self.context.refusals.append(finding)
        super().refuse(finding)

    def closed(self, why):
        self.context.open_calls.remove(self)
        super().closed(why)

    def _accept(self, message, reservation):
        if reservation is not None:
            reservation.release()
        self.outbox.put([messages.unpacked(message, self.context.settings)])

    def _input_ended(self):
        self.end(status.OK)

    def _abandon(self, why, code):
        self.context.abandoned.append(why)


def connect(socket, settings=SETTINGS, keepalive=None):
    """Returns the connection, and what its calls share."""
    context = SimpleNamespace(
        settings=settings,
        budget=Budget(settings, ()),
        errors=ErrorFormat(),
        open_calls=set(),
        refusals=[],
        reports=[],
        abandoned=[],
    )

    def serve(_connection, stream, metadata):
        context.open_calls.add(call := Echo(context, stream, metadata))
        return call

    limits = settings.connection_limits
    policy = keepalive or KeepalivePolicy()
    connection = Http2Connection(socket, limits, policy, serve, context.reports.append)
    connection.connection_made(socket)
    return connection, context


async def feed(socket, connection, data, piece_bytes):
    for at in range(0, len(data), piece_bytes):
        if not socket.is_closed:
            connection.data_received(data[at : at + piece_bytes])
            await asyncio.sleep(0)
        while not (socket.is_reading or socket.is_closed):
            await asyncio.sleep(0)
    await settle()


def http2_framing(data):
    """The first byte gives the size of the pieces. The rest follows a client's preface."""

    async def converse():
        connection, context = connect(socket)
        await feed(socket, connection, PREFACE + data[1:], 1 + sum(data[:1]) ** 2)
        if len(data) % 2:
            connection.close_when_idle()
        for secs in (0, 2, 100):
            connection.drop_if_stuck(connection.active_at + secs, 60)
            await settle()
        connection.connection_lost(None)
        await settle()
        return context

    socket = Socket()
    context = run(converse())
    assert (context.budget.in_flight.total, context.open_calls) == (0, set())
    assert "internal_error" not in [finding.code for finding in context.refusals]
    frames, rest = cut_frames(bytes(socket.written))
    assert isinstance(frames[0], wire.SettingsFrame) and not rest
    decoder, begun, ended = hpack.Decoder(), set(), set()
    for frame in frames:
        if isinstance(frame, wire.HeadersFrame):
            has_status = decoder.decode(frame.data)[0][0] == ":status"
            assert has_status == (frame.stream_id not in begun)
            begun.add(frame.stream_id)
        if isinstance(frame, (wire.HeadersFrame, wire.DataFrame)):
            assert frame.stream_id in begun and frame.stream_id not in ended
        if isinstance(frame, wire.RstStreamFrame) or "END_STREAM" in frame.flags:
            ended.add(frame.stream_id)


def _seeds():
    encoder = hpack.Encoder()
    fields = [*REQUEST_FIELDS, ("grpc-timeout", "9S"), ("grpc-encoding", "gzip")]
    first, again = encoder.encode(fields), encoder.encode(fields)
    small = [
        wire.SettingsFrame(settings={1: 0, 4: 3, 5: 20_000}),
        wire.HeadersFrame(1, first[:4], flags=["PADDED", "PRIORITY"], pad_length=2),
        wire.ContinuationFrame(1, first[4:], flags=["END_HEADERS"]),
        wire.DataFrame(1, prefixed(b"one") + prefixed(b"two")[:6], flags=["PADDED"], pad_length=1),
        wire.HeadersFrame(3, again, flags=["END_HEADERS"]),
        wire.DataFrame(3, prefixed(gzip.compress(b"three", mtime=0), True)),
        wire.PingFrame(opaque_data=b"12345678"),
        wire.WindowUpdateFrame(1, 50),
        wire.DataFrame(1, b"wo", flags=["END_STREAM"]),
        wire.WindowUpdateFrame(0, 50),
        wire.RstStreamFrame(3, 8),
    ]
    large = [
        wire.SettingsFrame(),
        wire.SettingsFrame(flags=["ACK"]),
        wire.HeadersFrame(1, first, flags=["END_HEADERS"]),
    ]
    large += [wire.DataFrame(1, prefixed(bytes(7000))[:6500])]
    large += [wire.HeadersFrame(3, again, flags=["END_HEADERS"])]
    large += [wire.DataFrame(3, prefixed(bytes(7000))[:4200])]
    return [b"\x09" + b"".join(frame.serialize() for frame in each) for each in (small, large)]


HTTP2_SEEDS = _seeds()
