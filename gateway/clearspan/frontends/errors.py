"""Turns a finding into the status, message and JSON document that a client gets."""

import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from clearspan_engines.findings.catalogue.lifecycles import MODEL_ERROR
from clearspan_engines.findings.catalogue.remotes import REMOTE_UNAVAILABLE
from clearspan_engines.findings.catalogue.requests import (
    OVERLOADED,
    QUEUE_FULL,
    QUEUE_TIMEOUT,
    REQUEST_HALF_SENT,
    SERVER_STOPPING,
    TOO_MANY_CONNECTIONS,
)
from clearspan_engines.findings.finding import Finding, Status

from ..privacy.plain_errors import plain_finding
from ..text import printable
from ..tracing.records import Record
from ..transport.grpc.hints import HINT_LEAD
from ..workers.retry_after import RETRY_AFTER_KEY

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
# A shorter piece of a hint would say nothing.
_MIN_HINT_BYTES = 100
_STATUS_OF_OVERSIZED_PART = {"headers": 431, "trailers": 431, "target": 414}
# These refusals pass by themselves, and are safe to retry, but nothing tells when they will pass.
_USUAL_RETRY_AFTER_SECS = {
    OVERLOADED.name: 1,
    QUEUE_FULL.name: 1,
    QUEUE_TIMEOUT.name: 1,
    TOO_MANY_CONNECTIONS.name: 1,
    SERVER_STOPPING.name: 1,
    REMOTE_UNAVAILABLE.name: 5,
}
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

    def text(self, finding: Finding, record: Record | None) -> str:
        """Word the message of an HTTP error, whose hint has a field of its own."""
        if self.is_plain:
            return finding.verbatim or _one_line(plain_finding(finding).message)
        cause = _one_line(finding.message)
        return cause + _place(finding, cause) + _pointer(record)

    def grpc_message(self, finding: Finding, record: Record | None, *, is_trailer: bool) -> str:
        """Word a gRPC error. It includes the hint, because most clients show only the message."""
        if not self.is_plain:
            return _explained_grpc_line(finding, record)
        visible = plain_finding(finding)
        text = finding.verbatim or _one_line(visible.message)
        text += _hint_within(visible, GRPC_MESSAGE_BYTES - _encoded_size(text[:GRPC_MESSAGE_BYTES]))
        # On a stream an error is a message like any other, so a model's own text need not be cut.
        return _shorten(text, _PLAIN_GRPC_MESSAGE_BYTES) if is_trailer else text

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


def _explained_grpc_line(finding: Finding, record: Record | None) -> str:
    """Join the cause, where it happened, the hint and the command to run next, within the limit."""
    cause = _one_line(finding.message)
    place, pointer = _place(finding, cause), _pointer(record)
    place = place if _encoded_size(place) < GRPC_MESSAGE_BYTES // 3 else ""
    room = GRPC_MESSAGE_BYTES - _encoded_size(place + pointer)
    # The hint gets what the cause leaves, and a long cause gives up a third of the room to it.
    hint = _hint_within(finding, max(room // 3, room - _encoded_size(cause[:room])))
    return _shorten(cause, room - _encoded_size(hint)) + place + hint + pointer


def _place(finding: Finding, cause: str) -> str:
    where = printable(str(finding.context.get("where", "")))[-200:]
    return f" [{where}]" if where and where not in cause else ""


def _pointer(record: Record | None) -> str:
    return f" (clearspan why {record.span_id})" if record else ""


def _hint_within(finding: Finding, limit: int) -> str:
    """Word the hint as the end of a message. An error that a model chose to give has none."""
    is_models_own = finding.verbatim or finding.code == MODEL_ERROR.name
    if is_models_own or not finding.hint or limit < _MIN_HINT_BYTES:
        return ""
    return _shorten(HINT_LEAD + _one_line(finding.hint), limit)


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
    lines = (f"{name}: {value}\r\n" for name, value in advice_headers(finding).items())
    return JSON + "".join(lines).encode()


def advice_headers(finding: Finding) -> dict[str, str]:
    """Return the headers that tell a refused client how to authenticate, or when to try again."""
    if finding.status == "UNAUTHENTICATED":
        return {"www-authenticate": "Bearer"}
    secs = finding.context.get(RETRY_AFTER_KEY) or _USUAL_RETRY_AFTER_SECS.get(finding.code)
    return {"retry-after": f"{secs:d}"} if secs and finding.status == "UNAVAILABLE" else {}
