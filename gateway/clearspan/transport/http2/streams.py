"""One request and its answer."""

from collections import deque
from typing import Protocol

from msgspec import Struct, field

Piece = bytes | memoryview


class Receiver(Protocol):
    """Serves a stream. It hears nothing more once `closed` has been called."""

    def received(self, data: bytes, is_last: bool) -> None: ...

    def sent(self) -> None:
        """Some of the stream's data has left."""

    def closed(self, why: str) -> None:
        """`why` is empty if the whole answer has left."""

    def check(self, now: float, limit_secs: float) -> None:
        """Called now and then, to give up on a client that has stopped sending or reading."""


class Stream(Struct, eq=False):
    id: int
    send_window: int
    receive_window: int
    is_receiving: bool
    head_bytes: int = 0
    receiver: Receiver | None = None  # None again once it is closed
    # What waits to be sent, in this order. The trailers end the stream.
    headers: bytes = b""
    pieces: deque[Piece] = field(default_factory=deque)
    trailers: bytes = b""
    unsent_bytes: int = 0
    is_queued: bool = False
    is_finished: bool = False  # the trailers have been sent
