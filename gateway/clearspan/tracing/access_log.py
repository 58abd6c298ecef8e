"""Logs one line for each inference request, with --access-log."""

from clearspan_engines.findings.finding import Finding

from .log import ACCESS_EVENT, Log
from .recorder import Meter
from .records import CLIENT_KINDS, Record
from .stage_times import stage_times


class AccessLog(Meter):
    """Wraps the recorder's meter, so that a server without an access log pays nothing for it."""

    def __init__(self, log: Log, meter: Meter) -> None:
        self._log = log
        self._meter = meter

    def ended(self, record: Record, is_linkable: bool) -> None:
        self._meter.ended(record, is_linkable)
        if record.kind not in CLIENT_KINDS:
            return
        step = record.steps[0] if record.steps else None
        self._log.write(
            "info",
            ACCESS_EVENT,
            kind=record.kind,
            route=record.route,
            model=record.model,
            version=step.version if step else "",
            status=record.status,
            outcome=record.outcome,
            code=record.error.code if record.error else "",
            client=record.client,
            caller=record.caller,
            **stage_times(record, record.end_ns)._asdict(),
            input_bytes=sum(size for *_, size in step.inputs) if step else 0,
            output_bytes=step.response_bytes if step else 0,
            responses=step.response_count if step else 0,
            request_id=record.request_id,
            header_id=record.header_id,
            trace_id=record.trace_id,
            span_id=record.span_id,
        )

    def found(self, finding: Finding, record: Record | None) -> None:
        self._meter.found(finding, record)
