"""Closes a connection without losing a call that is on its way, or an answer.

The first GOAWAY only warns the client, and a ping follows it. The ping's acknowledgement shows that
the client has read the warning, so the second GOAWAY can name the last call to be served. Once that
call is over, the server closes its half of the socket and waits for the client to close the other.
"""

import asyncio
from contextlib import suppress
from time import monotonic

from ..send_queue import undelivered_bytes
from .multiplexer import Multiplexer
from .session import Http2Session

_PING_PAYLOAD = b"warned??"
_REPLY_SECS = 1.0  # The wait is short, because some clients read nothing between their calls.


class GracefulShutdown:
    """Sends the two GOAWAY frames. After the second, the multiplexer accepts no more streams."""

    def __init__(self, session: Http2Session, streams: Multiplexer) -> None:
        self._session = session
        self._streams = streams
        self._warned_at = monotonic()
        self._has_pinged = False
        session.send_shutdown_notice()

    def on_written(self) -> bool:
        """Queue the ping once the warning has left, and return whether it was queued now."""
        # The library would put a ping ahead of a GOAWAY that waits in its queue.
        is_due, self._has_pinged = not self._has_pinged, True
        if is_due:
            self._session.ping(_PING_PAYLOAD)
        return is_due

    def on_ping_ack(self, payload: bytes) -> None:
        if payload == _PING_PAYLOAD:
            self._stop_accepting()

    def check(self, now: float) -> None:
        """Go on without the ping's acknowledgement if it is overdue."""
        if now - self._warned_at > _REPLY_SECS:
            self._stop_accepting()

    def _stop_accepting(self) -> None:
        if self._streams.is_accepting:
            self._streams.is_accepting = False
            self._session.send_goaway(self._streams.last_served_id)


class LingeringClose:
    """Half-closes a socket, and says when to stop waiting for the client to close it.

    A socket that is fully closed answers the client's next byte with a TCP reset, which destroys
    whatever the client has not yet received.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._undelivered_bytes, self._progress_at = 0, monotonic()
        if not transport.is_closing():
            transport.resume_reading()
            with suppress(OSError):  # The client may have reset the connection already.
                transport.write_eof()

    def is_overdue(self, now: float, limit_secs: float) -> bool:
        """Whether the client has stopped reading, or has had everything for a while."""
        undelivered = undelivered_bytes(self._transport)
        if undelivered != self._undelivered_bytes:
            self._undelivered_bytes, self._progress_at = undelivered, now
        return now - self._progress_at > (limit_secs if undelivered else _REPLY_SECS)
