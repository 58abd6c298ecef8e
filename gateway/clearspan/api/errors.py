"""A finding as a client gets it."""

from typing import Any
from urllib.parse import quote

from clearspan_engines.contract.catalogue.requests import (
    MALFORMED_REQUEST,
    REQUEST_HALF_SENT,
    REQUEST_TOO_LARGE,
)
from clearspan_engines.contract.findings import Fault, Finding, Status

from ..diagnosis.text import printable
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
_GRPC_MESSAGE_BYTES = 1024
# What gRPC leaves as it is in a status message, less the space, which some proxies encode.
_UNRESERVED = "".join(chr(code) for code in range(0x21, 0x7F) if chr(code) != "%")


def malformed(message: str, hint: str, **context: Any) -> Fault:
    return Fault(MALFORMED_REQUEST(message, hint, **context))


def too_large(problem: str, flag: str, limit: int) -> Fault:
    """`problem` has `{}` where the limit goes."""
    before, _, after = problem.rpartition("{}")
    message = f"{before}{limit}{after}, the value of {flag}"
    return Fault(
        REQUEST_TOO_LARGE(message, f"send less, or raise {flag}", setting=flag, limit=limit)
    )


def half_sent(problem: str, limit_secs: float) -> Finding:
    return REQUEST_HALF_SENT(
        f"{problem}; --half-sent-secs is {limit_secs:g}",
        "check the client's network, and that it sends as many bytes as it declares",
        setting="--half-sent-secs",
        limit=limit_secs,
    )


def http_status(finding: Finding) -> int:
    return 408 if finding.code == REQUEST_HALF_SENT.name else HTTP_STATUS[finding.status]


def error_line(finding: Finding, record: Record | None, *, for_grpc: bool = False) -> str:
    """One line, which is all that most clients show: the cause, where, and what to run next."""
    cause = printable(" ".join(finding.message.splitlines()))
    where = printable(str(finding.context.get("where", "")))[-200:]
    place = f" [{where}]" if where and where not in cause else ""
    pointer = f" (clearspan why {record.span_id})" if record else ""
    if for_grpc:
        place = place if _encoded_size(place) < _GRPC_MESSAGE_BYTES // 3 else ""
        cause = _shorten(cause, _GRPC_MESSAGE_BYTES - _encoded_size(place + pointer))
    return cause + place + pointer


def error_document(finding: Finding, record: Record | None) -> dict[str, Any]:
    return {
        "error": error_line(finding, record),
        "code": finding.code,
        "hint": finding.hint,
        "context": finding.context,
        "trace_id": record.trace_id if record else None,
        "span_id": record.span_id if record else None,
    }


def grpc_text(text: str) -> str:
    return quote(text.strip(), safe=_UNRESERVED + " ", errors="replace")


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
