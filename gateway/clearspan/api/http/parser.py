"""Reads HTTP/1.1 requests with httptools, and holds their heads to the limit on size."""

from typing import Any, Protocol

import httptools

from clearspan_engines.contract.findings import Finding

from ..errors import malformed, too_large
from .heads import Head, Headers

_HEADER_OVERHEAD_BYTES = 32  # as HTTP/2 counts them, which bounds their number too


class Listener(Protocol):
    def on_head(self, head: Head) -> None: ...
    def on_body(self, chunk: bytes) -> None: ...
    def on_end(self) -> None: ...


class UnreadableError(Exception):
    """There is no way to find the next request either."""

    def __init__(self, status: int, finding: Finding) -> None:
        super().__init__(finding.message)
        self.status = status
        self.finding = finding


class RequestParser:
    """The `on_` methods are httptools' callbacks."""

    def __init__(self, listener: Listener, max_head_bytes: int) -> None:
        self._listener = listener
        self._max_head_bytes = max_head_bytes
        self._parser: Any = httptools.HttpRequestParser(self)
        self._target = b""
        self._headers: Headers = {}
        self._head_bytes = self._waiting_bytes = 0
        self._has_moved_on = False
        self.is_in_head = False

    def feed(self, data: bytes) -> bool:
        """Returns whether a request has moved on. A head that trickles in has not.

        Raises UnreadableError.
        """
        limit, self._has_moved_on = self._max_head_bytes, False
        try:
            try:
                self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserUpgrade:
            raise _not_http("it asks for a tunnel, or for several upgrades at once") from None
        except httptools.HttpParserError as error:
            if self._head_bytes <= limit:
                raise _not_http(str(error)) from None
        # httptools keeps an unfinished header or trailer to itself. A piece that has some of a
        # body, or the start of a request, is not counted here.
        self._waiting_bytes = 0 if self._has_moved_on else self._waiting_bytes + len(data)
        if self._head_bytes > limit or self._waiting_bytes > limit:
            problem = "the request's headers are larger than {} bytes"
            raise UnreadableError(431, too_large(problem, "--max-header-bytes", limit).finding)
        return self._has_moved_on

    def close(self) -> None:
        del self._parser, self._listener  # each refers to this

    def on_message_begin(self) -> None:
        self._target, self._headers, self._head_bytes = b"", {}, 0
        self.is_in_head = self._has_moved_on = True

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._head_bytes += len(name) + len(value) + _HEADER_OVERHEAD_BYTES
        # A trailer is not a header: it comes after the checks, ours and a proxy's.
        if not self.is_in_head or self._head_bytes > self._max_head_bytes:
            return
        name = name.lower()
        known = self._headers.get(name)
        self._headers[name] = value if known is None else b"%b, %b" % (known, value)

    def on_headers_complete(self) -> None:
        self.is_in_head, self._has_moved_on = False, True
        self._head_bytes += len(self._target)
        if self._head_bytes > self._max_head_bytes:
            raise OverflowError  # stops the parser
        parser = self._parser
        if not parser.should_upgrade():
            method, keeps_alive = parser.get_method(), parser.should_keep_alive()
            is_old = parser.get_http_version() == "1.0"
            self._listener.on_head(Head(method, self._target, self._headers, keeps_alive, is_old))

    def on_body(self, chunk: bytes) -> None:
        self._has_moved_on = True
        self._listener.on_body(chunk)

    def on_message_complete(self) -> None:
        self._listener.on_end()

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client and `curl --http2` offer HTTP/2 with a body, which httptools skips."""
        self._headers.pop(b"upgrade", None)
        lines = b"".join(b"%b: %b\r\n" % header for header in self._headers.items())
        head = b"%b %b HTTP/1.1\r\n%b\r\n" % (self._parser.get_method(), self._target, lines)
        self._parser = httptools.HttpRequestParser(self)
        self._parser.feed_data(head + rest)


def _not_http(problem: str) -> UnreadableError:
    hint = "this port speaks HTTP/1.1; gRPC has a port of its own"
    return UnreadableError(400, malformed(f"the request is not HTTP: {problem}", hint).finding)
