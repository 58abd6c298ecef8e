"""A connection's open streams, from their headers until both sides have finished with them."""

from collections.abc import Callable
from time import monotonic

from .session import ErrorCode, Http2Session
from .streams import Http2Stream, StreamReceiver
from .writer import FrameWriter

_MAX_HEADER_BYTES = 32 << 20  # This bounds the headers of all open streams together.
_LINGER_SECS = 1.0


class Multiplexer:
    """Passes the session's events to each stream's receiver, which `serve` creates.

    A stream that is answered while its request is still arriving lingers: the rest of the request
    is discarded for a moment, and only then is the stream reset. A proxy such as haproxy may drop
    an answer that a reset follows at once.
    """

    def __init__(
        self,
        session: Http2Session,
        writer: FrameWriter,
        serve: Callable[[Http2Stream, dict[bytes, bytes]], StreamReceiver],
    ) -> None:
        self.is_accepting = True
        self.last_served_id = 0
        self.next_id = 1
        self.wake = writer.wake
        self._session = session
        self._writer = writer
        self._serve = serve
        self._streams: dict[int, Http2Stream] = {}
        self._lingering_since: dict[int, float] = {}
        self._header_bytes = 0
        self._has_new_settings = False

    @property
    def is_idle(self) -> bool:
        return not self._streams

    @property
    def is_finished(self) -> bool:
        """Whether no stream is accepted any more, and both sides have ended every stream.

        A lingering stream counts, because a gRPC client discards an answer that it has not yet
        read if the socket closes before it has ended its own side of the stream.
        """
        return not (self.is_accepting or self._streams or self._lingering_since)

    @property
    def sent_bytes(self) -> int:
        """The bytes of response bodies that the connection has written so far."""
        return self._writer.data_bytes

    def set_receive_window(self, stream: Http2Stream, size: int) -> None:
        if stream.is_receiving:
            stream.receive_window = size
            self._session.set_receive_window(stream.id, size)
            if size:
                self._writer.flush_soon()

    def reset(self, stream: Http2Stream, code: ErrorCode, why: str) -> None:
        self._send_reset(stream.id, code)
        self._close(stream, why)

    def on_request(
        self, stream_id: int, headers: dict[bytes, bytes], header_bytes: int, is_last: bool
    ) -> None:
        self.next_id = stream_id + 2
        if not self.is_accepting or self._header_bytes > _MAX_HEADER_BYTES:
            self._send_reset(stream_id, ErrorCode.REFUSED_STREAM)
            return
        stream = Http2Stream(stream_id, self, header_bytes, not is_last)
        self._streams[stream_id], self.last_served_id = stream, stream_id
        self._header_bytes += header_bytes
        stream.receiver = self._serve(stream, headers)
        if is_last:
            stream.receiver.received(b"", True)

    def on_data(self, stream_id: int, data: bytes, is_last: bool) -> None:
        if (stream := self._streams.get(stream_id)) and stream.receiver is not None:
            stream.is_receiving = not is_last
            stream.receiver.received(data, is_last)

    def on_stream_closed(self, stream_id: int, why: str) -> None:
        if stream := self._streams.get(stream_id):
            self._close(stream, why)
        elif stream_id >= self.next_id:  # The library refused it before it became a request.
            self.next_id = stream_id + 2
        elif self._lingering_since:
            self._lingering_since.pop(stream_id, None)

    def on_window_update(self, stream_id: int) -> None:
        if not stream_id:
            self._writer.wake_starved()
        elif (stream := self._streams.get(stream_id)) and (stream.unsent_bytes or stream.trailers):
            self.wake(stream)

    def on_settings(self) -> None:
        self._has_new_settings = True

    def on_written(self, served: list[Http2Stream]) -> None:
        """Tell the receivers of the streams that had a part in a write."""
        for stream in served:
            if stream.receiver is None:
                continue
            if not stream.is_answered:
                stream.receiver.sent()
                continue
            if stream.is_receiving:
                self._lingering_since[stream.id] = monotonic()
                stream.expect(0)
            self._close(stream, "")
        # Settings may widen every stream's window. They are acknowledged in a write, so looking
        # here costs one pass over the streams for a whole flood of them.
        if self._has_new_settings:
            self._has_new_settings = False
            for stream in self._streams.values():
                if stream.unsent_bytes or stream.trailers:
                    self.wake(stream)

    def check(self, now: float, limit_secs: float) -> None:
        """Apply the time limits to every stream."""
        for stream in list(self._streams.values()):
            if stream.receiver is not None:
                stream.receiver.check(now, limit_secs)
        for stream_id, since in list(self._lingering_since.items()):
            if now - since > _LINGER_SECS:
                del self._lingering_since[stream_id]
                self._send_reset(stream_id, ErrorCode.NO_ERROR)
        self._writer.forget_closed()

    def close_all(self, why: str) -> None:
        self.is_accepting = False
        for stream in list(self._streams.values()):
            self._close(stream, why)

    def detach(self) -> None:
        """Break the reference cycle with the connection, so that both are freed at once."""
        del self._serve

    def _send_reset(self, stream_id: int, code: ErrorCode) -> None:
        self._session.reset(stream_id, code)
        self._writer.flush_soon()

    def _close(self, stream: Http2Stream, why: str) -> None:
        receiver, stream.receiver = stream.receiver, None
        if receiver is not None:
            del self._streams[stream.id]
            self._header_bytes -= stream.header_bytes
            stream.pieces.clear()
            receiver.closed(why)
