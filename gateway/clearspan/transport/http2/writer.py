"""Sends what a connection's streams have to say, as their flow control and the socket allow."""

import asyncio
import fcntl
import sys
import termios
from collections import deque
from collections.abc import Callable

from . import frames
from .frames import DATA, END_HEADERS, END_STREAM, HEADERS, PeerError, Reason, frame, frame_head
from .streams import Piece, Stream

# Of one stream before the next has its turn, and of one write before the loop has.
_TURN_BYTES = 512 << 10
_MAX_UNREAD_CONTROL_FRAMES = 50_000
_EMPTY_TABLE = b"\x20"


class Writer:
    """All that is said in one turn of the loop leaves in one write."""

    def __init__(self, transport: asyncio.Transport, ended: Callable[[Stream], None]) -> None:
        self._transport = transport
        self._ended: Callable[[Stream], None] | None = ended
        self._loop = asyncio.get_running_loop()
        self._control: list[Piece] = []
        self._ready: deque[Stream] = deque()
        self._starved: deque[Stream] = deque()  # waiting for the connection's window
        self._window = frames.DEFAULT_WINDOW_BYTES
        self._block_prefix = b""
        self._is_due = self._is_paused = False
        self.max_frame_bytes = frames.DEFAULT_FRAME_BYTES
        self.stream_writes = self.data_bytes = 0

    @property
    def is_backed_up(self) -> bool:
        return len(self._control) > _MAX_UNREAD_CONTROL_FRAMES

    def undelivered_bytes(self) -> int:
        """What has been written, and has not reached the client's machine."""
        socket = self._transport.get_extra_info("socket")
        in_kernel = fcntl.ioctl(socket.fileno(), termios.TIOCOUTQ, bytes(4))
        return self._transport.get_write_buffer_size() + int.from_bytes(in_kernel, sys.byteorder)

    def control(self, whole_frame: bytes) -> None:
        self._control.append(whole_frame)
        self._flush_soon()

    def wake(self, stream: Stream) -> None:
        """The stream has more to send, or more room."""
        if not stream.is_queued:
            stream.is_queued = True
            self._ready.append(stream)
            self._flush_soon()

    def forget_closed(self) -> None:
        """A stream that the client has reset stays in line for as long as the line stands still."""
        for line in (self._ready, self._starved):
            waiting = [stream for stream in line if stream.receiver is not None]
            line.clear()
            line += waiting

    def widen(self, size: int) -> None:
        """Raises PeerError."""
        self._window += size
        if self._window > frames.LARGEST:
            raise PeerError("the connection's window overflowed", Reason.FLOW_CONTROL_ERROR)
        if self._starved:
            self._flush_soon()

    def acknowledge_table_size(self) -> None:
        """We use no header table, but a client that shrinks it must hear that it is small."""
        self._block_prefix = _EMPTY_TABLE

    def pause(self, is_paused: bool) -> None:
        self._is_paused = is_paused
        self._flush_soon()

    def close(self, last_words: bytes = b"") -> None:
        if not self._transport.is_closing():
            self._transport.write(b"".join([*self._control, last_words]))
            self._transport.close()

    def detach(self) -> None:
        """The socket has closed. The writer and its connection refer to each other."""
        self._ended = None

    def _flush_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._is_due = False
        if self._is_paused or self._ended is None or self._transport.is_closing():
            return
        out, self._control = self._control, []
        served, size = [], 0
        while line := (self._starved if self._starved and self._window else self._ready):
            if size >= _TURN_BYTES:
                self._flush_soon()
                break
            stream = line.popleft()
            stream.is_queued = False
            if stream.receiver is not None:
                size += self._take(stream, out)
                served.append(stream)
        if out:
            self._transport.write(b"".join(out))
        self.stream_writes += len(served)
        self.data_bytes += size
        for stream in served:
            if stream.receiver is not None:
                if stream.is_finished:
                    self._ended(stream)
                else:
                    stream.receiver.sent()

    def _take(self, stream: Stream, out: list[Piece]) -> int:
        """Move what the stream may send now to `out`. Returns the bytes of its data."""
        if stream.headers:
            out.append(self._header_frame(stream, stream.headers, END_HEADERS))
            stream.headers = b""
        size = max(0, min(stream.unsent_bytes, stream.send_window, self._window, _TURN_BYTES))
        stream.unsent_bytes -= size
        stream.send_window -= size
        self._window -= size
        for start in range(0, size, self.max_frame_bytes):
            length = min(size - start, self.max_frame_bytes)
            out.append(frame_head(DATA, 0, stream.id, length))
            _move(stream.pieces, out, length)
        if not stream.unsent_bytes:
            if stream.trailers:
                out.append(self._header_frame(stream, stream.trailers, END_HEADERS | END_STREAM))
                stream.trailers, stream.is_finished = b"", True
        elif stream.send_window > 0:
            stream.is_queued = True
            (self._ready if self._window else self._starved).append(stream)
        return size

    def _header_frame(self, stream: Stream, block: bytes, flags: int) -> bytes:
        """Our blocks are all smaller than the smallest frame that a client may ask for."""
        prefix, self._block_prefix = self._block_prefix, b""
        return frame(HEADERS, flags, stream.id, prefix + block)


def _move(pieces: deque[Piece], out: list[Piece], size: int) -> None:
    while size:
        piece = pieces.popleft()
        if len(piece) > size:
            view = memoryview(piece)
            piece = view[:size]
            pieces.appendleft(view[size:])
        out.append(piece)
        size -= len(piece)
