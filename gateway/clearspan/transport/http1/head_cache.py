"""Remembers the heads that have been parsed.

A client sends the same head with request after request, and on a small model, parsing it is a
quarter of the work. The cache holds only what the parser made of the bytes. Routing and access
checks still run for each request.
"""

import re
from contextlib import suppress
from functools import lru_cache

from msgspec.structs import replace

from clearspan_engines.findings.finding import Fault

from .heads import RequestHead
from .parser import RequestParser

END_OF_HEAD = b"\r\n\r\n"
MAX_CACHED_BYTES = 2048
_NEED_THE_PARSER = frozenset((b"transfer-encoding", b"expect"))
# A traceparent is new with each request, so the cache's key has a blank one in its place.
_TRACEPARENT = re.compile(rb"\r\n[Tt]raceparent: ([-0-9a-f]{55})\r\n")
_BLANK_TRACEPARENT = b"-" * 55


def cached_head(text: bytes, max_head_bytes: int) -> RequestHead | None:
    """Parse the bytes up to the first empty line, if they are a plain POST with a body.

    Anything else gives None, and is left to the connection's own parser.
    """
    match = _TRACEPARENT.search(text) if text.find(b"raceparent") >= 0 else None
    if match is None:
        return _parse(text, max_head_bytes)
    blanked = text[: match.start(1)] + _BLANK_TRACEPARENT + text[match.end(1) :]
    head = _parse(blanked, max_head_bytes)
    if head is None or head.headers.get(b"traceparent") != _BLANK_TRACEPARENT:
        return None
    return replace(head, headers=head.headers | {b"traceparent": match[1]}, is_shared=False)


@lru_cache(maxsize=2048)
def _parse(text: bytes, max_head_bytes: int) -> RequestHead | None:
    # A parser may take a bare line feed for a line's end, and so find the head's end elsewhere.
    if not text.startswith(b"POST ") or text.count(b"\n") != text.count(b"\r\n"):
        return None
    catcher = _HeadCatcher()
    parser = RequestParser(catcher, max_head_bytes)
    with suppress(Fault):
        parser.feed(text)
    parser.close()
    head = catcher.head
    # The connection's parser must see the last request, so that it reads none after it.
    if head is None or not head.keeps_alive or not _NEED_THE_PARSER.isdisjoint(head.headers):
        return None
    length = int(head.headers.get(b"content-length", 0))
    return replace(head, body_bytes=length, is_shared=True) if length else None


class _HeadCatcher:
    head: RequestHead | None = None

    def on_head(self, head: RequestHead) -> None:
        self.head = head

    def on_body(self, chunk: bytes) -> None:
        pass

    def on_end(self) -> None:
        pass
