"""One request and its response, as the code that serves the request sees them."""

from collections import deque
from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct, field

from .session import MAX_WINDOW_BYTES, STREAM_WINDOW_BYTES, ErrorCode, HeaderFields

Piece = bytes | memoryview


class StreamReceiver(Protocol):
    """Serves a stream. It hears nothing more once `closed` has been called."""

    def received(self, data: bytes, is_last: bool) -> None:
        """Take the next bytes of the request."""

    def sent(self) -> None:
        """Note that some of the response has been written to the socket."""

    def closed(self, why: str) -> None:
        """Release what the stream held. `why` is empty if the whole response was written."""

    def check(self, now: float, limit_secs: float) -> None:
        """Give up on a client that has stopped sending or reading. Called about once a second."""


class StreamOwner(Protocol):
    """What a stream needs from its connection."""

    @property
    def sent_bytes(self) -> int: ...
    def wake(self, stream: "Http2Stream") -> None: ...
    def set_receive_window(self, stream: "Http2Stream", size: int) -> None: ...
    def reset(self, stream: "Http2Stream", code: ErrorCode, why: str) -> None: ...


class Http2Stream(Struct, eq=False):
    """Queues a response for the connection's writer, and paces the request's data."""

    id: int
    owner: StreamOwner
    header_bytes: int
    is_receiving: bool
    receiver: StreamReceiver | None = None  # This is None again once the stream has closed.
    receive_window: int = STREAM_WINDOW_BYTES
    # These three wait to be written, in this order.
    headers: HeaderFields = ()
    pieces: deque[Piece] = field(default_factory=deque)
    trailers: HeaderFields = ()
    unsent_bytes: int = 0
    has_body: bool = False
    is_queued: bool = False  # It waits for its turn at the writer, and not for its own window.
    is_answered: bool = False  # The trailers have been written.

    def begin_response(self, headers: HeaderFields) -> None:
        """Set the headers of a response that has a body. They leave with the next `send`."""
        self.headers, self.has_body = headers, True

    def send(self, pieces: Sequence[Piece]) -> None:
        """Queue more of the response's body, if any, without copying it."""
        self.pieces.extend(pieces)
        self.unsent_bytes += sum(map(len, pieces))
        self.owner.wake(self)

    def end(self, trailers: HeaderFields) -> None:
        """End the response. If it has not begun, these fields are all of it, status included."""
        self.trailers = trailers
        if not self.is_queued:
            self.owner.wake(self)

    def reset(self, code: ErrorCode, why: str) -> None:
        """Close the stream at once, and drop what it has not sent."""
        self.owner.reset(self, code, why)

    def expect(self, size: int) -> None:
        """Let the client send, with a window wide enough for `size` bytes that are awaited."""
        window = STREAM_WINDOW_BYTES
        if size > window // 2:
            window = min(size + window // 2, MAX_WINDOW_BYTES)
        if window != self.receive_window:
            self.owner.set_receive_window(self, window)

    def hold_back(self) -> None:
        """Apply backpressure: the client gets no more credit until the next `expect`."""
        # This is repeated even if the window is 0 already, because the library widens every window
        # when the client acknowledges our settings.
        self.owner.set_receive_window(self, 0)
