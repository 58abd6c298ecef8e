"""What a gRPC call sends: its headers, its messages and its trailers, in that order."""

import asyncio
import gzip
from collections import deque

from ...tasks import start_task
from ..http2.frames import Reason
from ..http2.headers import field
from ..http2.multiplexer import Multiplexer
from ..http2.streams import Piece, Stream
from .reader import PREFIX

_CONTENT = field(b"content-type", b"application/grpc") + field(
    b"grpc-accept-encoding", b"identity,deflate,gzip"
)
_HEADERS = field(b":status", b"200") + _CONTENT
_GZIP_HEADERS = _HEADERS + field(b"grpc-encoding", b"gzip")
# Any other HTTP/2 client would take 200 for a success.
NOT_GRPC_HEADERS = field(b":status", b"415") + _CONTENT
_OFF_LOOP_BYTES = 16 << 10


class Outbox:
    __slots__ = ("_ends", "_queued_bytes", "_stream", "_streams", "headers")

    def __init__(self, streams: Multiplexer, stream: Stream) -> None:
        self.headers = _HEADERS  # until they are sent
        self._streams = streams
        self._stream = stream
        self._queued_bytes = 0
        self._ends: deque[int] = deque()  # of each message on its way, in the stream's bytes

    def open(self) -> None:
        self._stream.headers, self.headers = self.headers, b""
        self._streams.send(self._stream)

    def put(self, parts: list[Piece]) -> None:
        self._queue(parts, is_compressed=False)

    def end(self, trailers: bytes) -> None:
        self._stream.trailers = self.headers + trailers
        self._streams.send(self._stream)

    def discard(self) -> None:
        """The stream has closed."""

    def count_gone(self) -> int:
        """The messages that have left since this was last asked."""
        ends, count = self._ends, len(self._ends)
        gone_bytes = self._queued_bytes - self._stream.unsent_bytes
        while ends and ends[0] <= gone_bytes:
            ends.popleft()
        return count - len(ends)

    def _queue(self, parts: list[Piece], *, is_compressed: bool) -> None:
        size = sum(map(len, parts))
        prefix = PREFIX.pack(is_compressed, size)
        if self.headers:
            self._stream.headers, self.headers = self.headers, b""
        self._streams.send(self._stream, (prefix, *parts))
        self._queued_bytes += PREFIX.size + size
        self._ends.append(self._queued_bytes)


class GzipOutbox(Outbox):
    """A large message is compressed on a thread, and what follows it waits."""

    __slots__ = ("_level", "_task", "_trailers", "_waiting")

    def __init__(self, streams: Multiplexer, stream: Stream, level: int) -> None:
        super().__init__(streams, stream)
        self.headers = _GZIP_HEADERS
        self._level = level
        self._waiting: deque[list[Piece]] = deque()
        self._trailers = b""
        self._task: asyncio.Task[None] | None = None

    def put(self, parts: list[Piece]) -> None:
        if self._task is None and not _is_large(parts):
            self._queue(self._compress(parts), is_compressed=True)
            return
        self._waiting.append(parts)
        self._task = self._task or start_task(self._catch_up())

    def end(self, trailers: bytes) -> None:
        if self._task is None:
            super().end(trailers)
        else:
            self._trailers = trailers

    def discard(self) -> None:
        self._waiting.clear()
        if self._task is not None:
            self._task.cancel()
            self._task = None

    async def _catch_up(self) -> None:
        try:
            while self._waiting:
                if _is_large(parts := self._waiting.popleft()):
                    parts = await asyncio.to_thread(self._compress, parts)
                else:
                    parts = self._compress(parts)
                self._queue(parts, is_compressed=True)
        except Exception:
            self._task = None
            self._streams.reset(self._stream, Reason.INTERNAL_ERROR, "compression failed")
            raise
        self._task = None
        if self._trailers:
            super().end(self._trailers)

    def _compress(self, parts: list[Piece]) -> list[Piece]:
        return [gzip.compress(b"".join(parts), self._level, mtime=0)]


def _is_large(parts: list[Piece]) -> bool:
    return sum(map(len, parts)) > _OFF_LOOP_BYTES
