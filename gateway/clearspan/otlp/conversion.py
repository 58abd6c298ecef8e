"""Converts our spans to the OpenTelemetry SDK's, for export and for `clearspan trace --otlp`.

The spans have ended and have their IDs already, so they do not pass through a `Tracer`. They are
built as `ReadableSpan`s, which is what the SDK's exporters and its encoder take.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan, SpanLimits
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, SpanKind, Status, StatusCode, TraceState

from ..tracing.records import CLIENT_KINDS
from ..tracing.spans import Span

Scalar = str | bool | int | float
Value = Scalar | list[str] | list[bool] | list[int] | list[float]

_GRPC_SERVER_ERRORS = {
    "UNKNOWN",
    "DEADLINE_EXCEEDED",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
}


class _LimitedSpan(ReadableSpan):
    """A span that was cut to the limits beforehand, and says how much was left out."""

    dropped_attributes = dropped_events = dropped_links = 0


class _LimitedEvent(Event):
    dropped_attributes = 0


class SpanConverter:
    """Makes the SDK's spans, within the given limits on attributes, events and links."""

    def __init__(self, resource: Resource, version: str, limits: SpanLimits) -> None:
        self._resource = resource
        self._scope = InstrumentationScope("clearspan", version)
        self._limits = limits

    def convert(
        self,
        span: Span,
        trace_id: str,
        trace_end_ns: int,
        messages: Mapping[str, str],
        tracestate: str = "",
    ) -> ReadableSpan:
        """Convert one span. A link that has no `trace_id` is dropped.

        OTLP has no open spans, so one that is still running ends at `trace_end_ns`. A failed span
        names a finding's code, which `messages` maps to the span's status message.
        """
        limits = self._limits
        attributes, dropped_attributes = _limit_attributes(
            span["attributes"], limits.max_span_attributes, limits.max_span_attribute_length
        )
        events = list(map(self._event, _most_telling(span["events"], limits.max_events)))
        links = [
            Link(_context(link["trace_id"], link["span_id"], link.get("is_remote", True)))
            for link in [link for link in span["links"] if "trace_id" in link][: limits.max_links]
        ]
        is_root = span["attributes"].get("clearspan.span.kind") == "request"
        status = Status()
        if _is_error(span):
            code = span["attributes"].get("error.type", "")
            status = Status(StatusCode.ERROR, messages.get(code, ""))
        converted = _LimitedSpan(
            span["name"],
            _context(trace_id, span["span_id"], False, _parse_tracestate(tracestate)),
            _context(trace_id, span["parent_id"], is_root) if span["parent_id"] else None,
            self._resource,
            attributes,
            events,
            links,
            _span_kind(span),
            status=status,
            start_time=span["start_ns"],
            end_time=span["end_ns"] or max(span["start_ns"], trace_end_ns),
            instrumentation_scope=self._scope,
        )
        converted.dropped_attributes = dropped_attributes
        converted.dropped_events = len(span["events"]) - len(events)
        converted.dropped_links = len(span["links"]) - len(links)
        return converted

    def _event(self, event: Mapping[str, Any]) -> Event:
        limits = self._limits
        attributes, dropped = _limit_attributes(
            event["attributes"], limits.max_event_attributes, limits.max_attribute_length
        )
        converted = _LimitedEvent(event["name"], attributes, event["time_ns"])
        converted.dropped_attributes = dropped
        return converted


def flatten(attributes: Mapping[str, Any]) -> dict[str, Value]:
    """Flatten nested values to keys such as `clearspan.inputs.0.shape`.

    Most backends index only scalars, and lists of scalars.
    """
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


def _limit_attributes(
    attributes: Mapping[str, Any], max_count: int | None, max_chars: int | None
) -> tuple[dict[str, Any], int]:
    """Return the first `max_count` flattened attributes, and how many others there were."""
    flat: dict[str, Any] = flatten(attributes)
    count = len(flat)
    if max_count is not None and count > max_count:
        flat = dict(list(flat.items())[:max_count])
    if max_chars is not None:
        flat = {key: _truncate(value, max_chars) for key, value in flat.items()}
    return flat, count - len(flat)


def _truncate(value: Any, max_chars: int) -> Any:
    if isinstance(value, list):
        return [_truncate(item, max_chars) for item in value]
    return value[:max_chars] if isinstance(value, str) else value


def _most_telling(events: Sequence[Any], limit: int | None) -> Sequence[Any]:
    """Choose `limit` events: first the findings, and then those at both ends of a stream."""
    if limit is None or len(events) <= limit:
        return events
    ranked = sorted(
        range(len(events)),
        key=lambda i: (events[i]["name"] != "finding", min(i, len(events) - 1 - i)),
    )
    return [events[index] for index in sorted(ranked[:limit])]


def _context(
    trace_id: str, span_id: str, is_remote: bool, state: TraceState | None = None
) -> SpanContext:
    return SpanContext(int(trace_id, 16), int(span_id, 16), is_remote, trace_state=state)


@lru_cache(maxsize=16)
def _parse_tracestate(header: str) -> TraceState:
    return TraceState.from_header([header])


def _span_kind(span: Span) -> SpanKind:
    attributes = span["attributes"]
    if attributes.get("clearspan.request.kind") in CLIENT_KINDS:
        return SpanKind.SERVER
    is_remote_call = attributes.get("clearspan.batch.reason") == "remote"
    return SpanKind.CLIENT if is_remote_call else SpanKind.INTERNAL


def _is_error(span: Span) -> bool:
    """By OpenTelemetry's conventions, a client's mistake is not an error of the server's span."""
    if span["status"] != "error":
        return False
    attributes = span["attributes"]
    if _span_kind(span) is SpanKind.SERVER:
        if status := attributes.get("http.response.status_code"):
            return not 400 <= status < 500  # A stream can fail after its 200.
        if (code := attributes.get("rpc.status_code", "OK")) != "OK":
            return code in _GRPC_SERVER_ERRORS
    return True
