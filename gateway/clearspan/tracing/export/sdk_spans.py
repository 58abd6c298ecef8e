"""Turns a record into the SDK's spans, within the `OTEL_*_LIMIT` variables."""

import socket
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any, TypeVar
from urllib.parse import quote

from opentelemetry.attributes import BoundedAttributes
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan, SpanLimits
from opentelemetry.sdk.util import BoundedList
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, SpanKind, Status, StatusCode, TraceFlags

from ..otlp import flatten, is_error, span_kind
from ..records import Record
from ..spans import Span, spans_of

T = TypeVar("T")

_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_UNSET = Status(StatusCode.UNSET)


class _OnlyResource(Resource):
    """The encoder hashes each span's resource, which the SDK does by writing it as JSON."""

    __hash__ = object.__hash__


class SpanMaker:
    """The spans are over by now and have their ids, so no tracer is needed to start them."""

    def __init__(self, url_scheme: str) -> None:
        self._url_scheme = url_scheme
        self._scope = InstrumentationScope("clearspan", version("clearspan"))
        self._limits = SpanLimits()
        given = dict(Resource.create().attributes)
        if str(given["service.name"]).startswith("unknown_service"):
            given["service.name"] = "clearspan"
        defaults = {"service.version": version("clearspan"), "host.name": socket.gethostname()}
        self._resource = _OnlyResource({**defaults, **given})

    def spans(self, record: Record, mates: dict[str, str]) -> Iterator[ReadableSpan]:
        """What models printed, and tracebacks, are private, so they stay in the trace store."""
        spans = spans_of(record, private=False)
        if record.kind == "http":
            spans[0]["attributes"] |= {"url.path": _path(record), "url.scheme": self._url_scheme}
        # Of two findings with one code, nothing says which an event is about.
        codes = [finding.code for finding in record.findings or ()]
        findings = {f.code: f for f in record.findings or () if codes.count(f.code) == 1}
        if record.error is not None:
            findings.setdefault(record.error.code, record.error)
        limits = self._limits
        for span in spans:
            status = _UNSET
            if is_error(span):
                cause = findings.get(span["attributes"]["error.type"])
                status = Status(StatusCode.ERROR, cause.message if cause else None)
            for event in span["events"]:
                if event["name"] == "finding" and (f := findings.get(event["attributes"]["code"])):
                    event["attributes"] |= {"message": f.message, "hint": f.hint}
            parent_id = span["parent_id"]
            yield ReadableSpan(
                span["name"],
                _context(record.trace_id, span["span_id"], is_remote=False),
                parent_id and _context(record.trace_id, parent_id, is_remote=span is spans[0]),
                self._resource,
                _attributes(span, limits.max_span_attributes, limits.max_span_attribute_length),
                self._events(span),
                self._links(span, mates),
                SpanKind[span_kind(span).upper()],
                status=status,
                start_time=span["start_ns"],
                # A call that a batch shared can outlive one of the batch's requests.
                end_time=span["end_ns"] or max(span["start_ns"], record.end_wall_ns),
                instrumentation_scope=self._scope,
            )

    def _events(self, span: Span) -> Any:
        limits = self._limits
        events = [
            Event(
                event["name"],
                _attributes(event, limits.max_event_attributes, limits.max_attribute_length),
                event["time_ns"],
            )
            for event in span["events"]
        ]
        if limits.max_events is None or len(events) <= limits.max_events:
            return events
        # The SDK would keep only the last. Findings matter most, and then both ends of a stream.
        ranked = sorted(
            range(len(events)),
            key=lambda i: (events[i].name != "finding", min(i, len(events) - 1 - i)),
        )
        kept = [events[index] for index in sorted(ranked[: limits.max_events])]
        return _with_dropped(kept, len(events))

    def _links(self, span: Span, mates: dict[str, str]) -> Any:
        links = [
            Link(_context(trace_id, link["span_id"], is_remote="trace_id" in link))
            for link in span["links"]
            if (trace_id := link.get("trace_id") or mates.get(link["span_id"]))
        ]
        if not span["links"]:
            return links
        return _with_dropped(links[: self._limits.max_links], len(span["links"]))


def _context(trace_id: str, span_id: str, *, is_remote: bool) -> SpanContext:
    return SpanContext(int(trace_id, 16), int(span_id, 16), is_remote, _SAMPLED)


def _attributes(owner: dict[str, Any], limit: int | None, max_chars: int | None) -> Any:
    flat = flatten(owner["attributes"])
    if max_chars is None and (limit is None or len(flat) <= limit):
        return flat
    return BoundedAttributes(limit, flat, max_value_len=max_chars)


def _with_dropped(kept: list[T], total: int) -> "BoundedList[T]":
    bounded: BoundedList[T] = BoundedList.from_seq(None, kept)
    bounded.dropped = total - len(kept)
    return bounded


def _path(record: Record) -> str:
    path = record.route.replace("{version}", record.steps[0].version if record.steps else "-")
    return path.replace("{model}", quote(record.model, safe=""))
