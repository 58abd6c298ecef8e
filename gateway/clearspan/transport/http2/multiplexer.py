"""A connection's streams, and what each of the client's frames does to them."""

import asyncio
from collections.abc import Callable, Iterable

from . import frames
from .frames import ACK, END_STREAM, LARGEST, NUMBER, PeerError, Reason, frame
from .headers import Head, HeadReader
from .shutdown import GracefulShutdown
from .streams import Piece, Receiver, Stream
from .writer import Writer

MAX_STREAMS = 10_000  # a client holds further calls back by itself
MAX_FRAME_BYTES = 64 << 10
_MAX_HEAD_BYTES = 32 << 20  # of all the streams together
_WINDOW_BYTES = 1 << 20
_SETTINGS = {
    frames.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
    frames.INITIAL_WINDOW_SIZE: _WINDOW_BYTES,
    frames.MAX_FRAME_SIZE: MAX_FRAME_BYTES,
}


class Multiplexer:
    def __init__(
        self,
        transport: asyncio.Transport,
        max_block_bytes: int,
        serve: Callable[[Stream, Head], Receiver],
    ) -> None:
        self.writer = Writer(transport, self._on_answered)
        self.serves_once = False
        self.last_served_id = 0
        self._serve = serve
        self._heads = HeadReader(max_block_bytes)
        self._streams: dict[int, Stream] = {}
        self._last_id = self._head_bytes = self._received_bytes = 0
        self._their_window_bytes = frames.DEFAULT_WINDOW_BYTES
        self._goodbye: GracefulShutdown | None = None

    @property
    def is_idle(self) -> bool:
        return not self._streams

    def greet(self) -> None:
        settings = b"".join(frames.SETTING.pack(*pair) for pair in _SETTINGS.items())
        self.writer.control(frame(frames.SETTINGS, 0, 0, settings))
        # The streams' windows and the byte budget are the limits, so this one is wide open.
        self.writer.control(frames.window_update(0, LARGEST - frames.DEFAULT_WINDOW_BYTES))

    def send(self, stream: Stream, pieces: Iterable[Piece] = ()) -> None:
        """Also sends the stream's headers and trailers, if it has been given any."""
        for piece in pieces:
            if piece:
                stream.pieces.append(piece)
                stream.unsent_bytes += len(piece)
        self.writer.wake(stream)

    def expect(self, stream: Stream, size: int) -> None:
        """Let the client send at least so many more bytes. Until this is called, it runs dry."""
        if stream.is_receiving and stream.receive_window < size + _WINDOW_BYTES // 2:
            wanted = min(LARGEST, size + _WINDOW_BYTES)
            if more := wanted - stream.receive_window:
                self.writer.control(frames.window_update(stream.id, more))
                stream.receive_window = wanted

    def reset(self, stream: Stream, reason: Reason, why: str) -> None:
        self.writer.control(frames.reset(stream.id, reason))
        self._close(stream, why)

    def leave(self) -> None:
        """Close the connection once it has no streams."""
        self._goodbye = self._goodbye or GracefulShutdown(self.writer)

    def on_pong(self, payload: bytes) -> None:
        if self._goodbye is not None:
            self._goodbye.answered(payload, self.last_served_id, self.is_idle)

    def check(self, now: float, limit_secs: float) -> None:
        for stream in list(self._streams.values()):
            if stream.receiver is not None:
                stream.receiver.check(now, limit_secs)
        self.writer.forget_closed()
        if self._goodbye is not None and (ping := self._goodbye.overdue_ping(now, limit_secs)):
            self.on_pong(ping)

    def close_all(self, why: str) -> None:
        for stream in list(self._streams.values()):
            self._close(stream, why)

    def detach(self) -> None:
        """The socket has closed. What this refers to refers back to it."""
        self.writer.detach()
        del self._serve

    def _on_headers(self, flags: int, stream_id: int, block: bytes) -> None:
        head = self._heads.read(block)  # even if it is not wanted, since it may change the table
        if not stream_id % 2:
            raise PeerError("a client's streams have odd numbers")
        if stream_id <= self._last_id:  # trailers, which mean nothing to gRPC
            self._on_data(flags & END_STREAM, stream_id, b"")
            return
        self._last_id = stream_id
        is_full = len(self._streams) >= MAX_STREAMS or self._head_bytes > _MAX_HEAD_BYTES
        if is_full or (self._goodbye is not None and self._goodbye.is_final):
            self.writer.control(frames.reset(stream_id, Reason.REFUSED_STREAM))
            return
        is_receiving = not flags & END_STREAM
        stream = Stream(stream_id, self._their_window_bytes, _WINDOW_BYTES, is_receiving, head.size)
        self._streams[stream_id], self.last_served_id = stream, stream_id
        self._head_bytes += head.size
        stream.receiver = self._serve(stream, head)
        if not is_receiving:
            stream.receiver.received(b"", True)
        if self.serves_once:
            self.leave()

    def _on_data(self, flags: int, stream_id: int, payload: bytes) -> None:
        self._received_bytes += len(payload)
        if self._received_bytes > LARGEST // 2:
            self.writer.control(frames.window_update(0, self._received_bytes))
            self._received_bytes = 0
        data = frames.content(frames.DATA, flags, payload)
        stream = self._find(stream_id)
        if stream is None or stream.receiver is None:
            return
        stream.receive_window -= len(payload)
        if not stream.is_receiving:
            self.reset(stream, Reason.STREAM_CLOSED, "the client sent data after its end")
        elif stream.receive_window < 0:
            self.reset(stream, Reason.FLOW_CONTROL_ERROR, "the client ignored flow control")
        else:
            stream.is_receiving = not flags & END_STREAM
            stream.receiver.received(data, not stream.is_receiving)

    def _on_reset(self, _flags: int, stream_id: int, _payload: bytes) -> None:
        if stream := self._find(stream_id):
            self._close(stream, "the client cancelled it")

    def _on_window_update(self, _flags: int, stream_id: int, payload: bytes) -> None:
        size = NUMBER.unpack(payload)[0] & LARGEST
        if not size:
            raise PeerError("a window was widened by nothing")
        if not stream_id:
            self.writer.widen(size)
        elif (stream := self._find(stream_id)) and not self._widen(stream, size):
            self.reset(stream, Reason.FLOW_CONTROL_ERROR, "the client overflowed its window")

    def _on_settings(self, flags: int, _stream_id: int, payload: bytes) -> None:
        if flags & ACK:
            if payload:
                raise PeerError("an acknowledgement cannot hold settings", Reason.FRAME_SIZE_ERROR)
            return
        given, writer = frames.read_settings(payload), self.writer
        if frames.HEADER_TABLE_SIZE in given:
            writer.acknowledge_table_size()
        writer.max_frame_bytes = given.get(frames.MAX_FRAME_SIZE, writer.max_frame_bytes)
        window_bytes = given.get(frames.INITIAL_WINDOW_SIZE, self._their_window_bytes)
        change, self._their_window_bytes = window_bytes - self._their_window_bytes, window_bytes
        for stream in self._streams.values() if change else ():
            if not self._widen(stream, change):
                raise PeerError("a stream's window overflowed", Reason.FLOW_CONTROL_ERROR)
        writer.control(frame(frames.SETTINGS, ACK, 0, b""))

    def _on_misplaced(self, _flags: int, _stream_id: int, _payload: bytes) -> None:
        raise PeerError("a client cannot push, or continue a header block that it has not begun")

    def _find(self, stream_id: int) -> Stream | None:
        """None for one that is closed: its frames may have crossed our end of it."""
        if stream_id > self._last_id or not stream_id % 2:
            raise PeerError(f"stream {stream_id} has not been opened")
        return self._streams.get(stream_id)

    def _widen(self, stream: Stream, size: int) -> bool:
        """False if the window overflows."""
        stream.send_window += size
        if stream.unsent_bytes:
            self.writer.wake(stream)
        return stream.send_window <= LARGEST

    def _on_answered(self, stream: Stream) -> None:
        if stream.is_receiving:  # the rest of the request is not needed
            self.reset(stream, Reason.NO_ERROR, "")
        else:
            self._close(stream, "")

    def _close(self, stream: Stream, why: str) -> None:
        receiver, stream.receiver = stream.receiver, None
        if receiver is not None:
            del self._streams[stream.id]
            self._head_bytes -= stream.head_bytes
            stream.pieces.clear()
            receiver.closed(why)
            if self._goodbye is not None and self.is_idle:
                self._goodbye.calls_ended()


# PRIORITY is only advice, and after GOAWAY a client closes the connection by itself.
FRAME_HANDLERS: dict[int, Callable[[Multiplexer, int, int, bytes], None]] = {
    frames.DATA: Multiplexer._on_data,
    frames.HEADERS: Multiplexer._on_headers,
    frames.RST_STREAM: Multiplexer._on_reset,
    frames.SETTINGS: Multiplexer._on_settings,
    frames.WINDOW_UPDATE: Multiplexer._on_window_update,
    frames.PUSH_PROMISE: Multiplexer._on_misplaced,
    frames.CONTINUATION: Multiplexer._on_misplaced,
}
