"""A finding as a gRPC status."""

import json
from typing import Any, NoReturn

from google.rpc import error_details_pb2, status_pb2
from grpc import StatusCode

from clearspan_engines.contract.findings import Finding, Status

from ...tracing.records import Record
from ..errors import error_line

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


def id_trailers(record: Record) -> tuple[tuple[str, str], ...]:
    return (("x-trace-id", record.trace_id), ("x-span-id", record.span_id))


async def abort(context: Any, finding: Finding, record: Record | None) -> NoReturn:
    code, line = GRPC_STATUS[finding.status], error_line(finding, record, for_grpc=True)
    status = status_pb2.Status(code=code.value[0], message=line)
    status.details.add().Pack(_error_info(finding, record))
    details = ("grpc-status-details-bin", status.SerializeToString())
    await context.abort(code, line, (*(id_trailers(record) if record else ()), details))
    raise AssertionError("abort raises")


def _error_info(finding: Finding, record: Record | None) -> Any:
    info = error_details_pb2.ErrorInfo(reason=finding.code, domain="clearspan")
    ids = {"trace_id": record.trace_id, "span_id": record.span_id} if record else {}
    room = _MAX_METADATA_BYTES
    for key, value in (
        ids | {"code": finding.code, "hint": finding.hint} | finding.context
    ).items():
        data = (value if isinstance(value, str) else json.dumps(value)).encode()[:_MAX_VALUE_BYTES]
        if (size := len(key) + len(data) + _ENTRY_OVERHEAD_BYTES) <= room:
            room -= size
            info.metadata[key] = data.decode(errors="ignore")
    return info
