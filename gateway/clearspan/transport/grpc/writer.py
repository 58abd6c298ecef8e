"""What a gRPC call sends: its headers, its messages and its trailers, in that order."""

import asyncio
import gzip
from collections import deque

from ...tasks import start_task
from ..http2.session import ErrorCode, HeaderFields
from ..http2.streams import Http2Stream, Piece
from .reader import PREFIX

_CONTENT = (
    (b"content-type", b"application/grpc"),
    (b"grpc-accept-encoding", b"identity,deflate,gzip"),
)
RESPONSE_HEADERS: HeaderFields = ((b":status", b"200"), *_CONTENT)
_GZIP_HEADERS = (*RESPONSE_HEADERS, (b"grpc-encoding", b"gzip"))
# Any other HTTP/2 client would take 200 for a success.
NOT_GRPC_HEADERS = ((b":status", b"415"), *_CONTENT)
NOT_POST_HEADERS = ((b":status", b"405"), (b"allow", b"POST"), *_CONTENT)
_OFF_LOOP_BYTES = 16 << 10
_GRPC_SUBTYPES = (b"application/grpc+", b"application/grpc;")


def is_grpc_content(content_type: bytes) -> bool:
    """Say whether a request with this content type can read a gRPC response."""
    return content_type == b"application/grpc" or content_type.startswith(_GRPC_SUBTYPES)


class Outbox:
    """Frames a call's messages for its stream, and counts those that have been written."""

    __slots__ = ("_message_ends", "_queued_bytes", "_stream", "headers")

    def __init__(self, stream: Http2Stream) -> None:
        self.headers = RESPONSE_HEADERS
        self._stream = stream
        self._queued_bytes = 0
        self._message_ends: deque[int] = deque()  # These are offsets in the response's body.

    def open(self) -> None:
        """Send the headers now. Otherwise they go with the first message, or with the trailers."""
        self._stream.begin_response(self.headers)
        self._stream.send(())

    def put(self, parts: list[Piece]) -> None:
        """Send the message that the parts make up."""
        self._queue(parts, is_compressed=False)

    def end(self, trailers: HeaderFields) -> None:
        self._stream.end(trailers if self._stream.has_body else self.headers + trailers)

    def discard(self) -> None:
        """Drop the messages that are not yet on the stream, because it has closed."""

    def count_gone(self) -> int:
        """Return how many messages have been written in full since the last call."""
        ends, count = self._message_ends, len(self._message_ends)
        gone_bytes = self._queued_bytes - self._stream.unsent_bytes
        while ends and ends[0] <= gone_bytes:
            ends.popleft()
        return count - len(ends)

    def _queue(self, parts: list[Piece], *, is_compressed: bool) -> None:
        size = sum(map(len, parts))
        if not self._stream.has_body:
            self._stream.begin_response(self.headers)
        self._stream.send((PREFIX.pack(is_compressed, size), *parts))
        self._queued_bytes += PREFIX.size + size
        self._message_ends.append(self._queued_bytes)


class GzipOutbox(Outbox):
    """Compresses each message. A large one goes to a thread, and what follows it waits."""

    __slots__ = ("_level", "_task", "_trailers", "_waiting")

    def __init__(self, stream: Http2Stream, level: int) -> None:
        super().__init__(stream)
        self.headers = _GZIP_HEADERS
        self._level = level
        self._waiting: deque[list[Piece]] = deque()
        self._trailers: HeaderFields = ()
        self._task: asyncio.Task[None] | None = None

    def put(self, parts: list[Piece]) -> None:
        if self._task is None and not _is_large(parts):
            self._queue(self._compress(parts), is_compressed=True)
            return
        self._waiting.append(parts)
        self._task = self._task or start_task(self._catch_up())

    def end(self, trailers: HeaderFields) -> None:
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
            self._stream.reset(ErrorCode.INTERNAL_ERROR, "compression failed")
            raise
        self._task = None
        if self._trailers:
            super().end(self._trailers)

    def _compress(self, parts: list[Piece]) -> list[Piece]:
        return [gzip.compress(b"".join(parts), self._level, mtime=0)]


def _is_large(parts: list[Piece]) -> bool:
    return sum(map(len, parts)) > _OFF_LOOP_BYTES
