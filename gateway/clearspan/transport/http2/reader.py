"""Cuts the bytes that a client sends into frames."""

from collections.abc import Iterator
from time import monotonic

from . import frames
from .frames import CONTINUATION, END_HEADERS, HEAD, HEADERS, LARGEST, PeerError, Reason
from .headers import far_too_large

Frame = tuple[int, int, int, bytes]  # type, flags, stream and payload

_FIXED_SIZES = {
    frames.PRIORITY: frames.PRIORITY_BYTES,
    frames.RST_STREAM: 4,
    frames.PING: 8,
    frames.WINDOW_UPDATE: 4,
}
_OF_CONNECTION = (frames.SETTINGS, frames.PING, frames.GOAWAY)
_OF_STREAM = (frames.DATA, HEADERS, frames.PRIORITY, frames.RST_STREAM, CONTINUATION)


class FrameReader:
    """Takes a byte stream in pieces of any size, and gives the frames that are whole.

    A header block comes as one HEADERS frame, with its continuations and without its padding.
    """

    def __init__(self, max_frame_bytes: int, max_block_bytes: int) -> None:
        self._max_frame_bytes = max_frame_bytes
        self._max_block_bytes = max_block_bytes
        self._pending = bytearray()
        self._needed = 0
        self.block: _Block | None = None

    def feed(self, data: bytes) -> Iterator[Frame]:
        """Read it to its end before feeding more. Raises PeerError."""
        if self._pending:
            self._pending += data
            if len(self._pending) < self._needed:
                return
            data, self._pending = bytes(self._pending), bytearray()
        offset, size = 0, len(data)
        while (stop := offset + HEAD.size) <= size:
            first, flags, stream = HEAD.unpack_from(data, offset)
            kind, length, stream = first & 0xFF, first >> 8, stream & LARGEST
            if length > self._max_frame_bytes or length != _FIXED_SIZES.get(kind, length):
                problem = f"a frame of type {kind} cannot have {length} bytes"
                raise PeerError(problem, Reason.FRAME_SIZE_ERROR)
            if kind in (_OF_CONNECTION if stream else _OF_STREAM):
                raise PeerError(f"a frame of type {kind} cannot be on stream {stream}")
            start, stop = stop, stop + length
            if stop > size:
                break
            payload, offset = data[start:stop], stop
            if block := self.block:
                block.extend(kind, stream, payload)
                if flags & END_HEADERS:
                    self.block = None
                    yield HEADERS, block.flags, stream, bytes(block.data)
            elif kind != HEADERS:
                yield kind, flags, stream, payload
            elif flags & END_HEADERS:
                yield kind, flags, stream, frames.content(kind, flags, payload)
            else:
                self.block = _Block(flags, stream, self._max_block_bytes)
                self.block.extend(CONTINUATION, stream, frames.content(kind, flags, payload))
        if offset < size:
            self._pending += data[offset:]
            self._needed = stop - offset


class _Block:
    """A header block that has not all arrived."""

    def __init__(self, flags: int, stream: int, max_bytes: int) -> None:
        self.flags = flags
        self.data = bytearray()
        self.began_at = monotonic()
        self._stream = stream
        self._room = max_bytes

    def extend(self, kind: int, stream: int, payload: bytes) -> None:
        if (kind, stream) != (CONTINUATION, self._stream):
            raise PeerError("a header block was interrupted")
        self._room -= HEAD.size + len(payload)  # so that empty frames run out too
        if self._room < 0:
            raise far_too_large()
        self.data += payload
