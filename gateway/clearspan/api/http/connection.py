"""An HTTP/1.1 connection on httptools' parser.

Inference is answered straight from the parser's callbacks, with no task or ASGI scope for each
request: on a small model those cost as much as all the rest.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from http import HTTPStatus
from time import monotonic
from typing import Any, Protocol, cast

import httptools
import msgspec

from clearspan_engines.contract.catalogue.requests import MALFORMED_REQUEST, REQUEST_TOO_LARGE
from clearspan_engines.contract.findings import Finding

from ..errors import error_document

Headers = dict[bytes, bytes]  # by lower-case name
Body = Sequence[bytes | memoryview]

MAX_HEAD_BYTES = 64 << 10
JSON = b"content-type: application/json\r\n"
_STATUS_LINES = {s.value: f"HTTP/1.1 {s.value} {s.phrase}\r\n".encode() for s in HTTPStatus}
_STATUS_LINES[499] = b"HTTP/1.1 499 Client Closed Request\r\n"
_JOIN_BELOW_BYTES = 32 << 10
_MAX_PIPELINED = 64


class Handler(Protocol):
    """Serves one request. It ends with the connection's `respond`, or its `end_stream`."""

    def feed(self, chunk: bytes) -> bool:
        """Takes a piece of the body. Returns True to be started now, as a refusal would."""

    def start(self) -> None: ...
    def pause(self, paused: bool) -> None: ...
    def disconnected(self) -> None: ...


App = Callable[["Connection", bytes, bytes, Headers], Handler]  # with the method and the target


class _Turn:
    __slots__ = ("handler", "is_head", "is_old", "keeps_alive", "ready", "received", "started")

    def __init__(self, handler: Handler, keeps_alive: bool, is_head: bool, is_old: bool) -> None:
        self.handler = handler
        self.keeps_alive = keeps_alive
        self.is_head = is_head
        self.is_old = is_old  # HTTP/1.0
        self.ready = self.received = self.started = False


class Connection(asyncio.Protocol):
    def __init__(self, app: App, connections: set["Connection"]) -> None:
        self._app = app
        self._connections = connections
        self._parser: Any = httptools.HttpRequestParser(self)
        self._target = b""
        self._headers: Headers = {}
        self._head_bytes = self._waiting_bytes = 0
        self._in_head = self._is_unfinished = False
        self._incoming: _Turn | None = None  # the request whose body is arriving
        self._turns: deque[_Turn] = deque()  # answered in order
        self._writing_paused = self._reading_paused = self._advancing = False
        self._closing = False
        self.peer = ""
        self.active_at = monotonic()

    @property
    def is_idle(self) -> bool:
        return not self._turns

    @property
    def is_half_sent(self) -> bool:
        return (self._in_head or self._incoming is not None) and not self._reading_paused

    def respond(self, status: int, headers: bytes, body: Body) -> None:
        """`headers` are whole lines."""
        size = sum(map(len, body))
        turn = self._turns[0]
        head = b"%b%bcontent-length: %d\r\n%b\r\n" % (
            _STATUS_LINES[status],
            headers,
            size,
            self._connection_header(turn),
        )
        if turn.is_head:
            self._transport.write(head)
        elif size < _JOIN_BELOW_BYTES:
            self._transport.write(b"".join([head, *body]))
        else:
            self._transport.writelines([head, *body])
        self._end_turn()

    def begin_stream(self, headers: bytes) -> None:
        turn = self._turns[0]
        turn.keeps_alive &= not turn.is_old
        framing = b"" if turn.is_old else b"transfer-encoding: chunked\r\n"
        ending = self._connection_header(turn)
        self._transport.write(b"%b%b%b%b\r\n" % (_STATUS_LINES[200], headers, framing, ending))

    def write_chunk(self, data: bytes) -> None:
        if not self._transport.is_closing():
            chunk = data if self._turns[0].is_old else b"%x\r\n%b\r\n" % (len(data), data)
            self._transport.write(chunk)

    def end_stream(self) -> None:
        self.write_chunk(b"")
        self._end_turn()

    def close_when_idle(self) -> None:
        self._closing = True
        if self.is_idle:
            self._transport.close()

    def abort(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.peer = (transport.get_extra_info("peername") or ("",))[0]
        self._connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.discard(self)
        turns, self._turns, self._incoming, self._parser = self._turns, deque(), None, None
        for turn in turns:
            turn.handler.disconnected()

    def data_received(self, data: bytes) -> None:
        self.active_at = monotonic()
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            if self._head_bytes <= MAX_HEAD_BYTES:
                hint = "this port speaks HTTP/1.1; gRPC has a port of its own"
                self._refuse(400, MALFORMED_REQUEST(f"the request is not HTTP: {error}", hint))
        # The parser keeps an unfinished header to itself. The first piece of a head is not counted
        # here, since it may begin with the end of the request before.
        if self._in_head:
            self._waiting_bytes += len(data) if self._is_unfinished else 0
            self._is_unfinished = True
        if self._head_bytes > MAX_HEAD_BYTES or self._waiting_bytes > MAX_HEAD_BYTES:
            message = f"the request's headers pass the limit of {MAX_HEAD_BYTES} bytes"
            self._refuse(431, REQUEST_TOO_LARGE(message, "send large values in the body"))

    def pause_writing(self) -> None:
        self._writing_paused = True
        if self._turns:
            self._turns[0].handler.pause(True)

    def resume_writing(self) -> None:
        self._writing_paused = False
        if self._turns:
            self._turns[0].handler.pause(False)
        self._advance()

    def on_message_begin(self) -> None:
        self._target, self._headers, self._head_bytes = b"", {}, 0
        self._in_head, self._is_unfinished, self._waiting_bytes = True, False, 0

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._head_bytes += len(name) + len(value)
        name = name.lower()
        known = self._headers.get(name)
        self._headers[name] = value if known is None else b"%b, %b" % (known, value)

    def on_headers_complete(self) -> None:
        self._in_head = False
        parser, headers = self._parser, self._headers
        self._head_bytes += len(self._target)
        if self._head_bytes > MAX_HEAD_BYTES:
            raise OverflowError  # stops the parser
        if parser.should_upgrade():
            return
        method = parser.get_method()
        handler = self._app(self, method, self._target, headers)
        is_old = parser.get_http_version() == "1.0"
        turn = self._incoming = _Turn(
            handler, parser.should_keep_alive(), method == b"HEAD", is_old
        )
        self._turns.append(turn)
        if b"expect" in headers and len(self._turns) == 1:
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, chunk: bytes) -> None:
        turn = self._incoming
        if turn is not None and not turn.ready and turn.handler.feed(chunk):
            # The rest is read and dropped: a client that is still sending would miss the answer.
            turn.ready = True
            self._advance()

    def on_message_complete(self) -> None:
        turn, self._incoming = self._incoming, None
        if turn is None:
            return
        turn.ready = turn.received = True
        if turn.started and not self._turns and (self._closing or not turn.keeps_alive):
            self._transport.close()
        self._advance()

    def _advance(self) -> None:
        if self._advancing:
            return
        self._advancing = True
        turns = self._turns
        try:
            while turns and turns[0].ready and not turns[0].started and not self._writing_paused:
                turns[0].started = True
                turns[0].handler.start()
        finally:
            self._advancing = False
        is_ahead = len(turns) > _MAX_PIPELINED
        if is_ahead != self._reading_paused and not self._transport.is_closing():
            self._reading_paused = is_ahead
            (self._transport.pause_reading if is_ahead else self._transport.resume_reading)()

    def _end_turn(self) -> None:
        turn = self._turns.popleft()
        if turn.received and (self._closing or not turn.keeps_alive):
            self._transport.close()
        elif self._turns:
            self._advance()

    def _connection_header(self, turn: _Turn) -> bytes:
        if self._closing or not turn.keeps_alive:
            return b"connection: close\r\n"
        return b"connection: keep-alive\r\n" if turn.is_old else b""

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client and `curl --http2` offer HTTP/2 with a body, which the parser skips."""
        method = self._parser.get_method()
        if self._headers.pop(b"upgrade", None) is None or method == b"CONNECT":
            self.abort()
            return
        lines = b"".join(b"%b: %b\r\n" % header for header in self._headers.items())
        self._parser = httptools.HttpRequestParser(self)
        head = b"%b %b HTTP/1.1\r\n%b\r\n" % (method, self._target, lines)
        asyncio.get_running_loop().call_soon(self._resume_with, head + rest)
        self._transport.pause_reading()

    def _resume_with(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.resume_reading()
            self.data_received(data)

    def _refuse(self, status: int, finding: Finding) -> None:
        """What cannot be parsed leaves no way to find the next request."""
        if self._transport.is_closing():
            return
        if self._turns and self._turns[0].received:  # an earlier request is still to be answered
            self._closing = self._reading_paused = True
            self._transport.pause_reading()
            return
        body = msgspec.json.encode(error_document(finding, None))
        head = b"%b%bcontent-length: %d\r\nconnection: close\r\n\r\n"
        self._transport.write(head % (_STATUS_LINES[status], JSON, len(body)) + body)
        self._transport.close()
