"""Builds the JSON that the debug API serves and the CLI reads. Fields are never removed.

With `private`, a document includes what needs the debug token: source lines, tracebacks and logs.
"""

from collections.abc import Sequence

from clearspan_engines.findings.finding import Finding

from ..storage.queries import Match
from ..tracing.finding_counts import FindingCount, cause_of
from ..tracing.records import Record
from ..tracing.schema import SCHEMA, Document
from ..tracing.spans import spans_of


def finding_document(finding: Finding, *, private: bool) -> Document:
    document = {
        "code": finding.code,
        "severity": finding.severity,
        "message": finding.message,
        "hint": finding.hint,
        "context": finding.context,
    }
    if private:
        document |= {"source": finding.source, "traceback": finding.traceback}
    return document


def finding_counts_document(entries: list[FindingCount], *, private: bool) -> Document:
    """Build /debug/findings: each distinct finding, with how often and when it occurred."""
    return {
        "schema": SCHEMA,
        "findings": [
            finding_document(entry.finding, private=private)
            | {
                "count": entry.count,
                "trace_id": entry.trace_id,
                "span_id": entry.span_id,
                "first_ns": entry.first_wall_ns,
                "last_ns": entry.last_wall_ns,
            }
            for entry in entries
        ],
    }


def summary_document(record: Record, now_ns: int = 0) -> Document:
    """Summarize a request. `now_ns` is the monotonic time, for the age of a running one."""
    return {
        "span_id": record.span_id,
        "trace_id": record.trace_id,
        "request_id": record.request_id,
        "kind": record.kind,
        "route": record.route,
        "model": record.model,
        "status": record.outcome,
        "code": record.error.code if record.error else None,
        "codes": list(dict.fromkeys(finding.code for finding in record.findings or ())),
        "start_ns": record.wall_ns,
        "duration_ns": (record.end_ns or now_ns) - record.start_ns,
        "responses": record.steps[0].response_count if record.steps else 0,
        "server": record.server,
        "client": record.client,
        "caller": record.caller,
    }


def list_document(records: list[Record], now_ns: int = 0) -> Document:
    return {"schema": SCHEMA, "traces": [summary_document(record, now_ns) for record in records]}


def trace_document(match: Match, *, private: bool, now_ns: int = 0) -> Document:
    """Build /debug/traces/ID: a request with its findings and spans, remote ones included."""
    record = match.record
    records = match.tree or [record]
    findings = _findings(record, records)
    return {
        "schema": SCHEMA,
        **summary_document(record, now_ns),
        "tracestate": record.tracestate,
        "more_matches": match.more,
        "private": private,
        "findings": [finding_document(finding, private=private) for finding in findings],
        "spans": [span for part in records for span in spans_of(part, private=private)],
    }


def _findings(record: Record, records: Sequence[Record]) -> list[Finding]:
    """List a request's findings, its error first. An error that crossed servers appears once."""
    errors = {part.span_id: part.error for part in records}
    found = [record.error, *(f for part in (record, *records) for f in part.findings or ())]
    listed: dict[tuple[str, ...], Finding] = {}
    relayed = set()
    for finding in filter(None, found):
        if (identity := _identity(finding)) in listed or identity in relayed:
            continue
        origin = finding
        while further := errors.pop(origin.context.get("remote_span_id", ""), None):
            origin = further
            relayed.add(_identity(origin))
        # An error travels without its source and traceback, but its own server's record has them.
        listed[identity] = finding.with_origin_of(origin)
    return list(listed.values())


def _identity(finding: Finding) -> tuple[str, ...]:
    """Return what makes findings the same: the cause of an error, or the subject of a warning."""
    return cause_of(finding) if finding.severity == "error" else finding.key
