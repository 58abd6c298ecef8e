"""Makes the spans that are exported for one record, as the `OTEL_*` variables configure them."""

import socket
from importlib.metadata import version
from urllib.parse import quote

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanLimits

from clearspan_engines.findings.finding import Finding

from ..tracing.records import Record
from ..tracing.spans import Span, spans_of
from .conversion import SpanConverter


class _ProcessResource(Resource):
    """The encoder groups spans by resource, and the SDK's own hash writes JSON for every span."""

    def __hash__(self) -> int:
        return 0


class RecordConverter:
    """Adds to a record's spans what a backend cannot look up, and converts them."""

    def __init__(self, url_scheme: str) -> None:
        self._url_scheme = url_scheme
        release = version("clearspan")
        given = dict(Resource.create().attributes)
        if str(given["service.name"]).startswith("unknown_service"):
            given["service.name"] = "clearspan"
        defaults = {"service.version": release, "host.name": socket.gethostname()}
        resource = _ProcessResource({**defaults, **given})
        self._converter = SpanConverter(resource, release, SpanLimits())

    def convert(self, record: Record, mates: dict[str, str]) -> list[ReadableSpan]:
        """Return the record's spans. `mates` maps its batch mates' span IDs to their trace IDs.

        Tracebacks and what models printed are private, so they stay in the trace store.
        """
        spans = spans_of(record, private=False)
        if record.kind == "http":
            spans[0]["attributes"] |= {"url.path": _path(record), "url.scheme": self._url_scheme}
        findings = _by_code(record)
        for span in spans:
            _check_encodable(span)
            for event in span["events"]:
                facts = event["attributes"]
                if event["name"] == "finding" and (finding := findings.get(facts["code"])):
                    facts |= {"message": finding.message, "hint": finding.hint}
            for link in span["links"]:
                if "trace_id" not in link and link["span_id"] in mates:
                    link |= {"trace_id": mates[link["span_id"]], "is_remote": False}
        messages = {code: finding.message for code, finding in findings.items()}
        convert = self._converter.convert
        return [
            convert(span, record.trace_id, record.end_wall_ns, messages, record.tracestate)
            for span in spans
        ]


def _check_encodable(span: Span) -> None:
    """Refuse what a model can put in its own span that would fail a whole request's encoding."""
    numbers = [int(span["span_id"], 16), span["start_ns"], span["end_ns"] or 0]
    numbers += [event["time_ns"] for event in span["events"]]
    if not (
        isinstance(span["name"], str) and all(type(n) is int and n >> 64 == 0 for n in numbers)
    ):
        raise ValueError("a span's name, ID or time does not fit OTLP")


def _by_code(record: Record) -> dict[str, Finding]:
    """Index the findings. An event names only a code, so those that share one are left out."""
    codes = [finding.code for finding in record.findings or ()]
    findings = {f.code: f for f in record.findings or () if codes.count(f.code) == 1}
    if record.error is not None:
        findings.setdefault(record.error.code, record.error)
    return findings


def _path(record: Record) -> str:
    path = record.route.replace("{version}", record.steps[0].version if record.steps else "-")
    return path.replace("{model}", quote(record.model, safe=""))
