"""Each part gives back what went in, however it is cut up, and is checked by another library."""

import gc
import threading
import weakref

import hpack
from hyperframe import frame as wire
from hypothesis import example, given
from hypothesis import strategies as st

from clearspan.transport.grpc.reader import Inbox
from clearspan.transport.grpc.writer import GzipOutbox
from clearspan.transport.http2 import frames
from clearspan.transport.http2.headers import HeadReader, field
from clearspan.transport.http2.multiplexer import FRAME_HANDLERS, Multiplexer
from clearspan.transport.http2.reader import FrameReader
from parsers.http2 import Socket, connect, cut_frames, feed, prefixed, run, settle

BYTES = st.binary(max_size=40)
NAMES = st.sampled_from([b":path", b"te", b"x-a", b"x-b"])
FIELDS = st.dictionaries(NAMES, st.sampled_from([b"", b"1", b"2", b"long" * 30]), max_size=3)


def pieces(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


@given(st.lists(st.tuples(st.booleans(), BYTES, st.integers(1, 40))), st.integers(1, 80))
def test_frames_come_back_from_pieces_of_any_size_with_each_block_whole(sent, size):
    written, expected = [], []
    for is_block, payload, cut in sent:
        expected.append((frames.HEADERS if is_block else frames.DATA, 5, payload))
        if is_block:
            written.append(wire.HeadersFrame(5, payload[:cut], flags=["PADDED"], pad_length=cut))
            written += [wire.ContinuationFrame(5, part) for part in pieces(payload[cut:], cut)]
            written[-1].flags.add("END_HEADERS")
        else:
            written.append(wire.DataFrame(5, payload))
    reader, data = FrameReader(100, 1000), b"".join(frame.serialize() for frame in written)
    read = [frame for piece in pieces(data, size) for frame in reader.feed(piece)]
    assert [(kind, stream, payload) for kind, _, stream, payload in read] == expected


@given(
    st.lists(st.tuples(FIELDS, st.integers(1, 3), st.sampled_from([None, None, 0, 40, 200, 4096]))),
    st.booleans(),
)
@example([({b"x-a": b"1"}, 2, 40), ({b"x-a": b"2"}, 2, None)], False)
def test_a_remembered_block_never_outlives_the_table_that_it_was_read_with(sent, huffman):
    encoder, reader = hpack.Encoder(), HeadReader(10_000)
    for fields, times, table_size in sent:
        if table_size is not None:
            encoder.header_table_size = table_size
        for _ in range(times):
            assert reader.read(encoder.encode(fields, huffman=huffman)).fields == fields


@given(st.binary(min_size=1, max_size=200), st.integers(0, 20_000))
def test_our_fields_are_read_by_another_decoder(name, size):
    assert hpack.Decoder().decode(field(name, bytes(size)), raw=True) == [(name, bytes(size))]


@given(st.lists(st.tuples(BYTES, st.booleans())), st.integers(1, 200), st.sets(st.integers(0, 9)))
def test_messages_come_back_from_pieces_of_any_size_but_for_those_dropped(sent, size, unwanted):
    inbox, taken = Inbox(40), []
    for piece in pieces(b"".join(prefixed(*message) for message in sent), size):
        inbox.add(piece)
        while message := inbox.take():
            taken.append(message)
        if inbox.missing_bytes and len(taken) in unwanted:
            inbox.drop()
            taken.append(None)
    assert inbox.is_between_messages
    for message, expected in zip(taken, sent, strict=True):
        assert message is None or (bytes(message.data), message.is_compressed) == expected


class Client:
    """Opens streams on a Multiplexer, and keeps its own account of their windows."""

    def __init__(self, count):
        self.socket, self.streams, self.ended = Socket(), {}, []
        self.server = Multiplexer(self.socket, 1000, self._serve)
        for number in range(count):
            self.tell(wire.HeadersFrame(1 + 2 * number, b"", flags=["END_HEADERS", "END_STREAM"]))
        self.initial = 65_535
        self.windows = dict.fromkeys([0, *self.streams], self.initial)
        self.data = dict.fromkeys(self.streams, b"")

    def tell(self, frame):
        data = frame.serialize()
        FRAME_HANDLERS[data[3]](self.server, data[4], frame.stream_id, data[9:])

    def widen(self, stream, size):
        self.windows[stream] += size
        self.tell(wire.WindowUpdateFrame(stream, size))

    def set_initial(self, size):
        for stream in self.streams:
            self.windows[stream] += size - self.initial
        self.initial = size
        self.tell(wire.SettingsFrame(settings={frames.INITIAL_WINDOW_SIZE: size}))

    async def read(self):
        """Until the server has no more to say."""
        await settle()
        while self.socket.written:
            found, self.socket.written = cut_frames(self.socket.written)
            for frame in found:
                self._count(frame)
            await settle()

    def _count(self, frame):
        if isinstance(frame, wire.DataFrame):
            assert frame.stream_id not in self.ended and 0 < len(frame.data) <= 16_384
            self.data[frame.stream_id] += frame.data
            for window in (0, frame.stream_id):
                self.windows[window] -= len(frame.data)
                assert self.windows[window] >= 0
        elif isinstance(frame, wire.HeadersFrame) and "END_STREAM" in frame.flags:
            self.ended.append(frame.stream_id)

    def _serve(self, stream, _head):
        self.streams[stream.id] = stream
        return self

    def ignore(self, *_):
        pass

    received = sent = closed = ignore


SIZES = st.sampled_from([1, 2, 100, 16_384, 16_385, 65_535, 600_000])
STEPS = st.sampled_from(["send", "send", "widen", "widen all", "initial", "pause", "read", "read"])


@given(st.lists(st.tuples(STEPS, st.sampled_from([1, 3, 5]), SIZES), max_size=25))
def test_the_writer_keeps_within_every_window_and_leaves_none_unused(steps):
    async def converse():
        client, is_paused = Client(3), False
        sent = dict.fromkeys(client.streams, b"")
        for number, (step, stream, size) in enumerate(steps):
            if step == "send":
                sent[stream] += (piece := bytes([number]) * size)
                client.server.send(client.streams[stream], [piece])
            elif step == "initial":
                client.set_initial(size)
            elif step == "pause":
                client.server.writer.pause(is_paused := not is_paused)
            elif step != "read":
                client.widen(stream if step == "widen" else 0, size)
            else:
                await client.read()
                waiting = [each for each in sent if sent[each] != client.data[each]]
                room = [min(client.windows[0], client.windows[each]) for each in waiting]
                assert is_paused or max(room, default=0) <= 0
        client.server.writer.pause(False)
        for stream in client.streams.values():
            stream.trailers = field(b"last", b"word")
            client.server.send(stream)
        for stream in client.windows:
            client.widen(stream, 1 << 30)
        await client.read()
        assert client.data == sent and sorted(client.ended) == [1, 3, 5] and client.server.is_idle

    run(converse())


def test_a_large_message_is_compressed_off_the_loop():
    threads = []

    class Watched(GzipOutbox):
        def _compress(self, parts):
            threads.append(threading.current_thread())
            return super()._compress(parts)

    async def converse():
        client = Client(1)
        outbox = Watched(client.server, client.streams[1], 1)
        for size in (10, 100_000, 10):
            outbox.put([bytes(size)])
        outbox.end(field(b"last", b"word"))
        while not client.ended:
            await client.read()
        assert outbox.count_gone() == 3

    run(converse())
    assert [thread is threading.main_thread() for thread in threads] == [True, False, True]


def test_a_flood_of_frames_is_read_over_several_turns_of_the_loop():
    async def converse():
        connection, _ = connect(socket := Socket())
        connection.data_received(frames.PREFACE + wire.SettingsFrame().serialize() * 40_000)
        assert not socket.is_reading
        while not socket.is_reading:
            await settle()
        await settle()
        assert socket.written.count(wire.SettingsFrame(flags=["ACK"]).serialize()) == 40_000

    run(converse())


def test_a_closed_connection_and_its_calls_are_freed_without_the_collector():
    async def converse():
        connection, gateway = connect(socket := Socket())
        head = wire.HeadersFrame(1, field(b"grpc-timeout", b"9H"), flags=["END_HEADERS"])
        body = wire.DataFrame(1, prefixed(b"whole") + prefixed(bytes(9000))[:-1])
        await feed(socket, connection, frames.PREFACE + head.serialize() + body.serialize(), 999)
        watched = [weakref.ref(o) for o in (connection, connection.streams, *gateway.open_calls)]
        socket.close()
        connection.connection_lost(None)
        return watched

    gc.disable()
    try:
        assert [each() for each in run(converse())] == [None] * 3
    finally:
        gc.enable()
