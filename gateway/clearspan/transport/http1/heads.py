"""A request's line and headers, and the memory of those that a port has read before.

A client sends the same head with request after request. What was learnt from one holds for all
that are equal byte for byte, and on a small model, reading a head is a quarter of the work.
"""

import re
from collections.abc import Callable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

Headers = dict[bytes, bytes]  # by lower-case name

END_OF_HEAD = b"\r\n\r\n"
MAX_REMEMBERED_BYTES = 2048
_MAX_REMEMBERED = 2048
_NEED_THE_PARSER = frozenset((b"transfer-encoding", b"expect"))
_TRACEPARENT = re.compile(rb"\r\n[Tt]raceparent: ([-0-9a-f]{55})\r\n")


class Head(Struct, gc=False):
    method: bytes
    target: bytes  # The path and query, even if the client sent a whole URL.
    headers: Headers
    keeps_alive: bool
    is_old: bool  # HTTP/1.0
    # Makes a connection's handler. It is set if any request with this head would be let in.
    reopen: Callable[[Any], Any] | None = None
    body_bytes: int = 0  # set once it is remembered


class KnownHeads(dict[bytes | tuple[bytes, bytes], Head]):
    """By their bytes, with the empty line; or by the bytes on each side of their traceparent."""

    def remember(self, text: bytes, head: Head) -> None:
        """`text` is what came, up to its first empty line."""
        length = head.headers.get(b"content-length")
        # The parser must see the last request of a connection, so that it reads none after it.
        is_wanted = head.reopen and head.keeps_alive and _NEED_THE_PARSER.isdisjoint(head.headers)
        if not (is_wanted and length and _is_one_head(text, head)):
            return
        if len(self) >= _MAX_REMEMBERED:
            self.clear()
        head.body_bytes = int(length)
        if (traceparent := head.headers.get(b"traceparent")) is None:
            self[text] = head
        elif (match := _TRACEPARENT.search(text)) and match[1] == traceparent:
            self[text[: match.start(1)], text[match.end(1) :]] = head

    def with_new_traceparent(self, text: bytes) -> Head | None:
        """A known head but for that value, which is new with each request."""
        match = _TRACEPARENT.search(text)
        known = match and self.get((text[: match.start(1)], text[match.end(1) :]))
        if not (match and known):
            return None
        return replace(known, headers=known.headers | {b"traceparent": match[1]}, reopen=None)


def _is_one_head(text: bytes, head: Head) -> bool:
    """A parser may skip empty lines before a request, or take a bare line feed for a line's end."""
    has_plain_lines = text.count(b"\n") == text.count(b"\r") == text.count(b"\r\n")
    return has_plain_lines and text.startswith(head.method) and text.endswith(END_OF_HEAD)
