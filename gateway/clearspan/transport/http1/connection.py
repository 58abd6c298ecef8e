"""An HTTP/1.1 connection: it serves its requests one at a time, in the order of their arrival.

When a head has been parsed, the application's `find_handler` chooses a `RequestHandler`, and the
request joins a queue. Once it is first in the queue and its body is complete, its handler is
started. The handler answers with `respond`, or with `begin_stream`, `write_chunk` and `end_stream`,
and then the next request has its turn. A request that arrives whole on an idle connection, with a
head that is in the cache, skips the parser.

Inference is served straight from here, with no task or ASGI scope for each request: on a small
model those cost as much as all the rest.

A request that cannot be read takes a turn like any other, so that it is answered in order and
traced. Nothing after it is parsed. Closing a socket that has unread input resets it, and the client
loses the answer, so the connection then lingers: it closes its sending side, and drops what comes.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from http import HTTPStatus
from time import monotonic
from typing import Any, NamedTuple, Protocol, cast

import msgspec
from msgspec.structs import replace

from clearspan_engines.findings.finding import Fault

from ..connections import ConnectionTracker
from ..limits import ConnectionLimits
from ..refusals import half_sent
from ..send_queue import undelivered_bytes
from .body import Body, BodyAccount, BodyBuffer, Chunks
from .head_cache import END_OF_HEAD, MAX_CACHED_BYTES, cached_head
from .heads import RequestHead
from .parser import RequestParser
from .write_batcher import WriteBatcher

_STATUS_LINES = {s.value: f"HTTP/1.1 {s.value} {s.phrase}\r\n".encode() for s in HTTPStatus}
_STATUS_LINES[499] = b"HTTP/1.1 499 Client Closed Request\r\n"
_JOIN_BELOW_BYTES = 32 << 10
_MAX_PIPELINED = 64
# A lingering connection drops as many bytes as a request may have, and at least this many.
_MIN_LINGER_BYTES = 16 << 20
_BODILESS = (b"GET", b"HEAD")  # Their bodies are dropped, since some of them need no key.


class RequestHandler(Protocol):
    """Serves one request: it ends with the connection's `respond`, or its `end_stream`."""

    @property
    def reservation(self) -> BodyAccount: ...

    def start(self, chunks: Chunks, size: int) -> None:
        """Serve the request. Its body has arrived, and it is first in the queue."""

    def refuse(self, fault: Fault) -> None:
        """Answer with an error. This is called in place of `start`."""

    def pause(self, paused: bool) -> None:
        """Note that the socket's write buffer has filled up, or has drained."""

    def disconnected(self) -> None:
        """Give the request up, because the connection has closed."""


class UnreadAccount(Protocol):
    """Where the application counts what a connection has written, and its client has not read."""

    @property
    def is_blocking_others(self) -> bool: ...
    def add(self, request: Any, size: int) -> None:
        """Count `size` bytes that were written while the client was not reading.

        `request` is the `reservation` of the handler that wrote them, which says whom to charge.
        """

    def release(self) -> None: ...


class _PendingRequest(msgspec.Struct, eq=False, gc=False):
    """A request in the queue, from its head to the end of its response.

    It `is_ready` once it can be started or refused, and `is_received` once all its bytes have come.
    A refused request can be ready sooner than that.
    """

    handler: RequestHandler
    head: RequestHead
    body: BodyBuffer | None  # This is None once the handler has been started.
    is_ready: bool = False
    is_received: bool = False
    answer: bytes = b""  # A small response waits here for the WriteBatcher.
    awaits_continue: bool = False  # The client sends its body only after `100 Continue`.


class SharedByConnections(NamedTuple):
    """What the connections of a port have in common.

    `find_handler` returns a request's handler, and its refusal if it is not let in.
    """

    limits: ConnectionLimits
    tracker: ConnectionTracker
    find_handler: Callable[["Http1Connection", RequestHead], tuple[RequestHandler, Fault | None]]
    new_unread_account: Callable[[], UnreadAccount]
    writes: WriteBatcher


class Http1Connection(asyncio.Protocol):
    """One client's socket. asyncio, the parser, handlers and the tracker all call into it."""

    def __init__(self, shared: SharedByConnections) -> None:
        self._limits, self._tracker, self._find_handler, new_unread_account, self._writes = shared
        self._parser = RequestParser(self, shared.limits.max_header_bytes)
        self._incoming: _PendingRequest | None = None  # This request's body is arriving.
        self._pending: deque[_PendingRequest] = deque()
        self._writing_paused = self._reading_paused = False
        self._closing = False
        # This is None until parsing stops. From then on, it counts the input that is discarded.
        self._dropped_bytes: int | None = None
        self._unread = new_unread_account()
        self._unread_bytes = 0
        self.peer = ""
        self.active_at = monotonic()

    @property
    def is_idle(self) -> bool:
        return not self._pending

    def drop_if_stuck(self, now: float, limit_secs: float) -> None:
        """Refuse or abort a client that has made no progress for `limit_secs`, on a timer.

        A request that is being served or streamed is stuck only if the client has stopped reading
        and its unread answers hold up other requests.
        """
        first = self._pending[0] if self._pending else None
        is_served = first and (first.body is None or (first.is_ready and not self._writing_paused))
        if is_served and not self._unread.is_blocking_others:
            self.active_at = now
        elif self._transport.get_write_buffer_size():
            if (unread_bytes := undelivered_bytes(self._transport)) != self._unread_bytes:
                self._unread_bytes, self.active_at = unread_bytes, now
            elif now - self.active_at > limit_secs:
                self.abort()
        elif now - self.active_at <= limit_secs:
            pass
        elif first:
            self._refuse(Fault(half_sent("the request's body stopped arriving", limit_secs)))
        elif self._incoming is not None or self._dropped_bytes is not None:
            self.abort()  # The client has had its refusal.
        elif self._parser.is_in_head:
            self._refuse(Fault(half_sent("the request's headers did not all arrive", limit_secs)))

    def respond(self, status: int, headers: bytes, body: Body) -> None:
        """Answer the current request. `headers` are whole lines, each ending in CRLF."""
        request = self._pending[0]
        head = request.head
        if self._closing or head.is_http_1_0 or not head.keeps_alive:
            headers += self._connection_header(head)
        size = len(body[0]) if len(body) == 1 else sum(map(len, body))
        start = b"%b%bcontent-length: %d\r\n\r\n" % (_STATUS_LINES[status], headers, size)
        if head.method == b"HEAD":
            self._transport.write(start)
        elif size >= _JOIN_BELOW_BYTES:
            self._transport.writelines([start, *body])
        elif self._writes.is_busy and request.is_received:
            request.answer = start + b"".join(body)
        else:
            self._transport.write(start + b"".join(body))
        if self._writing_paused and not request.answer:
            self._unread.add(request.handler.reservation, size)
        self._writes.add(self._finish_request)

    def begin_stream(self, headers: bytes) -> None:
        """Begin a 200 response whose body follows in chunks."""
        head = self._pending[0].head
        self._closing |= head.is_http_1_0  # HTTP/1.0 has no chunks, so only closing ends the body.
        framing = b"" if head.is_http_1_0 else b"transfer-encoding: chunked\r\n"
        ending = self._connection_header(head)
        self._transport.write(b"%b%b%b%b\r\n" % (_STATUS_LINES[200], headers, framing, ending))

    def write_chunk(self, data: bytes) -> None:
        if self._transport.is_closing():
            return
        if self._pending[0].head.is_http_1_0:
            self._transport.write(data)
        elif len(data) >= _JOIN_BELOW_BYTES:
            self._transport.writelines([b"%x\r\n" % len(data), data, b"\r\n"])
        else:
            self._transport.write(b"%x\r\n%b\r\n" % (len(data), data))
        if self._writing_paused:
            self._unread.add(self._pending[0].handler.reservation, len(data))

    def end_stream(self) -> None:
        self.write_chunk(b"")
        self._writes.add(self._finish_request)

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
        self._tracker.add(self, transport.get_extra_info("socket").fileno())

    def connection_lost(self, exc: Exception | None) -> None:
        self._tracker.remove(self)
        self._unread.release()
        self._parser.close()
        pending, self._pending, self._incoming = self._pending, deque(), None
        for request in pending:
            request.handler.disconnected()

    def data_received(self, data: bytes) -> None:
        is_busy = self._pending or self._incoming or self._writing_paused or self._closing
        if is_busy or self._parser.is_in_head:
            self._parse(data)
            return
        # Most requests arrive whole, with a head that has been seen before.
        end = data.find(END_OF_HEAD, 0, MAX_CACHED_BYTES) + len(END_OF_HEAD)
        head = cached_head(data[:end], self._limits.max_header_bytes)
        size = len(data) - end
        if head is None or head.body_bytes != size or size > self._limits.max_request_bytes:
            self._parse(data)
            return
        self.active_at = monotonic()
        handler, refusal = self._find_handler(self, head)
        self._pending.append(_PendingRequest(handler, head, None, is_ready=True, is_received=True))
        if refusal is None:
            try:
                handler.reservation.hold(size)
            except Fault as fault:
                handler.refuse(fault)
            else:
                handler.start([data[end:]], size)
        else:
            handler.refuse(refusal)

    def _parse(self, data: bytes) -> None:
        if self._dropped_bytes is not None:
            self._dropped_bytes += len(data)
            if self._dropped_bytes > max(self._limits.max_request_bytes, _MIN_LINGER_BYTES):
                self._close_if_answered()
            return
        try:
            if self._parser.feed(data):
                self.active_at = monotonic()
        except Fault as fault:
            self._refuse(fault)

    def pause_writing(self) -> None:
        self._writing_paused = True
        if self._pending:
            self._pending[0].handler.pause(True)

    def resume_writing(self) -> None:
        self._writing_paused = False
        self._unread.release()
        if self._pending:
            self._pending[0].handler.pause(False)
        self._advance()

    def on_head(self, head: RequestHead) -> None:
        # This request arrived in the same read as the one that closed the connection.
        if self._transport.is_closing():
            return
        handler, refusal = self._find_handler(self, head)
        max_bytes = self._limits.max_request_bytes
        body = BodyBuffer(max_bytes, handler.reservation, head.headers, refusal)
        request = self._incoming = _PendingRequest(handler, head, body, body.refusal is not None)
        self._pending.append(request)
        if not head.is_http_1_0 and b"100-continue" in head.headers.get(b"expect", b"").lower():
            if request.is_ready:
                # A refused client may or may not send its body, so the start of its next request is
                # unknown.
                request.head = replace(head, keeps_alive=False)
            else:
                request.awaits_continue = True
        if request.is_ready or request.awaits_continue:
            self._advance()

    def on_body(self, chunk: bytes) -> None:
        request = self._incoming
        if request is None or request.body is None or request.is_ready:
            return
        if request.head.method not in _BODILESS:
            request.body.feed(chunk)
        if request.body.refusal is not None:
            # The rest is read and dropped: a client that is still sending would miss the answer.
            request.is_ready = True
            self._advance()

    def on_end(self) -> None:
        request, self._incoming = self._incoming, None
        if request is None:
            return
        request.is_ready = request.is_received = True
        if self._closing or not request.head.keeps_alive:
            self._close_if_answered()
        self._advance()

    def _advance(self) -> None:
        """Start the first request if it is ready, and stop reading if too many are queued."""
        pending = self._pending
        request = pending[0] if pending else None
        if request and request.is_ready and request.body and not self._writing_paused:
            body, request.body = request.body, None
            if body.refusal is None:
                request.handler.start(body.chunks, body.size)
            else:
                request.handler.refuse(body.refusal)
        elif request and request.awaits_continue and not request.is_ready:
            request.awaits_continue = False
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        is_ahead = len(pending) > _MAX_PIPELINED
        if is_ahead != self._reading_paused and not self._transport.is_closing():
            self._reading_paused = is_ahead
            (self._transport.pause_reading if is_ahead else self._transport.resume_reading)()

    def _finish_request(self) -> None:
        """Write the current request's batched response, if it has one, and go on to the next."""
        if not self._pending:  # The client has left.
            return
        request = self._pending.popleft()
        if request.answer and not self._transport.is_closing():
            self._transport.write(request.answer)
            if self._writing_paused:
                self._unread.add(request.handler.reservation, len(request.answer))
        if self._closing or not request.head.keeps_alive:
            self._close_after(request)
        elif self._pending:
            self._advance()

    def _close_after(self, request: _PendingRequest) -> None:
        """Close now that the last answer is written, or linger if the client may be sending."""
        self._closing = True
        expects_input = not request.is_received or self._dropped_bytes is not None
        if self._pending or not expects_input:
            self._transport.close()
        elif not self._transport.is_closing():
            self.active_at = monotonic()
            self._transport.write_eof()

    def _close_if_answered(self) -> None:
        if not self._pending:
            self._transport.close()

    def _connection_header(self, head: RequestHead) -> bytes:
        if self._closing or not head.keeps_alive:
            return b"connection: close\r\n"
        return b"connection: keep-alive\r\n" if head.is_http_1_0 else b""

    def _refuse(self, fault: Fault) -> None:
        """Stop parsing, and refuse the request that is arriving once its turn comes."""
        self._dropped_bytes = 0
        pending = self._pending
        request, self._incoming = self._incoming, None
        if request is None:
            is_over = not pending[-1].head.keeps_alive if pending else self._transport.is_closing()
            if is_over:  # The client has said that it sends no further request.
                return
            head = self._parser.partial_head()
            handler, _ = self._find_handler(self, head)
            refusal = fault.with_traceback(None)
            body = BodyBuffer(self._limits.max_request_bytes, handler.reservation, {}, refusal)
            pending.append(request := _PendingRequest(handler, head, body))
        elif request.body is not None and request.body.refusal is None:
            request.body.refuse(fault)
        request.is_ready = True
        request.head = replace(request.head, keeps_alive=False)
        if pending:
            self._advance()
        else:  # It was refused earlier for another reason, and has had its answer.
            self._close_after(request)
