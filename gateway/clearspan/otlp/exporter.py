"""Chooses which finished requests to export, and passes them to the sender process.

Sampling happens at the tail: the recorder offers each request as it ends. One that failed, was
flagged or was slow is *notable*, and is always chosen. A healthy one is chosen if the sampling
rules want it. Chosen traces wait in a bounded backlog, and a background task sends them in batches,
after a delay or as soon as the backlog is a quarter full.

The sender reports which spans the collector has answered for, and those are never sent again. If a
batch fails partway, its remaining notable traces go back to the backlog, and the task pauses.
"""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from time import monotonic_ns

from msgspec import Raw, msgpack

from clearspan_engines.findings.catalogue.telemetry import EXPORT_FAILING
from clearspan_engines.findings.finding import Finding

from ..tasks import rerun_on_error, start_task
from ..tracing.durations import recent_means
from ..tracing.records import Record, batch_mates
from .backlog import ExportBacklog
from .config import ExportConfig
from .link import SenderLink
from .messages import ExportProgress, QueuedTrace
from .sampling import SamplingRules

# One hiccup of the machine makes hundreds of quick requests five times slower.
_MIN_EXPORTED_SPIKE_NS = 50_000_000
# A future may end just after its request does, and belongs in the trace.
_LINGER_NS = 50_000_000
# Converted to OTLP, such a batch stays far below the 4 MiB that a collector takes over gRPC.
_BATCH_BYTES = 128 << 10
_RETRY_SECS = 5
_CLOSE_SECS = 5
_REMEMBERED = 8192
_encode = msgpack.Encoder().encode


class _RecentTraceIds:
    """Maps span IDs to trace IDs, for at least the last `_REMEMBERED` records that were added."""

    def __init__(self) -> None:
        self._new: dict[str, str] = {}
        self._old: dict[str, str] = {}
        self._new_since_ns = 0
        self.complete_since_ns = 0  # No record that was added after this has been forgotten.

    def add(self, record: Record) -> None:
        if len(self._new) >= _REMEMBERED:
            self._new, self._old = {}, self._new
            self.complete_since_ns, self._new_since_ns = self._new_since_ns, monotonic_ns()
        self._new[record.span_id] = record.trace_id

    def get(self, span_id: str) -> str | None:
        return self._new.get(span_id) or self._old.get(span_id)


class Exporter:
    """The gateway's side of export. It runs on the event loop, and never blocks a request."""

    def __init__(
        self,
        config: ExportConfig,
        sampling: SamplingRules,
        running: Mapping[str, Record],
        report: Callable[[Finding], None],
    ) -> None:
        self.sampling = sampling
        sampling.default = config.sampler
        self.backlog = ExportBacklog(config.max_queued)
        self.exported = 0
        self.dropped = self.backlog.dropped
        self._running = running
        self._report = report
        self._link = SenderLink(config)
        self._mean_of = recent_means()
        self._batched = _RecentTraceIds()
        self._chosen = _RecentTraceIds()
        self._wake_at = max(1, config.max_queued // 4)
        self._due = asyncio.Event()
        self._closing = asyncio.Event()
        delay_secs = max(config.delay_secs, _LINGER_NS / 1e9)
        self._task = start_task(rerun_on_error(lambda: self._run(delay_secs)))

    def offer(self, record: Record) -> bool:
        """Decide whether to export a request that has ended. This runs for every request."""
        steps = record.steps
        if record.step_count > 1 or (steps and (batch := steps[0].batch) and batch.members):
            self._batched.add(record)
        if record.findings and record.outcome != "ok":
            return self._choose(record, is_notable=True)
        if steps and record.kind != "load":
            took_ns = record.end_ns - record.start_ns
            if self._mean_of(record.model).observe(took_ns) and took_ns > _MIN_EXPORTED_SPIKE_NS:
                return self._choose(record, is_notable=True)
        if not self.sampling.wants(record):
            return False
        if steps and record.kind != "load":
            self.sampling.spend(record)
        return self._choose(record, is_notable=False)

    def is_sampled(self, record: Record) -> bool:
        """Whether the request is to be exported even if it turns out healthy."""
        return self.sampling.wants(record)

    def flagged_late(self, record: Record) -> None:
        """Export a request that got a finding after it ended, unless it was chosen already."""
        if self._chosen.get(record.span_id):
            self.backlog.promote(record.span_id)
            return
        if record.end_ns <= self._chosen.complete_since_ns:
            # It may have been chosen and forgotten, so the reasons for choosing it are checked.
            problems = sum(finding.severity != "info" for finding in record.findings or ())
            if problems > 1 or self.sampling.wants(record):
                return
        self._choose(record, is_notable=True)

    async def close(self) -> None:
        """Send what waits, unless the collector takes too long."""
        self._closing.set()
        self._due.set()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._task, _CLOSE_SECS)
        self._link.close()

    def _choose(self, record: Record, *, is_notable: bool) -> bool:
        trace = QueuedTrace(record, {}, is_notable)
        if not self.backlog.add(trace):
            return False
        self._chosen.add(record)
        # A record names its batch mates by span id alone, and a link needs their trace ids too.
        for step in record.walk():
            for span_id in batch_mates(step.batch, record.span_id) if step.batch else ():
                mate = self._running.get(span_id)
                if trace_id := mate.trace_id if mate else self._batched.get(span_id):
                    trace.mates[span_id] = trace_id
        if len(self.backlog) >= self._wake_at:
            self._due.set()
        return True

    async def _run(self, delay_secs: float) -> None:
        while not self._closing.is_set():
            await _wait(self._due, delay_secs)
            self._due.clear()
            if not await self._drain(_LINGER_NS if len(self.backlog) < self._wake_at else 0):
                await _wait(self._closing, _RETRY_SECS)
        await self._drain(0)

    async def _drain(self, linger_ns: int) -> bool:
        """Send what ended at least `linger_ns` ago. Returns False at the first failed batch."""
        ended_by_ns = monotonic_ns() - linger_ns
        while True:
            traces, encoded, size = [], [], 0
            while size < _BATCH_BYTES and (trace := self.backlog.take(ended_by_ns)):
                try:
                    encoded.append(Raw(_encode(trace)))
                except (TypeError, ValueError, OverflowError, RecursionError):
                    self.backlog.dropped["unencodable"] += 1
                    continue
                traces.append(trace)
                size += len(encoded[-1])
            if not traces:
                return True
            progress = await self._link.send(_encode(encoded))
            self._account_for(traces, progress)
            if progress.failure:
                return False

    def _account_for(self, traces: list[QueuedTrace], progress: ExportProgress) -> None:
        """Count a batch's finished traces, requeue the others, and report what went wrong."""
        self.dropped["unencodable"] += progress.unencodable
        self.dropped["send_failed"] += progress.rejected
        self.exported += progress.finished - progress.unencodable - progress.rejected
        if unfinished := traces[progress.finished :]:
            unfinished[0].delivered_span_ids += progress.delivered_span_ids
            self.backlog.put_back(unfinished)
        if progress.partial_success:
            self._report(
                EXPORT_FAILING(
                    f"the collector answered with a partial success: {progress.partial_success}",
                    "check the collector's limits and its log; rejected spans are not sent again, "
                    "but `clearspan why` has these traces anyway",
                )
            )
        if progress.failure:
            self._report(
                EXPORT_FAILING(
                    f"traces cannot be exported: {progress.failure}",
                    "check that the collector is up, and the endpoint and protocol; "
                    "`clearspan why` has these traces anyway",
                )
            )


async def _wait(event: asyncio.Event, secs: float) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), secs)
