"""Writes a trace in OTLP's JSON encoding, for `clearspan trace --otlp`.

Protobuf's own JSON will not do, because OTLP spells IDs in hex where protobuf uses base64.
"""

import json
import math
from collections.abc import Mapping
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanLimits
from opentelemetry.trace import SpanContext, format_span_id, format_trace_id

from ..tracing.schema import Document
from ..tracing.spans import PRIVATE_EVENTS
from .conversion import SpanConverter, Value

_NO_LIMITS = SpanLimits(*[SpanLimits.UNSET] * 8)


def otlp_document(trace: Mapping[str, Any], version: str, *, logs: bool = False) -> Document:
    """Convert a trace of the debug API to an ExportTraceServiceRequest.

    The result is meant for other systems, so it has models' logs only if `logs` asks for them.
    """
    resource = Resource({"service.name": "clearspan", "service.version": version})
    converter = SpanConverter(resource, version, _NO_LIMITS)
    # The first finding with a span's code gives its message. Without one, the code stands in.
    codes = (span["attributes"].get("error.type", "") for span in trace["spans"])
    messages = {code: code for code in codes}
    messages |= {finding["code"]: finding["message"] for finding in reversed(trace["findings"])}
    end_ns = trace["start_ns"] + trace["duration_ns"]
    tracestate = trace.get("tracestate", "")  # A server of an earlier release gives none.
    spans = []
    for span in trace["spans"]:
        running = {"clearspan.running": True} if span["status"] == "running" else {}
        events = [event for event in span["events"] if logs or event["name"] not in PRIVATE_EVENTS]
        shown = span | {"attributes": span["attributes"] | running, "events": events}
        spans.append(
            _span(converter.convert(shown, trace["trace_id"], end_ns, messages, tracestate))
        )
    scope = {"name": "clearspan", "version": version}
    return {
        "resourceSpans": [
            {
                "resource": {"attributes": _key_values(resource.attributes)},
                "scopeSpans": [{"scope": scope, "spans": spans}],
            }
        ]
    }


def _span(span: ReadableSpan) -> Document:
    encoded = {
        **_ids(span.context),
        "parentSpanId": format_span_id(span.parent.span_id) if span.parent else "",
        "name": span.name,
        "kind": span.kind.value + 1,  # OTLP keeps 0 for "unspecified", which the SDK does not have.
        "startTimeUnixNano": str(span.start_time),
        "endTimeUnixNano": str(span.end_time),
        "attributes": _key_values(span.attributes),
        "events": [
            {
                "timeUnixNano": str(event.timestamp),
                "name": event.name,
                "attributes": _key_values(event.attributes),
            }
            for event in span.events
        ],
        "links": [_ids(link.context) for link in span.links],
    }
    if tracestate := span.context.trace_state.to_header():
        encoded["traceState"] = tracestate
    if not span.status.is_ok:
        status = span.status
        encoded["status"] = {"code": status.status_code.value, "message": status.description}
    return encoded


def _ids(context: SpanContext) -> Document:
    return {"traceId": format_trace_id(context.trace_id), "spanId": format_span_id(context.span_id)}


def _key_values(attributes: Mapping[str, Any] | None) -> list[Document]:
    return [{"key": key, "value": _any_value(value)} for key, value in (attributes or {}).items()]


def _any_value(value: Value) -> Document:
    match value:
        case bool():
            return {"boolValue": value}
        case int():
            return {"intValue": str(value)}
        case float():  # JSON has no NaN, so protobuf spells it as a string.
            return {"doubleValue": value if math.isfinite(value) else json.dumps(value)}
        case str():
            return {"stringValue": value}
    return {"arrayValue": {"values": [_any_value(item) for item in value]}}
