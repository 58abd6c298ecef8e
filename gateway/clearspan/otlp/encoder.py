"""Turns records into OTLP's messages, within the `OTEL_*_LIMIT` variables.

Going through the SDK's spans and its encoder gives the same messages, at over twice the cost.
"""

import socket
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any
from urllib.parse import quote

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue
from opentelemetry.proto.resource.v1 import resource_pb2
from opentelemetry.proto.trace.v1 import trace_pb2
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanLimits

from clearspan_engines.findings.finding import Finding

from ..tracing.records import Record
from ..tracing.spans import Span, spans_of
from .conversion import KINDS, STATUS_ERROR, Value, flatten, is_error, span_kind

_LOCAL = trace_pb2.SPAN_FLAGS_CONTEXT_HAS_IS_REMOTE_MASK
_REMOTE = _LOCAL | trace_pb2.SPAN_FLAGS_CONTEXT_IS_REMOTE_MASK


class Encoder:
    def __init__(self, url_scheme: str) -> None:
        self._url_scheme = url_scheme
        self._version = version("clearspan")
        self._limits = SpanLimits()
        given = dict(Resource.create().attributes)
        if str(given["service.name"]).startswith("unknown_service"):
            given["service.name"] = "clearspan"
        defaults = {"service.version": self._version, "host.name": socket.gethostname()}
        self._resource = resource_pb2.Resource()
        _add_attributes(self._resource, {**defaults, **given}, None, None)

    def request(self, spans: Sequence[trace_pb2.Span]) -> ExportTraceServiceRequest:
        request = ExportTraceServiceRequest()
        scoped = request.resource_spans.add(resource=self._resource).scope_spans.add()
        scoped.scope.name, scoped.scope.version = "clearspan", self._version
        scoped.spans.extend(spans)
        return request

    def spans(self, record: Record, mates: dict[str, str]) -> list[trace_pb2.Span]:
        """What models printed, and tracebacks, are private, so they stay in the trace store."""
        spans = spans_of(record, private=False)
        if record.kind == "http":
            spans[0]["attributes"] |= {"url.path": _path(record), "url.scheme": self._url_scheme}
        findings = _by_code(record)
        messages = [self._span(span, record, findings, mates) for span in spans]
        if record.parent_id:
            messages[0].flags = _REMOTE
        return messages

    def _span(
        self, span: Span, record: Record, findings: dict[str, Finding], mates: dict[str, str]
    ) -> trace_pb2.Span:
        message = trace_pb2.Span(
            trace_id=bytes.fromhex(record.trace_id),
            span_id=bytes.fromhex(span["span_id"]),
            parent_span_id=bytes.fromhex(span["parent_id"] or ""),
            flags=_LOCAL,
            name=span["name"],
            kind=KINDS[span_kind(span)],  # type: ignore[arg-type]
            start_time_unix_nano=span["start_ns"],
            # A call that a batch shared can outlive one of the batch's requests.
            end_time_unix_nano=span["end_ns"] or max(span["start_ns"], record.end_wall_ns),
        )
        limits, attributes = self._limits, span["attributes"]
        max_chars = limits.max_span_attribute_length
        _add_attributes(message, attributes, limits.max_span_attributes, max_chars)
        if is_error(span):
            cause = findings.get(attributes["error.type"])
            message.status.code = STATUS_ERROR  # type: ignore[assignment]
            message.status.message = cause.message if cause else ""
        if span["events"]:
            self._add_events(message, span["events"], findings)
        if span["links"]:
            self._add_links(message, span["links"], mates)
        return message

    def _add_events(
        self, message: trace_pb2.Span, events: list[dict[str, Any]], findings: dict[str, Finding]
    ) -> None:
        limits = self._limits
        kept = _most_telling(events, limits.max_events)
        message.dropped_events_count = len(events) - len(kept)
        for event in kept:
            facts = event["attributes"]
            if event["name"] == "finding" and (finding := findings.get(facts["code"])):
                facts |= {"message": finding.message, "hint": finding.hint}
            added = message.events.add(name=event["name"], time_unix_nano=event["time_ns"])
            _add_attributes(added, facts, limits.max_event_attributes, limits.max_attribute_length)

    def _add_links(
        self, message: trace_pb2.Span, links: list[dict[str, str]], mates: dict[str, str]
    ) -> None:
        known = [link for link in links if "trace_id" in link or link["span_id"] in mates]
        for link in known[: self._limits.max_links]:
            message.links.add(
                trace_id=bytes.fromhex(link.get("trace_id") or mates[link["span_id"]]),
                span_id=bytes.fromhex(link["span_id"]),
                flags=_REMOTE if "trace_id" in link else _LOCAL,
            )
        message.dropped_links_count = len(links) - len(message.links)


def _by_code(record: Record) -> dict[str, Finding]:
    """Of two findings with one code, nothing says which an event is about, so both are left out."""
    codes = [finding.code for finding in record.findings or ()]
    findings = {f.code: f for f in record.findings or () if codes.count(f.code) == 1}
    if record.error is not None:
        findings.setdefault(record.error.code, record.error)
    return findings


def _most_telling(events: list[dict[str, Any]], limit: int | None) -> list[dict[str, Any]]:
    """Findings matter most, and then both ends of a stream."""
    if limit is None or len(events) <= limit:
        return events
    ranked = sorted(
        range(len(events)),
        key=lambda i: (events[i]["name"] != "finding", min(i, len(events) - 1 - i)),
    )
    return [events[index] for index in sorted(ranked[:limit])]


def _add_attributes(
    owner: trace_pb2.Span | trace_pb2.Span.Event | resource_pb2.Resource,
    attributes: dict[str, Any],
    limit: int | None,
    max_chars: int | None,
) -> None:
    pairs = list(flatten(attributes).items())
    if limit is not None and len(pairs) > limit:
        owner.dropped_attributes_count = len(pairs) - limit
        del pairs[limit:]
    add = owner.attributes.add
    for key, value in pairs:
        _set_value(add(key=key).value, value, max_chars)


def _set_value(target: AnyValue, value: Value, max_chars: int | None) -> None:
    if isinstance(value, str):
        target.string_value = value[:max_chars]
    elif isinstance(value, bool):
        target.bool_value = value
    elif isinstance(value, int):
        target.int_value = value
    elif isinstance(value, float):
        target.double_value = value
    else:
        target.array_value.SetInParent()  # even if it is empty
        for item in value:
            _set_value(target.array_value.values.add(), item, max_chars)


def _path(record: Record) -> str:
    path = record.route.replace("{version}", record.steps[0].version if record.steps else "-")
    return path.replace("{model}", quote(record.model, safe=""))
