"""Begins and ends each request's record, and takes its findings. This is the hot path.

A front end calls `begin` when a request arrives, and gets a `Record`. While the request runs,
models write their steps straight into that record, and it is listed in `running` so that the debug
API can show it. `end` hands it to the trace store, the metrics and the exporter. None of those does
any I/O on the event loop, and spans are made only when someone reads the record.

Every finding passes through `report`, or `report_alone` if it has no request. The recorder redacts
it, attaches it to the record once, counts it, and logs it if its cause is new. A finding may come
after the end, from a task that outlived its request. The record is then stored again. A muted
warning is only counted.
"""

import asyncio
from collections.abc import Callable, Mapping
from time import monotonic_ns, time_ns
from typing import Protocol

from msgspec.structs import replace

from clearspan_engines.findings.bugs import bug_finding
from clearspan_engines.findings.finding import Finding
from clearspan_engines.protocol.events import Event

from ..privacy.redaction import redact_event, redact_finding
from .changes import Change
from .finding_counts import FindingCounts, cause_of
from .folding import add_event
from .ids import Parent, new_ids
from .log import Log
from .mutes import Mutes, as_muted
from .ranges import BuildRange
from .records import Kind, Record, Step

# Errors have room of their own, so that warnings cannot crowd them out. The error that ends a
# request is kept even past both limits.
_MAX_FINDINGS_PER_RECORD = 32
_MAX_FINDINGS_WITH_ERRORS = 48


def internal_error(error: BaseException) -> Finding:
    """Make the finding for an exception that is a bug in clearspan."""
    return bug_finding(f"clearspan failed with {type(error).__name__}: {error}", error)


class Meter:
    """Counts what the recorder sees. This base class does nothing, for when metrics are off."""

    def ended(self, record: Record, is_linkable: bool) -> None:
        """Count a request. `is_linkable` is false if its trace will not reach the collector."""

    def found(self, finding: Finding, record: Record | None) -> None:
        """Count a finding."""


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


class RecordMaker:
    """Makes the records of one server. A front-end process has one, but no recorder."""

    def __init__(self, server: str) -> None:
        self._server = server
        self._ids = new_ids()

    def new_record(self, kind: Kind, route: str, model: str, parent: Parent | None) -> Record:
        """Make a record. With a `parent` from a `traceparent` header, it joins that trace."""
        span_id, trace_id = next(self._ids)
        record = Record(span_id, trace_id, kind, route, model, time_ns(), monotonic_ns(), [])
        record.server = self._server
        if parent is not None:
            record.trace_id, record.parent_id, record.sampled = parent
        return record


class Recorder:
    """The one place where requests are opened and closed, and where findings are reported."""

    def __init__(
        self, log: Log, keep: Callable[[Record], None], *, redact: bool = False, server: str = ""
    ) -> None:
        self.log = log
        self.server = server
        self.keep_change: Callable[[Change], None] = lambda change: None
        self.keep_ranges: Callable[[list[BuildRange]], None] = lambda ranges: None
        self.finding_counts = FindingCounts()
        self.mutes = Mutes()
        self.running: dict[str, Record] = {}
        self.meter = Meter()
        self.exporter: TraceExporter | None = None
        self._keep = keep
        self._redact = redact
        self._new_record = RecordMaker(server).new_record
        # This has the keys of the muted findings that each running request has been counted for.
        self._muted_in: dict[str, set[tuple[str, ...]]] = {}

    def begin(self, kind: Kind, route: str, model: str, parent: Parent | None = None) -> Record:
        """Open a record, and list it as running."""
        record = self._new_record(kind, route, model, parent)
        self.running[record.span_id] = record
        return record

    def end(self, record: Record, status: str, error: Finding | None = None) -> None:
        """Close a record, and pass it on. Ending it a second time does nothing."""
        if self.running.pop(record.span_id, None) is None:
            return
        if self._muted_in:
            self._muted_in.pop(record.span_id, None)
        if error is not None:
            record.error = self.recordable(error)
            self._attach(record.error, record, None, is_final=True)
        record.status = status
        record.end_ns = monotonic_ns()
        self._keep(record)
        self.meter.ended(record, self.exporter is None or self.exporter.offer(record))

    def is_sampled(self, record: Record) -> bool:
        """Return the flag for an outgoing `traceparent`, so that callees export what we do."""
        return self.exporter.is_sampled(record) if self.exporter else record.sampled

    async def close(self) -> None:
        """Wait for the exporter and the log to write what they still hold."""
        if self.exporter is not None:
            await self.exporter.close()
        await asyncio.to_thread(self.log.close)

    def redacted(self, event: Event) -> Event:
        """Return a worker's event as it may be recorded. Under --redact, it loses its values."""
        return redact_event(event) if self._redact else event

    def amend(self, record: Record) -> None:
        """Say that a record has changed. If it was stored already, the new copy replaces it."""
        if record.stored:
            record.stored = False
            self._keep(record)

    def report(self, finding: Finding, record: Record, step: Step | None = None) -> bool:
        """Attach a finding, or return False if it is muted.

        One that rises through steps, or recurs in a stream, counts once.
        """
        if self.mutes.covers(finding):
            self._count_muted(finding, record)
            return False
        if step is not None and finding.severity != "info":
            step.flagged = True
        self._attach(self.recordable(finding), record, step)
        return True

    def models_blamed(self, code: str, record: Record) -> set[str]:
        """Name the models that have a finding with this code in a running request.

        Muted findings count too, or their fault would be reported again by whatever it leads to.
        """
        keys = [finding.key for finding in record.findings or ()]
        keys += self._muted_in.get(record.span_id, ())
        return {model for found, model, *_ in keys if found == code}

    def report_alone(self, finding: Finding) -> None:
        """Report a finding that has no request. The first of its kind gets a record, for `why`."""
        if self.mutes.covers(finding):
            self._count_muted(finding, None)
            return
        kept = self.recordable(finding)
        if not self.finding_counts.is_new(kept, time_ns()):
            self._count(kept, None)
            return
        record = self.begin("event", finding.code, str(finding.context.get("model", "")))
        self.report(finding, record)
        self.end(record, "", finding if finding.severity == "error" else None)

    def report_bug(self, error: BaseException) -> Finding:
        """Report an unexpected exception, and return the finding for the caller's response."""
        finding = internal_error(error)
        self.report_alone(finding)
        return finding

    def recordable(self, finding: Finding) -> Finding:
        """Return the finding without the parts that are meant for its caller alone."""
        if self._redact:
            return redact_finding(finding)
        return replace(finding, verbatim="") if finding.verbatim else finding

    def _attach(
        self, finding: Finding, record: Record, step: Step | None, *, is_final: bool = False
    ) -> None:
        """Add a finding to a record and count it, unless it is a repeat or there is no room."""
        findings = record.findings = record.findings or []
        key, is_error = finding.key, finding.severity == "error"
        for position, known in enumerate(findings):
            if known is not finding and known.key != key:
                continue
            if is_error and known.severity != "error":  # The error replaces its own warning.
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

    def _count_muted(self, finding: Finding, record: Record | None) -> None:
        if record is not None and record.span_id in self.running:
            counted = self._muted_in.setdefault(record.span_id, set())
            if finding.key in counted:
                return
            counted.add(finding.key)
        muted = as_muted(self.recordable(finding))
        self.meter.found(muted, None)
        self.finding_counts.add(muted, None, time_ns())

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
