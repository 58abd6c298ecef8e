"""Lets a connection's streams take turns at the socket, as far as flow control allows.

The library is handed only what it can send at once. So a response stays in its stream, uncopied,
until the client has room for it, and `unsent_bytes` says exactly how far behind the client is.
"""

import asyncio
from collections import deque
from collections.abc import Callable

from .session import Http2Session
from .streams import Http2Stream, Piece

# The most bytes sent before yielding, so that a large response cannot starve other streams, or
# other connections.
_TURN_BYTES = 512 << 10
_MAX_UNREAD_CONTROL_BYTES = 1 << 20


class FrameWriter:
    """Gathers all that is sent in one turn of the event loop into one write.

    After each write, `on_written` is called with the streams that had a part in it.
    """

    def __init__(
        self,
        transport: asyncio.Transport,
        session: Http2Session,
        on_written: Callable[[list[Http2Stream]], None],
    ) -> None:
        self._transport = transport
        self._session = session
        self._on_written: Callable[[list[Http2Stream]], None] | None = on_written
        self._loop = asyncio.get_running_loop()
        self._ready: deque[Http2Stream] = deque()
        self._starved: deque[Http2Stream] = deque()  # These wait for the connection's window.
        self._window = self._bytes_since_pause = 0
        self._is_due = self._is_paused = False
        self.stream_writes = self.data_bytes = 0

    @property
    def is_backed_up(self) -> bool:
        """Whether the client keeps asking for acknowledgements, and reads none of them."""
        return self._bytes_since_pause > _MAX_UNREAD_CONTROL_BYTES

    def wake(self, stream: Http2Stream) -> None:
        """Give a turn to a stream that has more to send, or more room."""
        if not stream.is_queued:
            stream.is_queued = True
            self._ready.append(stream)
            self.flush_soon()

    def wake_starved(self) -> None:
        """Go on with the streams that waited for the connection's window, which has grown."""
        if self._starved:
            self.flush_soon()

    def forget_closed(self) -> None:
        """Drop closed streams, which would otherwise stay for as long as their line is stalled."""
        for line in (self._ready, self._starved):
            waiting = [stream for stream in line if stream.receiver is not None]
            line.clear()
            line += waiting

    def set_paused(self, is_paused: bool) -> None:
        """While the socket's buffer is full, only control frames are written."""
        self._is_paused, self._bytes_since_pause = is_paused, 0
        self.flush_soon()

    def stop(self) -> None:
        """Write nothing more, and break the reference cycle with the connection."""
        self._on_written = None
        self._ready.clear()
        self._starved.clear()

    def flush_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._loop.call_soon(self.flush)

    def flush(self) -> None:
        self._is_due = False
        if (on_written := self._on_written) is None or self._transport.is_closing():
            return
        served = [] if self._is_paused else self._take_turns()
        if output := self._session.take_output():
            if self._is_paused:
                self._bytes_since_pause += len(output)
            self._transport.write(output)
        # A byte that was kept for trailers is free again.
        if self._starved and not self._is_paused and self._session.send_window(0) > 0:
            self.flush_soon()
        self.stream_writes += len(served)
        on_written(served)

    def _take_turns(self) -> list[Http2Stream]:
        """Hand the session one write's worth. Returns the streams that sent something."""
        served, stop_at = [], self.data_bytes + _TURN_BYTES
        self._window = self._session.send_window(0)
        while line := (self._starved if self._starved and self._window else self._ready):
            if self.data_bytes >= stop_at:
                self.flush_soon()
                break
            stream = line.popleft()
            stream.is_queued = False
            if stream.receiver is not None and self._take_turn(stream):
                served.append(stream)
        return served

    def _take_turn(self, stream: Http2Stream) -> bool:
        """Hand the session what the stream may send now. Returns whether there was anything."""
        session = self._session
        if not stream.has_body:
            session.send_without_body(stream.id, stream.trailers)
            stream.is_answered = True
            return True
        stream_window = session.send_window(stream.id)
        room = stream_window if stream_window < self._window else self._window
        if stream.unsent_bytes <= room and stream.unsent_bytes <= _TURN_BYTES:
            data = b"".join(stream.pieces)
            stream.pieces.clear()
        else:  # A stream's window is negative if the client's settings have shrunk it.
            data = _take_bytes(stream.pieces, max(0, min(room, _TURN_BYTES)))
        size = len(data)
        stream.unsent_bytes -= size
        self.data_bytes += size
        self._window -= size
        if stream.trailers and room > 0 and not stream.unsent_bytes:
            stream.is_answered = True
            # The library sends trailers only while both windows are open, so one byte is kept
            # from the streams that come later in this write.
            if not size:
                self._window -= 1
        elif (stream.unsent_bytes or stream.trailers) and stream_window > size:
            stream.is_queued = True
            (self._ready if self._window else self._starved).append(stream)
        headers, stream.headers = stream.headers, ()
        session.send(stream.id, headers, data, stream.trailers if stream.is_answered else ())
        return bool(size or headers or stream.is_answered)


def _take_bytes(pieces: deque[Piece], size: int) -> bytes:
    """Remove the first `size` bytes from the pieces, copying no more than those."""
    taken = []
    while size:
        piece = pieces.popleft()
        if len(piece) > size:
            view = memoryview(piece)
            piece = view[:size]
            pieces.appendleft(view[size:])
        taken.append(piece)
        size -= len(piece)
    return b"".join(taken)
