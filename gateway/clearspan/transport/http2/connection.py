"""An HTTP/2 connection, from its preface to its end: its socket, its pings and its time limits."""

import asyncio
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic
from typing import cast

from ...settings import Settings
from ..connections import ConnectionTracker
from . import frames
from .frames import ACK, PING, PREFACE, PeerError, frame
from .headers import Head
from .keepalive import Keepalive
from .multiplexer import FRAME_HANDLERS, MAX_FRAME_BYTES, Multiplexer
from .reader import Frame, FrameReader
from .streams import Receiver, Stream

# Gives a new stream its receiver, which may have answered already.
Serve = Callable[["Connection", Stream, Head], Receiver]

_TURN_SECS = 0.01  # one read can hold thousands of calls, and other connections wait meanwhile
_NOT_HTTP2 = (
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: text/plain\r\nconnection: close\r\n\r\n"
    b"This port speaks gRPC. HTTP has a port of its own.\n"
)


class Connection(asyncio.Protocol):
    streams: Multiplexer

    def __init__(self, tracker: ConnectionTracker, settings: Settings, serve: Serve) -> None:
        self._tracker = tracker
        self._serve = serve
        # Up to this, one call is refused. Past it, the block is not read, so the table is lost.
        self._max_block_bytes = 2 * settings.max_header_bytes + frames.DEFAULT_FRAME_BYTES
        self._frames = FrameReader(MAX_FRAME_BYTES, self._max_block_bytes)
        self._preface_due = PREFACE
        self.active_at = self._opened_at = monotonic()
        self._keepalive = Keepalive(settings, self.active_at)

    @property
    def is_idle(self) -> bool:
        return self.streams.is_idle

    def close_when_idle(self) -> None:
        if self._preface_due:
            self._transport.close()
        else:
            self.streams.leave()

    def close_after_answer(self) -> None:
        self.streams.serves_once = True

    def abort(self) -> None:
        self._transport.abort()

    def drop_if_stuck(self, now: float, limit_secs: float) -> None:
        if self._preface_due or self._transport.is_closing():
            if now - (self._opened_at if self._preface_due else self.active_at) > limit_secs:
                self.abort()
            return
        if (block := self._frames.block) and now - block.began_at > limit_secs:
            self._drop("a call's metadata did not all arrive within --half-sent-secs")
            return
        self.streams.check(now, limit_secs)
        writes = self._writer.stream_writes
        match self._keepalive.next_action(now, self.active_at, writes, not self.is_idle):
            case "ping":
                self._writer.control(frame(PING, 0, 0, b"alive???"))
            case "retire":
                self.close_when_idle()
            case "grace_over":
                self._drop("--grpc-max-connection-age-grace was over")
            case "unanswered":
                self._drop("the client answered no ping within --grpc-keepalive-timeout")

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        serve = partial(self._serve, self)
        self.streams = Multiplexer(self._transport, self._max_block_bytes, serve)
        self._writer = self.streams.writer
        self._tracker.add(self, transport.get_extra_info("socket").fileno())

    def connection_lost(self, exc: Exception | None) -> None:
        self._tracker.remove(self)
        self.streams.close_all("the client closed its connection")
        self.streams.detach()

    def pause_writing(self) -> None:
        self._writer.pause(True)

    def resume_writing(self) -> None:
        self._writer.pause(False)

    def data_received(self, data: bytes) -> None:
        self.active_at = monotonic()
        if self._preface_due:
            data = self._greet(data)
        self._handle(self._frames.feed(data))

    def _greet(self, data: bytes) -> bytes:
        """Returns what follows the preface."""
        due = self._preface_due
        if not due.startswith(data[: len(due)]):
            self._writer.close(_NOT_HTTP2)
            return b""
        self._preface_due = due[len(data) :]
        if not self._preface_due:
            self.streams.greet()
        return data[len(due) :]

    def _handle(self, arrived: Iterator[Frame]) -> None:
        streams, until = self.streams, self.active_at + _TURN_SECS
        try:
            for kind, flags, stream_id, payload in arrived:
                if handle := FRAME_HANDLERS.get(kind):
                    handle(streams, flags, stream_id, payload)
                elif kind == PING:
                    self._on_ping(flags, payload)
                if monotonic() > until:
                    self._transport.pause_reading()
                    asyncio.get_running_loop().call_soon(self._go_on, arrived)
                    break
        except PeerError as error:
            self._writer.close(frames.goaway(streams.last_served_id, error.reason, str(error)))
            streams.close_all(f"its connection was closed, since {error}")
        except Exception:  # the frames that follow are lost
            self.abort()
            raise
        if self._writer.is_backed_up:
            self._drop("the client kept sending and did not read")

    def _go_on(self, arrived: Iterator[Frame]) -> None:
        if not self._transport.is_closing():
            self._transport.resume_reading()
            self.active_at = monotonic()
            self._handle(arrived)

    def _on_ping(self, flags: int, payload: bytes) -> None:
        if flags & ACK:
            self.streams.on_pong(payload)
        else:
            self._keepalive.pinged(self.active_at, self._writer.stream_writes, not self.is_idle)
            self._writer.control(frame(PING, ACK, 0, payload))

    def _drop(self, since: str) -> None:
        self.abort()
        self.streams.close_all(f"its connection was closed, since {since}")
