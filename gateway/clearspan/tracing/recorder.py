"""Begins and ends each request's record, and takes its findings. This is the hot path."""

import asyncio
from collections.abc import Callable, Mapping
from time import monotonic_ns, time_ns
from typing import Protocol

from msgspec.structs import replace

from clearspan_engines.findings.bugs import bug_finding
from clearspan_engines.findings.finding import Finding
from clearspan_engines.protocol.events import Event

from ..privacy.redaction import redact_event, redact_finding
from .finding_counts import FindingCounts, cause_of
from .folding import add_event
from .ids import Parent, new_ids
from .log import Log
from .records import Kind, Record, Step

# Errors have room of their own, so that warnings cannot crowd them out. The error that ends a
# request is kept even past both limits.
_MAX_FINDINGS_PER_RECORD = 32
_MAX_FINDINGS_WITH_ERRORS = 48


def internal_error(error: BaseException) -> Finding:
    return bug_finding(f"clearspan failed with {type(error).__name__}: {error}", error)


class Meter:
    """Counts what the recorder sees. This one is for when there are no metrics."""

    def ended(self, record: Record, is_linkable: bool) -> None:
        """`is_linkable` is false for a trace that the operator's trace viewer will not get."""

    def found(self, finding: Finding, record: Record | None) -> None:
        pass


class TraceExporter(Protocol):
    """Sends finished records to another tracing system. `otlp.exporter` implements it."""

    exported: int

    @property
    def dropped(self) -> Mapping[str, int]:
        """How many traces were lost, for each reason."""

    def offer(self, record: Record) -> bool:
        """Consider a request that has just ended. Returns whether it will be exported."""

    def is_sampled(self, record: Record) -> bool:
        """Whether the request is to be exported even if it turns out healthy."""

    def flagged_late(self, record: Record) -> None:
        """Consider a request again, because it got a finding after it had ended."""

    async def close(self) -> None:
        """Send what is still queued, and stop."""


class Recorder:
    def __init__(self, log: Log, keep: Callable[[Record], None], *, redact: bool = False) -> None:
        self.log = log
        self.finding_counts = FindingCounts()
        self.running: dict[str, Record] = {}
        self.meter = Meter()
        self.exporter: TraceExporter | None = None
        self._keep = keep
        self._redact = redact
        self._ids = new_ids()

    def begin(self, kind: Kind, route: str, model: str, parent: Parent | None = None) -> Record:
        span_id, trace_id = next(self._ids)
        record = Record(span_id, trace_id, kind, route, model, time_ns(), monotonic_ns(), [])
        if parent is not None:
            record.trace_id, record.parent_id, record.sampled = parent
        self.running[span_id] = record
        return record

    def end(self, record: Record, status: str, error: Finding | None = None) -> None:
        if self.running.pop(record.span_id, None) is None:
            return
        if error is not None:
            record.error = self._recordable(error)
            self._attach(record.error, record, None, is_final=True)
        record.status = status
        record.end_ns = monotonic_ns()
        self._keep(record)
        self.meter.ended(record, self.exporter is None or self.exporter.offer(record))

    def is_sampled(self, record: Record) -> bool:
        """The flag for a `traceparent` that leaves here, so that others export what we do."""
        return self.exporter.is_sampled(record) if self.exporter else record.sampled

    async def close(self) -> None:
        if self.exporter is not None:
            await self.exporter.close()
        await asyncio.to_thread(self.log.close)

    def redacted(self, event: Event) -> Event:
        """A worker's event as it may be recorded, which under --redact is without its values."""
        return redact_event(event) if self._redact else event

    def amend(self, record: Record) -> None:
        """Say that a record has changed. If it was stored already, the new copy replaces it."""
        if record.stored:
            record.stored = False
            self._keep(record)

    def report(self, finding: Finding, record: Record, step: Step | None = None) -> None:
        """A finding that rises through steps, or recurs along a stream, counts once."""
        if step is not None and finding.severity != "info":
            step.flagged = True
        self._attach(self._recordable(finding), record, step)

    def report_alone(self, finding: Finding) -> None:
        """A finding with no request. The first of its kind gets a record, so `why` can find it."""
        kept = self._recordable(finding)
        if not self.finding_counts.is_new(kept, time_ns()):
            self._count(kept, None)
            return
        record = self.begin("event", finding.code, str(finding.context.get("model", "")))
        self.report(finding, record)
        self.end(record, "", finding if finding.severity == "error" else None)

    def report_bug(self, error: BaseException) -> Finding:
        finding = internal_error(error)
        self.report_alone(finding)
        return finding

    def _recordable(self, finding: Finding) -> Finding:
        """The finding without what is meant for its caller alone."""
        if self._redact:
            return redact_finding(finding)
        return replace(finding, verbatim="") if finding.verbatim else finding

    def _attach(
        self, finding: Finding, record: Record, step: Step | None, *, is_final: bool = False
    ) -> None:
        findings = record.findings = record.findings or []
        key, is_error = finding.key, finding.severity == "error"
        for position, known in enumerate(findings):
            if known is not finding and known.key != key:
                continue
            if is_error and known.severity != "error":  # A warning has had consequences.
                findings[position] = finding
                self.finding_counts.retract(known)
                break
            if known is finding or not is_error or cause_of(known) == cause_of(finding):
                return
        else:
            limit = _MAX_FINDINGS_WITH_ERRORS if is_error else _MAX_FINDINGS_PER_RECORD
            if len(findings) >= limit and not is_final:
                return
            findings.append(finding)
        attributes = {"code": finding.code, "severity": finding.severity}
        add_event(step or record, Event(monotonic_ns(), "finding", attributes))
        self._count(finding, record)
        self.amend(record)
        if record.end_ns and self.exporter is not None and finding.severity != "info":
            self.exporter.flagged_late(record)

    def _count(self, finding: Finding, record: Record | None) -> None:
        self.meter.found(finding, record)
        if self.finding_counts.add(finding, record, time_ns()):
            context = finding.context
            self.log.write(
                "debug" if finding.severity == "info" else finding.severity,
                finding.code,
                message=finding.message,
                **{key: context[key] for key in ("model", "where") if key in context},
                hint=finding.hint,
                trace_id=record.trace_id if record else "",
                span_id=record.span_id if record else "",
            )
