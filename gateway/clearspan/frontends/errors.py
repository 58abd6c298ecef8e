"""Turns a finding into the status, message and JSON document that a client gets."""

import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from clearspan_engines.findings.catalogue.requests import REQUEST_HALF_SENT
from clearspan_engines.findings.finding import Finding, Status

from ..privacy.plain_errors import plain_finding
from ..text import printable
from ..tracing.records import Record

HTTP_STATUS: dict[Status, int] = {
    "UNKNOWN": 500,
    "INTERNAL": 500,
    "NOT_FOUND": 404,
    "INVALID_ARG": 400,
    "UNAVAILABLE": 503,
    "UNSUPPORTED": 501,
    "ALREADY_EXISTS": 409,
    "CANCELLED": 499,
    "TOO_LARGE": 413,
    "UNAUTHENTICATED": 401,
    "FORBIDDEN": 403,
}
JSON = b"content-type: application/json\r\n"
GRPC_MESSAGE_BYTES = 1024
# gRPC clients drop trailers past 8 KiB at random, so this is near the most that can be sent.
_PLAIN_GRPC_MESSAGE_BYTES = 7000
_STATUS_OF_OVERSIZED_PART = {"headers": 431, "trailers": 431, "target": 414}
# gRPC leaves these unescaped in a status message. Space is left out, as some proxies encode it.
_UNRESERVED = "".join(chr(code) for code in range(0x21, 0x7F) if chr(code) != "%")


def http_status(finding: Finding) -> int:
    if status := _STATUS_OF_OVERSIZED_PART.get(finding.context.get("oversized_part", "")):
        return status
    return 408 if finding.code == REQUEST_HALF_SENT.name else HTTP_STATUS[finding.status]


@dataclass(frozen=True)
class ErrorFormat:
    """Puts findings into words for clients, in the form that --error-text asks for."""

    is_plain: bool = False

    def visible(self, finding: Finding) -> Finding:
        """Return the part of the finding that a client may see."""
        return plain_finding(finding) if self.is_plain else finding

    def text(self, finding: Finding, record: Record | None, *, for_trailer: bool = False) -> str:
        """Word the message, which is all that most clients show. A gRPC trailer's is cut short."""
        if not self.is_plain:
            return _explained_line(finding, record, for_trailer=for_trailer)
        text = finding.verbatim or _one_line(plain_finding(finding).message)
        return _shorten(text, _PLAIN_GRPC_MESSAGE_BYTES) if for_trailer else text

    def document(self, finding: Finding, record: Record | None) -> dict[str, Any]:
        """Make the JSON body of an HTTP error."""
        visible = self.visible(finding)
        return {
            "error": self.text(finding, record),
            "code": visible.code,
            "hint": visible.hint,
            "context": visible.context,
            "trace_id": record.trace_id if record else None,
            "span_id": record.span_id if record else None,
        }


def grpc_text(text: str) -> str:
    """Percent-encode a status message. HTTP/2 allows no space at either end of a value."""
    encoded = quote(text, safe=_UNRESERVED + " ", errors="replace")
    return re.sub("^ | $", "%20", encoded)


def _explained_line(finding: Finding, record: Record | None, *, for_trailer: bool) -> str:
    """Join the cause, where it happened, and the command to run next."""
    cause = _one_line(finding.message)
    where = printable(str(finding.context.get("where", "")))[-200:]
    place = f" [{where}]" if where and where not in cause else ""
    pointer = f" (clearspan why {record.span_id})" if record else ""
    if for_trailer:
        place = place if _encoded_size(place) < GRPC_MESSAGE_BYTES // 3 else ""
        cause = _shorten(cause, GRPC_MESSAGE_BYTES - _encoded_size(place + pointer))
    return cause + place + pointer


def _one_line(text: str) -> str:
    return printable(" ".join(text.splitlines()))


def _encoded_size(text: str) -> int:
    return len(quote(text, safe=_UNRESERVED, errors="replace"))


def _shorten(text: str, limit: int) -> str:
    if _encoded_size(text[: limit + 1]) <= limit:
        return text
    size = len("...")
    for length, character in enumerate(text):
        size += _encoded_size(character)
        if size > limit:
            return text[:length] + "..."
    return text


def error_headers(finding: Finding) -> bytes:
    """Return the header lines of an HTTP error response."""
    return JSON + (b"www-authenticate: Bearer\r\n" if finding.status == "UNAUTHENTICATED" else b"")
