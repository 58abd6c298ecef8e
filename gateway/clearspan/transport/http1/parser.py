"""Reads HTTP/1.1 requests with httptools, and holds their heads to the limit on size."""

from contextlib import suppress
from typing import Any, Protocol

import httptools

from clearspan_engines.findings.finding import Fault

from ..limits import HEADER_OVERHEAD_BYTES
from ..refusals import malformed, too_large
from .heads import Headers, RequestHead
from .validation import not_http, split_target, validate_head


class ParserEvents(Protocol):
    """Takes each request's head, the chunks of its body, and its end."""

    def on_head(self, head: RequestHead) -> None: ...
    def on_body(self, chunk: bytes) -> None: ...
    def on_end(self) -> None: ...


class RequestParser:
    """Parses the requests of one connection. Its `on_` methods are httptools' callbacks."""

    def __init__(self, events: ParserEvents, max_head_bytes: int) -> None:
        self._events = events
        self._max_head_bytes = max_head_bytes
        self._parser: Any = httptools.HttpRequestParser(self)
        self._target = b""
        self._headers: Headers = {}
        self._head_bytes = self._waiting_bytes = 0
        self._has_progressed = self._is_in_body = False
        self.is_in_head = False

    def feed(self, data: bytes) -> bool:
        """Parse some bytes, and say whether a request made progress. A trickling head does not.

        Raises Fault if the data cannot be read, after which no further request can be found.
        """
        self._has_progressed = False
        try:
            self._feed_past_upgrades(data)
        except httptools.HttpParserCallbackError as error:
            # httptools wraps what a callback raises, which is either a refusal or a bug of ours.
            raise error.__context__ or error from None
        except httptools.HttpParserError as error:
            if not self._is_in_body:
                raise not_http(str(error)) from None
            hint = "send each chunk as its size in hexadecimal, CRLF, its bytes and CRLF"
            raise malformed(f"the request's chunked body is not valid: {error}", hint) from None
        # httptools keeps an unfinished header or trailer to itself. A piece that has some of a
        # body, or the start of a request, is not counted here.
        self._waiting_bytes = 0 if self._has_progressed else self._waiting_bytes + len(data)
        if self._waiting_bytes > self._max_head_bytes:
            raise self._too_large()
        return self._has_progressed

    def partial_head(self) -> RequestHead:
        """Return what is known of an unreadable head, so that its refusal can be traced."""
        method = path = b""
        if self.is_in_head and self._target:
            method = self._parser.get_method()
            with suppress(Fault):
                _, path = split_target(method, self._target)
        headers = self._headers if self.is_in_head else {}
        return RequestHead(method, path, headers, keeps_alive=False, is_http_1_0=False)

    def close(self) -> None:
        """Break the reference cycles with httptools and the connection, to free all at once."""
        del self._parser, self._events

    def on_message_begin(self) -> None:
        self._target, self._headers, self._head_bytes = b"", {}, 0
        self.is_in_head = self._has_progressed = True

    def on_url(self, part: bytes) -> None:
        self._target += part
        self._head_bytes += len(part)
        if self._head_bytes > self._max_head_bytes:
            raise self._too_large()

    def on_header(self, name: bytes, value: bytes) -> None:
        self._head_bytes += len(name) + len(value) + HEADER_OVERHEAD_BYTES
        if self._head_bytes > self._max_head_bytes:
            raise self._too_large()
        # A trailer is not a header: it comes after the checks, ours and a proxy's.
        if self.is_in_head:
            name, value = name.lower(), value.rstrip()
            known = self._headers.get(name)
            self._headers[name] = value if known is None else b"%b, %b" % (known, value)

    def on_headers_complete(self) -> None:
        parser, headers = self._parser, self._headers
        method, version = parser.get_method(), parser.get_http_version()
        validate_head(method, version, headers)
        authority, path = split_target(method, self._target)
        if authority is not None:
            # RFC 9112 has the URL override Host. Routing and access checks see only the result.
            headers[b"host"] = authority
        self.is_in_head, self._is_in_body, self._has_progressed = False, True, True
        if not parser.should_upgrade():
            head = RequestHead(method, path, headers, parser.should_keep_alive(), version == "1.0")
            self._events.on_head(head)

    def on_body(self, chunk: bytes) -> None:
        self._has_progressed = True
        self._events.on_body(chunk)

    def on_message_complete(self) -> None:
        self._is_in_body = False
        self._events.on_end()

    def _feed_past_upgrades(self, data: bytes | memoryview) -> None:
        while True:
            try:
                self._parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                data = memoryview(data)[upgrade.args[0] :]
            self._decline_upgrade()

    def _decline_upgrade(self) -> None:
        """Parse the head again without its offer, since httptools skips the body after one.

        Java's client and `curl --http2` offer HTTP/2 in this way.
        """
        self._headers.pop(b"upgrade", None)
        method, version = self._parser.get_method(), self._parser.get_http_version().encode()
        lines = b"".join(b"%b: %b\r\n" % header for header in self._headers.items())
        self._parser = httptools.HttpRequestParser(self)
        self._parser.feed_data(b"%b %b HTTP/%b\r\n%b\r\n" % (method, self._target, version, lines))

    def _too_large(self) -> Fault:
        limit = self._max_head_bytes
        if self._is_in_body:
            part, subject = "trailers", "trailers or chunk extensions are"
        elif len(self._target) > limit // 2:
            part, subject = "target", "URL is"
        else:
            part, subject = "headers", "headers are"
        problem = f"the request's {subject} larger than {{}} bytes"
        return too_large(problem, "--max-header-bytes", limit, oversized_part=part)
