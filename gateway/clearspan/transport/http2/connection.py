"""An HTTP/2 connection, from its preface to its end: its socket, its pings and its time limits."""

import asyncio
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import cast

from clearspan_engines.findings.finding import Finding

from ..connections import ConnectionTracker
from ..limits import ConnectionLimits
from ..refusals import malformed
from .keepalive import Keepalive, KeepalivePolicy
from .multiplexer import Multiplexer
from .session import ConnectionAbuseError, Http2Session
from .shutdown import GracefulShutdown, LingeringClose
from .streams import Http2Stream, StreamReceiver
from .writer import FrameWriter

# Creates the receiver of a new stream, given its headers. The receiver may answer at once.
Serve = Callable[["Http2Connection", Http2Stream, dict[bytes, bytes]], StreamReceiver]

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
# One read can hold thousands of calls, so it is parsed in slices, and other connections get a turn
# when it takes long. The slice also bounds the headers that are decoded before any can be refused.
_SLICE_BYTES = 16 << 10
_TURN_SECS = 0.01
_NOT_HTTP2 = (
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: text/plain\r\nconnection: close\r\n\r\n"
    b"This port speaks gRPC. HTTP has a port of its own.\n"
)


class Http2Connection(asyncio.Protocol):
    """Moves bytes between a socket and its session, and decides when the connection ends."""

    def __init__(
        self,
        tracker: ConnectionTracker,
        limits: ConnectionLimits,
        keepalive: KeepalivePolicy,
        serve: Serve,
        report: Callable[[Finding], None],
    ) -> None:
        self._tracker = tracker
        self._serve = serve
        self._report = report
        self._session = Http2Session(limits.max_header_bytes)
        self._preface_due = PREFACE
        # Any byte counts as hearing from the client, but only a whole frame counts as activity.
        self.active_at = self._heard_at = monotonic()
        self._keepalive = Keepalive(keepalive, self.active_at)
        self._arriving_headers = (0, 0.0)  # A stream's id, and when it was first seen incomplete.
        self._serves_once = False
        self._shutdown: GracefulShutdown | None = None
        self._closing: LingeringClose | None = None

    @property
    def is_idle(self) -> bool:
        return self._streams.is_idle

    def close_when_idle(self) -> None:
        if self._preface_due:
            self._transport.close()
        elif not (self._shutdown or self._closing):
            self._shutdown = GracefulShutdown(self._session, self._streams)
            self._writer.flush_soon()

    def close_after_answer(self) -> None:
        self._serves_once = True

    def abort(self) -> None:
        self._transport.abort()

    def drop_if_stuck(self, now: float, limit_secs: float) -> None:
        if self._closing:
            if self._closing.is_overdue(now, limit_secs):
                self.abort()
        elif self._preface_due or self._transport.is_closing():
            if now - self.active_at > limit_secs:
                self.abort()
        elif self._are_headers_overdue(now, limit_secs):
            self._drop("a call's metadata did not all arrive within --half-sent-secs")
        else:
            self._streams.check(now, limit_secs)
            self._keep_alive(now)
            if self._shutdown:
                self._shutdown.check(now)
                self._writer.flush_soon()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._writer = FrameWriter(self._transport, self._session, self._on_written)
        self._streams = Multiplexer(self._session, self._writer, partial(self._serve, self))
        self._tracker.add(self, transport.get_extra_info("socket").fileno())

    def connection_lost(self, exc: Exception | None) -> None:
        self._tracker.remove(self)
        self._writer.stop()
        self._streams.close_all("the client closed its connection")
        self._streams.detach()

    def pause_writing(self) -> None:
        self._writer.set_paused(True)

    def resume_writing(self) -> None:
        self._writer.set_paused(False)

    def data_received(self, data: bytes) -> None:
        if self._preface_due and not self._closing:
            data = self._read_preface(data)
        if data:
            self._read(data if len(data) <= _SLICE_BYTES else memoryview(data))

    def on_ping(self) -> None:
        if not self._keepalive.allows_ping(
            self._heard_at, self._writer.stream_writes, not self.is_idle
        ):
            raise ConnectionAbuseError("too_many_pings")  # gRPC clients know these words.

    def on_ping_ack(self, payload: bytes) -> None:
        if self._shutdown:
            self._shutdown.on_ping_ack(payload)

    def on_malformed_request(self) -> None:
        """Explain a request that the library has reset, since its client sees only a number."""
        message = "a gRPC call was reset with PROTOCOL_ERROR, because it broke a rule of HTTP/2"
        hint = (
            "look in its metadata for a value that starts or ends with a space, or for a key that "
            "only HTTP/1.1 allows: connection, keep-alive, upgrade or transfer-encoding"
        )
        self._report(malformed(message, hint).finding)

    def on_session_ended(self, problem: str) -> None:
        self._close(problem)

    def _read_preface(self, data: bytes) -> bytes:
        """Check the client's first bytes, and return what follows the preface."""
        due = self._preface_due
        if not due.startswith(data[: len(due)]):
            self._close("the client does not speak HTTP/2", _NOT_HTTP2)
            return b""
        self._preface_due = due[len(data) :]
        if not self._preface_due:
            self._session.receive(PREFACE)
            self._writer.flush()
        return data[len(due) :]

    def _read(self, data: bytes | memoryview) -> None:
        """Feed bytes to the session and act on its events, one slice at a time."""
        now = self._heard_at = monotonic()
        try:
            while data and not self._closing:
                self._session.receive(data[:_SLICE_BYTES])
                if self._session.dispatch(self._streams, self):
                    self.active_at = now
                if self._serves_once and self._streams.last_served_id:
                    self.close_when_idle()
                if not (data := data[_SLICE_BYTES:]):
                    if not self._closing and (self._shutdown or self._session.has_output):
                        self._writer.flush_soon()
                    return
                # The loop may read many times in one turn, and acknowledgements must not pile up.
                if not self._closing and self._session.has_output:
                    self._writer.flush()
                if monotonic() - now > _TURN_SECS:
                    self._transport.pause_reading()
                    asyncio.get_running_loop().call_soon(self._resume_read, data)
                    return
        except ConnectionAbuseError as error:
            self._close(str(error), error.goaway_frame(self._streams.last_served_id))
        except Exception:  # The events after the one that failed are lost.
            self.abort()
            raise

    def _resume_read(self, data: bytes | memoryview) -> None:
        if not self._transport.is_closing():
            self._transport.resume_reading()
            self._read(data)

    def _on_written(self, served: list[Http2Stream]) -> None:
        self._streams.on_written(served)
        self._session.dispatch(self._streams, self)
        if self._writer.is_backed_up:
            self._drop("the client kept sending and did not read")
        elif self._shutdown:
            if self._shutdown.on_written():
                self._writer.flush_soon()
            elif self._streams.is_finished and not self._session.has_output:
                self._close("its last call was over")

    def _are_headers_overdue(self, now: float, limit_secs: float) -> bool:
        """Whether the next stream's headers began to arrive too long ago.

        The library reports nothing until they are whole, so each check looks for their stream. A
        client that skips a stream id is missed, and its connection merely counts as idle.
        """
        stream_id = self._streams.next_id
        if not self._session.has_stream(stream_id):
            return False
        if self._arriving_headers[0] != stream_id:
            self._arriving_headers = (stream_id, now)
        return now - self._arriving_headers[1] > limit_secs

    def _keep_alive(self, now: float) -> None:
        writes = self._writer.stream_writes
        match self._keepalive.next_action(now, self._heard_at, writes, not self.is_idle):
            case "ping":
                self._session.ping(b"alive???")
                self._writer.flush_soon()
            case "retire":
                self.close_when_idle()
            case "grace_over":
                self._drop("--grpc-max-connection-age-grace was over")
            case "unanswered":
                self._drop("the client answered no ping within --grpc-keepalive-timeout")

    def _close(self, problem: str, last_bytes: bytes = b"") -> None:
        """End the open calls, and close the socket once the client has read what was written."""
        if self._closing:
            return
        self._writer.stop()
        if last_bytes and not self._transport.is_closing():
            self._transport.write(last_bytes)
        self._closing = LingeringClose(self._transport)
        self._streams.close_all(f"its connection was closed, since {problem}")

    def _drop(self, problem: str) -> None:
        self.abort()
        self._close(problem)
