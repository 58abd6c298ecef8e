"""Spans in OpenTelemetry's terms, for `clearspan trace --otlp` and for the exporter alike."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from ..tracing.spans import Span

Scalar = str | bool | int | float
Value = Scalar | list[str] | list[bool] | list[int] | list[float]

KINDS = {"internal": 1, "server": 2, "client": 3}
STATUS_ERROR = 2
_SERVED_KINDS = ("http", "grpc", "grpc_stream")
_GRPC_SERVER_ERRORS = {
    "UNKNOWN",
    "DEADLINE_EXCEEDED",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
}


def flatten(attributes: Mapping[str, Any]) -> dict[str, Value]:
    """Most backends index only scalars and lists of them: `clearspan.inputs.0.shape`."""
    flat: dict[str, Value] = {}
    _flatten_into(flat, "", attributes.items())
    return flat


def _flatten_into(flat: dict[str, Value], prefix: str, pairs: Iterable[tuple[Any, Any]]) -> None:
    for name, value in pairs:
        key = f"{prefix}{name}"
        if type(value) is str or _is_scalar(value):
            flat[key] = value
        elif isinstance(value, dict):
            _flatten_into(flat, f"{key}.", value.items())
        elif isinstance(value, (list, tuple)):
            if len(set(map(type, value))) <= 1 and all(map(_is_scalar, value)):
                flat[key] = list(value)
            else:
                _flatten_into(flat, f"{key}.", enumerate(value))
        elif value is not None:
            flat[key] = str(value)


def _is_scalar(value: object) -> bool:
    if isinstance(value, int):
        return -(2**63) <= value < 2**63
    return isinstance(value, (str, float))


def span_kind(span: Span) -> Literal["server", "client", "internal"]:
    attributes = span["attributes"]
    if attributes.get("clearspan.request.kind") in _SERVED_KINDS:
        return "server"
    return "client" if attributes.get("clearspan.batch.reason") == "remote" else "internal"


def is_error(span: Span) -> bool:
    """By OpenTelemetry's conventions, a client's mistake is not an error of the server's span."""
    if span["status"] != "error":
        return False
    attributes = span["attributes"]
    if span_kind(span) == "server":
        if status := attributes.get("http.response.status_code"):
            return not 400 <= status < 500  # a stream can fail after its 200
        if (code := attributes.get("rpc.status_code", "OK")) != "OK":
            return code in _GRPC_SERVER_ERRORS
    return True


def otlp_document(trace: Mapping[str, Any], version: str, *, logs: bool = False) -> dict[str, Any]:
    """A trace of the debug API as an ExportTraceServiceRequest, in OTLP's JSON encoding.

    The result is meant for other systems, so it has models' logs only if `logs` asks for them.
    """
    resource = {"service.name": "clearspan", "service.version": version}
    scope = {"name": "clearspan", "version": version}
    spans = [_span(span, trace, logs) for span in trace["spans"]]
    return {
        "resourceSpans": [
            {
                "resource": {"attributes": _key_values(resource)},
                "scopeSpans": [{"scope": scope, "spans": spans}],
            }
        ]
    }


def _span(span: Span, trace: Mapping[str, Any], logs: bool) -> dict[str, Any]:
    # OTLP has no open spans, so one that is running ends at the moment when it was read.
    end_ns = span["end_ns"] or max(span["start_ns"], trace["start_ns"] + trace["duration_ns"])
    running = {"clearspan.running": True} if span["status"] == "running" else {}
    encoded = {
        "traceId": trace["trace_id"],
        "spanId": span["span_id"],
        "parentSpanId": span["parent_id"] or "",
        "name": span["name"],
        "kind": KINDS[span_kind(span)],
        "startTimeUnixNano": str(span["start_ns"]),
        "endTimeUnixNano": str(end_ns),
        "attributes": _key_values(span["attributes"] | running),
        "events": [
            {
                "timeUnixNano": str(event["time_ns"]),
                "name": event["name"],
                "attributes": _key_values(event["attributes"]),
            }
            for event in span["events"]
            if logs or event["name"] != "log"
        ],
        "links": [
            {"traceId": link["trace_id"], "spanId": link["span_id"]}
            for link in span["links"]
            if "trace_id" in link
        ],
    }
    if is_error(span):
        message = _message(span["attributes"].get("error.type", ""), trace["findings"])
        encoded["status"] = {"code": STATUS_ERROR, "message": message}
    return encoded


def _message(code: str, findings: Sequence[Mapping[str, Any]]) -> str:
    return next((finding["message"] for finding in findings if finding["code"] == code), code)


def _key_values(attributes: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [{"key": key, "value": _any_value(value)} for key, value in flatten(attributes).items()]


def _any_value(value: Value) -> dict[str, Any]:
    match value:
        case bool():
            return {"boolValue": value}
        case int():
            return {"intValue": str(value)}
        case float():  # JSON has no NaN, so protobuf spells it as a string
            return {"doubleValue": value if math.isfinite(value) else json.dumps(value)}
        case str():
            return {"stringValue": value}
    return {"arrayValue": {"values": [_any_value(item) for item in value]}}
