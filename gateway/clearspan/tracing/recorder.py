"""Begins and ends each request's record, and takes its findings. This is the hot path."""

import traceback
from collections.abc import Callable
from time import monotonic_ns, time_ns

from clearspan_engines.contract.catalogue.workers import INTERNAL_ERROR
from clearspan_engines.contract.events import Event
from clearspan_engines.contract.findings import Finding, clip

from .export.exporter import Exporter
from .folding import add_event
from .ids import Parent, new_ids
from .log import Log
from .records import Kind, Record, Step
from .tally import Tally

_MAX_FINDINGS_PER_RECORD = 32


def internal_error(error: BaseException) -> Finding:
    finding = INTERNAL_ERROR(
        f"clearspan failed with {type(error).__name__}: {error}",
        "this is a bug in clearspan; report it with the trace",
    )
    if frames := traceback.extract_tb(error.__traceback__):
        finding.context["where"] = f"{frames[-1].filename.rpartition('/')[2]}:{frames[-1].lineno}"
    finding.traceback = clip("".join(traceback.format_exception(error)), 16_000)
    return finding


class Meter:
    """Counts what the recorder sees. This one is for when there are no metrics."""

    def ended(self, record: Record, is_linkable: bool) -> None:
        """`is_linkable` is false for a trace that the operator's trace viewer will not get."""

    def found(self, finding: Finding, record: Record | None) -> None:
        pass


class Recorder:
    def __init__(self, log: Log, keep: Callable[[Record], None]) -> None:
        self.log = log
        self.tally = Tally()
        self.running: dict[str, Record] = {}
        self.meter = Meter()
        self.exporter: Exporter | None = None
        self._keep = keep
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
            self.report(error, record)
            record.error = error
        record.status = status
        record.end_ns = monotonic_ns()
        self._keep(record)
        self.meter.ended(record, self.exporter is None or self.exporter.offer(record))

    def is_sampled(self, record: Record) -> bool:
        """The flag for a `traceparent` that leaves here, so that others export what we do."""
        return self.exporter.sampling.wants(record) if self.exporter else record.sampled

    async def close(self) -> None:
        if self.exporter is not None:
            await self.exporter.close()

    def amend(self, record: Record) -> None:
        """Say that a record has changed. If it was stored already, the new copy replaces it."""
        if record.stored:
            record.stored = False
            self._keep(record)

    def report(self, finding: Finding, record: Record, step: Step | None = None) -> None:
        """A finding that rises through steps, or recurs along a stream, counts once."""
        if step is not None and finding.severity != "info":
            step.flagged = True
        findings = record.findings = record.findings or []
        key, is_repeat = finding.key, False
        for position, known in enumerate(findings):
            if known is finding or known.key == key:
                if finding.severity == "error" and known.severity != "error":
                    findings[position] = finding  # a warning has had consequences
                    is_repeat = True
                    break
                return
        else:
            if len(findings) >= _MAX_FINDINGS_PER_RECORD:
                return
            findings.append(finding)
        attributes = {"code": finding.code, "severity": finding.severity}
        add_event(step or record, Event(monotonic_ns(), "finding", attributes))
        self._count(finding, record, is_repeat=is_repeat)
        self.amend(record)
        if record.end_ns and self.exporter is not None and finding.severity != "info":
            self.exporter.flagged_late(record)

    def report_alone(self, finding: Finding) -> None:
        """A finding with no request. The first of its kind gets a record, so `why` can find it."""
        if finding in self.tally:
            self._count(finding, None)
            return
        record = self.begin("event", finding.code, str(finding.context.get("model", "")))
        self.report(finding, record)
        self.end(record, "", finding if finding.severity == "error" else None)

    def report_bug(self, error: BaseException) -> Finding:
        finding = internal_error(error)
        self.report_alone(finding)
        return finding

    def _count(self, finding: Finding, record: Record | None, *, is_repeat: bool = False) -> None:
        self.meter.found(finding, record)
        if self.tally.add(finding, record, time_ns(), is_repeat=is_repeat):
            context = finding.context
            self.log.write(
                "debug" if finding.severity == "info" else finding.severity,
                finding.code,
                message=finding.message,
                **{key: context[key] for key in ("model", "where") if key in context},
                hint=finding.hint,
                span_id=record.span_id if record else "",
            )
