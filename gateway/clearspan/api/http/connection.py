"""An HTTP/1.1 connection on httptools' parser.

Inference is answered straight from the parser's callbacks, with no task or ASGI scope for each
request: on a small model those cost as much as all the rest.
"""

import asyncio
from collections import deque
from collections.abc import Sequence
from http import HTTPStatus
from time import monotonic
from typing import Any, Protocol, cast

import httptools
import msgspec

from clearspan_engines.contract.catalogue.requests import MALFORMED_REQUEST
from clearspan_engines.contract.findings import Fault, Finding

from ...settings import Settings
from ..budget import Claim
from ..errors import error_document, half_sent, too_large

Headers = dict[bytes, bytes]  # by lower-case name
Body = Sequence[bytes | memoryview]

JSON = b"content-type: application/json\r\n"
_STATUS_LINES = {s.value: f"HTTP/1.1 {s.value} {s.phrase}\r\n".encode() for s in HTTPStatus}
_STATUS_LINES[499] = b"HTTP/1.1 499 Client Closed Request\r\n"
_JOIN_BELOW_BYTES = 32 << 10
_MAX_PIPELINED = 64
_HEADER_OVERHEAD_BYTES = 32  # as HTTP/2 counts them, which bounds their number too


def error_headers(finding: Finding) -> bytes:
    return JSON + (b"www-authenticate: Bearer\r\n" if finding.status == "UNAUTHENTICATED" else b"")


class Handler(Protocol):
    """Serves one request. It ends with the connection's `respond`, or its `end_stream`."""

    claim: Claim

    def refuse(self, fault: Fault) -> None:
        """Drop the body, and answer with this when started."""

    def feed(self, chunk: bytes) -> bool:
        """Takes a piece of the body. Returns True to be started now, as a refusal would."""

    def start(self) -> None: ...
    def pause(self, paused: bool) -> None: ...
    def disconnected(self) -> None: ...


class Listener(Protocol):
    def opened(self, connection: "Connection", descriptor: int) -> None: ...
    def closed(self, connection: "Connection") -> None: ...
    def handler(
        self, connection: "Connection", method: bytes, target: bytes, headers: Headers
    ) -> Handler: ...


class _Turn(msgspec.Struct, eq=False):
    handler: Handler
    keeps_alive: bool
    is_head: bool
    is_old: bool  # HTTP/1.0
    ready: bool = False
    received: bool = False
    started: bool = False


class Connection(asyncio.Protocol):
    def __init__(self, listener: Listener, settings: Settings) -> None:
        self._listener = listener
        self._max_head_bytes = settings.max_header_bytes
        self._parser: Any = httptools.HttpRequestParser(self)
        self._target = b""
        self._headers: Headers = {}
        self._head_bytes = self._waiting_bytes = 0
        self._in_head = self._has_moved_on = False
        self._incoming: _Turn | None = None  # the request whose body is arriving
        self._turns: deque[_Turn] = deque()  # answered in order
        self._writing_paused = self._reading_paused = self._advancing = False
        self._closing = False
        self._unread: Claim | None = None  # for the last answer, while it waits for its reader
        self._unread_bytes = 0
        self.peer = ""
        self.active_at = monotonic()

    @property
    def is_idle(self) -> bool:
        return not self._turns

    def drop_if_stuck(self, now: float, limit_secs: float) -> None:
        """Call this now and then. A request that is being served, or streamed, is never stuck."""
        turns = self._turns
        if turns and (turns[0].started or (turns[0].ready and not self._writing_paused)):
            self.active_at = now
        elif unread_bytes := self._transport.get_write_buffer_size():
            if unread_bytes != self._unread_bytes:
                self._unread_bytes, self.active_at = unread_bytes, now
            elif now - self.active_at > limit_secs:
                self.abort()
        elif now - self.active_at <= limit_secs:
            pass
        elif turns:
            turn = turns[0]
            turn.handler.refuse(Fault(half_sent("the request's body stopped arriving", limit_secs)))
            turn.ready = turn.received = self._closing = True
            self._incoming = None
            self._advance()
        elif self._in_head:
            self._refuse(408, half_sent("the request's headers did not all arrive", limit_secs))
        elif self._incoming is not None:  # it has had its refusal
            self.abort()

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

    def close_after_answer(self) -> None:
        self._closing = True

    def abort(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.peer = (transport.get_extra_info("peername") or ("",))[0]
        self._listener.opened(self, transport.get_extra_info("socket").fileno())

    def connection_lost(self, exc: Exception | None) -> None:
        self._listener.closed(self)
        self._release_unread()
        turns, self._turns, self._incoming, self._parser = self._turns, deque(), None, None
        for turn in turns:
            turn.handler.disconnected()

    def data_received(self, data: bytes) -> None:
        limit = self._max_head_bytes
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            if self._head_bytes <= limit:
                hint = "this port speaks HTTP/1.1; gRPC has a port of its own"
                self._refuse(400, MALFORMED_REQUEST(f"the request is not HTTP: {error}", hint))
        # The parser keeps an unfinished header or trailer to itself. A piece that has some of a
        # body, or the start of a request, is not counted here.
        if self._has_moved_on:  # so a head that trickles in gets no more time
            self._has_moved_on, self._waiting_bytes, self.active_at = False, 0, monotonic()
        else:
            self._waiting_bytes += len(data)
        if self._head_bytes > limit or self._waiting_bytes > limit:
            problem = "the request's headers are larger than {} bytes"
            self._refuse(431, too_large(problem, "--max-header-bytes", limit).finding)

    def pause_writing(self) -> None:
        self._writing_paused = True
        if self._turns:
            self._turns[0].handler.pause(True)

    def resume_writing(self) -> None:
        self._writing_paused = False
        self._release_unread()
        if self._turns:
            self._turns[0].handler.pause(False)
        self._advance()

    def on_message_begin(self) -> None:
        self._target, self._headers, self._head_bytes = b"", {}, 0
        self._in_head = self._has_moved_on = True

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._head_bytes += len(name) + len(value) + _HEADER_OVERHEAD_BYTES
        # A trailer is not a header: it comes after the checks, ours and a proxy's.
        if not self._in_head or self._head_bytes > self._max_head_bytes:
            return
        name = name.lower()
        known = self._headers.get(name)
        self._headers[name] = value if known is None else b"%b, %b" % (known, value)

    def on_headers_complete(self) -> None:
        self._in_head, self._has_moved_on = False, True
        parser, headers = self._parser, self._headers
        self._head_bytes += len(self._target)
        if self._head_bytes > self._max_head_bytes:
            raise OverflowError  # stops the parser
        if parser.should_upgrade():
            return
        method = parser.get_method()
        handler = self._listener.handler(self, method, self._target, headers)
        is_old = parser.get_http_version() == "1.0"
        turn = self._incoming = _Turn(
            handler, parser.should_keep_alive(), method == b"HEAD", is_old
        )
        self._turns.append(turn)
        if b"expect" in headers and len(self._turns) == 1:
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, chunk: bytes) -> None:
        turn, self._has_moved_on = self._incoming, True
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
        if self._writing_paused:
            self._release_unread()
            self._unread = turn.handler.claim
            self._unread.keep(self._transport.get_write_buffer_size())
        if turn.received and (self._closing or not turn.keeps_alive):
            self._transport.close()
        elif self._turns:
            self._advance()

    def _release_unread(self) -> None:
        if self._unread is not None:
            self._unread.release()
            self._unread = None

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
