"""Turns away a client that speaks the wrong protocol for its port, in words that it can read.

A gate stands between a new socket and its connection for the first read only. If those bytes suit
the port, or prove nothing, it hands the socket to the connection, so later reads cost nothing. A
probe that only connects sends no bytes, and is never reported.

Otherwise the gate replaces the connection with one that gives a single error and closes. That one
is tracked like any other, so the port's limits on number and time bound a flood. A TLS port has
two gates, one on each side of the encryption.
"""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple, cast

from .connections import ConnectionTracker
from .grpc.writer import NOT_GRPC_HEADERS, RESPONSE_HEADERS, is_grpc_content
from .http2.connection import Http2Connection
from .http2.keepalive import KeepalivePolicy
from .http2.session import ErrorCode, HeaderFields
from .http2.shutdown import LingeringClose
from .http2.streams import Http2Stream
from .limits import ConnectionLimits
from .sniffing import Greeting, WireProtocol, sniff

_BAD_REQUEST = (
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close\r\n"
    b"content-length: %d\r\n\r\n%b"
)


class Rejection(NamedTuple):
    """One error, in the form for each protocol."""

    json_body: bytes
    grpc_trailers: HeaderFields


# The application records a client's mistake, given its greeting and its address, and words it.
OnWrongProtocol = Callable[[Greeting, str], Rejection]


class GatedPort(NamedTuple):
    """What the gates of a port have in common."""

    protocol: WireProtocol
    limits: ConnectionLimits
    tracker: ConnectionTracker
    on_wrong_protocol: OnWrongProtocol


class ProtocolGate(asyncio.Protocol):
    """Looks at a connection's first bytes. `inner` gets them unless they are of a wrong kind."""

    def __init__(
        self,
        port: GatedPort,
        inner: asyncio.Protocol,
        *,
        expects_tls: bool = False,
        is_inside_tls: bool = False,
    ) -> None:
        self._port = port
        self._inner = inner
        self._expects_tls = expects_tls
        self._is_inside_tls = is_inside_tls

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._inner.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._inner.connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        greeting = sniff(data)
        if greeting is None or self._is_expected(greeting):
            pass
        elif greeting.uses_tls and self._expects_tls:
            # The handshake goes on, but this client hangs up once it finds no HTTP/2 on offer.
            self._reject(greeting)
        else:
            self._turn_away(greeting)
        # A connection that rejects calls refers to this gate, so the gate must let go of it.
        inner, self._inner = self._inner, asyncio.Protocol()
        self._transport.set_protocol(inner)
        inner.data_received(data)

    def _is_expected(self, greeting: Greeting) -> bool:
        if self._expects_tls:
            is_served = greeting.protocol != "grpc" or self._port.protocol == "http2"
            return greeting.uses_tls and is_served
        return greeting.protocol == self._port.protocol

    def _turn_away(self, greeting: Greeting) -> None:
        """Replace the port's own connection with one that only gives the error."""
        port, unused = self._port, self._inner
        if greeting.protocol == "http2":
            connection = Http2Connection(
                port.tracker, port.limits, KeepalivePolicy(), self._reject_call, lambda _: None
            )
            connection.close_after_answer()
            self._inner = connection
        else:
            # A TLS client cannot read this, but it reports a reply in plain HTTP as just that.
            body = self._reject(greeting).json_body
            self._inner = _ClosingConnection(port.tracker, _BAD_REQUEST % (len(body), body))
        unused.connection_lost(None)
        self._inner.connection_made(self._transport)

    def _reject_call(
        self, _connection: Http2Connection, stream: Http2Stream, headers: dict[bytes, bytes]
    ) -> "_RejectedCall":
        is_grpc = is_grpc_content(headers.get(b"content-type", b""))
        greeting = Greeting("grpc" if is_grpc else "http2", target=headers.get(b":path", b""))
        status = RESPONSE_HEADERS if is_grpc else NOT_GRPC_HEADERS
        stream.end(status + self._reject(greeting).grpc_trailers)
        return _RejectedCall(stream)

    def _reject(self, greeting: Greeting) -> Rejection:
        greeting = greeting._replace(uses_tls=greeting.uses_tls or self._is_inside_tls)
        peer = (self._transport.get_extra_info("peername") or ("",))[0]
        return self._port.on_wrong_protocol(greeting, peer)


class _RejectedCall:
    """The `StreamReceiver` of a call that has had its error. It drops the request."""

    def __init__(self, stream: Http2Stream) -> None:
        self._stream = stream
        self._rejected_at = monotonic()

    def received(self, data: bytes, is_last: bool) -> None:
        pass

    def sent(self) -> None:
        pass

    def closed(self, why: str) -> None:
        pass

    def check(self, now: float, limit_secs: float) -> None:
        if now - self._rejected_at > limit_secs:
            self._stream.reset(ErrorCode.CANCEL, "its answer was not read")


class _ClosingConnection(asyncio.Protocol):
    """Writes one reply, and drops what arrives until the client has had time to read it."""

    is_idle = True

    def __init__(self, tracker: ConnectionTracker, reply: bytes) -> None:
        self._tracker = tracker
        self._reply = reply
        self.active_at = monotonic()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._tracker.add(self, transport.get_extra_info("socket").fileno())
        self._transport.write(self._reply)
        self._closing = LingeringClose(self._transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._tracker.remove(self)

    def drop_if_stuck(self, now: float, limit_secs: float) -> None:
        if self._closing.is_overdue(now, limit_secs):
            self.abort()

    def close_when_idle(self) -> None:
        self._transport.close()

    def close_after_answer(self) -> None:
        """Do nothing, because this connection never serves a request."""

    def abort(self) -> None:
        self._transport.abort()
