"""How a gRPC call ended, as its trailers."""

import json
from base64 import b64encode
from collections.abc import Iterable
from typing import Any

from google.rpc import error_details_pb2, status_pb2
from grpc import StatusCode

from clearspan_engines.findings.finding import Finding, Status

from ...tracing import relay
from ...tracing.records import Record, ServedModel
from ...transport.http2.session import HeaderFields
from ..errors import GRPC_MESSAGE_BYTES, ErrorFormat, grpc_text

GRPC_STATUS: dict[Status, StatusCode] = {
    "UNKNOWN": StatusCode.UNKNOWN,
    "INTERNAL": StatusCode.INTERNAL,
    "NOT_FOUND": StatusCode.NOT_FOUND,
    "INVALID_ARG": StatusCode.INVALID_ARGUMENT,
    "UNAVAILABLE": StatusCode.UNAVAILABLE,
    "UNSUPPORTED": StatusCode.UNIMPLEMENTED,
    "ALREADY_EXISTS": StatusCode.ALREADY_EXISTS,
    "CANCELLED": StatusCode.CANCELLED,
    "TOO_LARGE": StatusCode.RESOURCE_EXHAUSTED,
    "UNAUTHENTICATED": StatusCode.UNAUTHENTICATED,
    "FORBIDDEN": StatusCode.PERMISSION_DENIED,
}
# Clients drop trailers past 8 KiB at random. With the message twice, and base64, this keeps all
# of them under 6 KiB.
_MAX_METADATA_BYTES = 2000
_MAX_VALUE_BYTES = 600
_ENTRY_OVERHEAD_BYTES = 8
# Optional trailers may fill what a long error leaves of this, which is safely below 8 KiB.
_MAX_TRAILER_BYTES = 7400

OK: HeaderFields = ((b"grpc-status", b"0"),)
DEADLINE_EXCEEDED: HeaderFields = ((b"grpc-status", b"4"), (b"grpc-message", b"Deadline Exceeded"))


def success(record: Record) -> HeaderFields:
    """Return the trailers of a call that succeeded, with the ids of its trace."""
    return OK + _ids(record)


def failure(finding: Finding, record: Record | None, errors: ErrorFormat) -> HeaderFields:
    """Return the trailers for a finding: its code, its text and a google.rpc.ErrorInfo."""
    code = GRPC_STATUS[finding.status].value[0]
    text = errors.grpc_message(finding, record, is_trailer=True)
    message = grpc_text(text).encode()
    fields = [(b"grpc-status", b"%d" % code), (b"grpc-message", message)]
    # The details repeat the message, so there is no room for them beside a model's long text.
    if len(message) <= GRPC_MESSAGE_BYTES:
        details = status_pb2.Status(code=code, message=text)
        details.details.add().Pack(_error_info(errors.visible(finding), record))
        encoded = b64encode(details.SerializeToString()).rstrip(b"=")
        fields.append((b"grpc-status-details-bin", encoded))
    return tuple(fields) + (_ids(record) if record else ())


def with_served_by(trailers: HeaderFields, models: Iterable[ServedModel]) -> HeaderFields:
    """Add the trailer that tells a gateway which models ran, as far as there is room for it."""
    room = _MAX_TRAILER_BYTES - sum(len(name) + len(value) for name, value in trailers)
    listed = relay.format_served_by(models, min(room, relay.MAX_SERVED_BY_BYTES))
    return (*trailers, (relay.SERVED_BY.encode(), listed)) if listed else trailers


def with_tokens(trailers: HeaderFields, tokens: str) -> HeaderFields:
    """Add the trailer that tells a gateway a call's tokens, if it had any."""
    return (*trailers, (relay.TOKENS.encode(), tokens.encode())) if tokens else trailers


def _ids(record: Record) -> HeaderFields:
    return (b"x-trace-id", record.trace_id.encode()), (b"x-span-id", record.span_id.encode())


def _error_info(finding: Finding, record: Record | None) -> Any:
    info = error_details_pb2.ErrorInfo(reason=finding.code, domain="clearspan")
    ids = {"trace_id": record.trace_id, "span_id": record.span_id} if record else {}
    room = _MAX_METADATA_BYTES
    for key, value in (
        ids | {"code": finding.code, "hint": finding.hint} | dict(finding.context)
    ).items():
        data = (value if isinstance(value, str) else json.dumps(value)).encode()[:_MAX_VALUE_BYTES]
        if (size := len(key) + len(data) + _ENTRY_OVERHEAD_BYTES) <= room:
            room -= size
            info.metadata[key] = data.decode(errors="ignore")
    return info
