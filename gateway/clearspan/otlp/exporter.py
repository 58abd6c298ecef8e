"""Chooses the finished requests to export, and feeds them to the sender."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from time import monotonic_ns

from msgspec import Raw, msgpack

from clearspan_engines.findings.catalogue.telemetry import EXPORT_FAILING
from clearspan_engines.findings.finding import Finding

from ..tasks import rerun_on_error, start_task
from ..tracing.records import Record
from ..tracing.spans import batch_mates
from .backlog import Backlog, Parcel
from .config import ExportConfig
from .link import SenderLink
from .sampling import SamplingRules

_SLOW_FACTOR = 5
# One hiccup of the machine makes hundreds of quick requests five times slower.
_SLOW_FLOOR_NS = 50_000_000
# A future may end just after its request does, and belongs in the trace.
_LINGER_NS = 50_000_000
# As OTLP this stays far below the 4 MiB that a collector takes over gRPC.
_BATCH_BYTES = 128 << 10
_RETRY_SECS = 5
_CLOSE_SECS = 5
_REMEMBERED = 8192
_MAX_MODELS_TIMED = 4096
_encode = msgpack.Encoder().encode


class _Recent:
    """Trace ids by span id, for at least the last `_REMEMBERED` that were added."""

    def __init__(self) -> None:
        self._new: dict[str, str] = {}
        self._old: dict[str, str] = {}

    def add(self, record: Record) -> None:
        if len(self._new) >= _REMEMBERED:
            self._new, self._old = {}, self._new
        self._new[record.span_id] = record.trace_id

    def get(self, span_id: str) -> str | None:
        return self._new.get(span_id) or self._old.get(span_id)


class Exporter:
    def __init__(
        self,
        config: ExportConfig,
        sampling: SamplingRules,
        running: Mapping[str, Record],
        report: Callable[[Finding], None],
    ) -> None:
        self.sampling = sampling
        sampling.default = config.sampler
        self.backlog = Backlog(config.max_queued)
        self.exported = 0
        self.dropped = self.backlog.dropped
        self._running = running
        self._report = report
        self._link = SenderLink(config)
        self._usual_ns: dict[str, float] = {}
        self._batched = _Recent()
        self._chosen = _Recent()
        self._wake_at = max(1, config.max_queued // 4)
        self._due = asyncio.Event()
        self._closing = asyncio.Event()
        delay_secs = max(config.delay_secs, _LINGER_NS / 1e9)
        self._task = start_task(rerun_on_error(lambda: self._run(delay_secs)))

    def offer(self, record: Record) -> bool:
        """Returns whether it will be exported. This runs for every request."""
        steps = record.steps
        if record.step_count > 1 or (steps and (batch := steps[0].batch) and batch.members):
            self._batched.add(record)
        if record.findings and record.outcome != "ok":
            return self._choose(record, is_notable=True)
        if steps and record.kind != "load":
            took_ns = record.end_ns - record.start_ns
            usual_ns = self._usual_ns.get(record.model) or self._first_of_model(took_ns)
            self._usual_ns[record.model] = usual_ns + (took_ns - usual_ns) / 16
            if took_ns > _SLOW_FLOOR_NS and took_ns > _SLOW_FACTOR * usual_ns:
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
        """A finding came after the request had ended. A trace is never sent twice."""
        if self._chosen.get(record.span_id):
            self.backlog.promote(record.span_id)
        else:
            self._choose(record, is_notable=True)

    async def close(self) -> None:
        """Send what waits, unless the collector takes too long."""
        self._closing.set()
        self._due.set()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._task, _CLOSE_SECS)
        self._link.close()

    def _first_of_model(self, took_ns: int) -> int:
        if len(self._usual_ns) > _MAX_MODELS_TIMED:
            self._usual_ns.clear()
        return took_ns

    def _choose(self, record: Record, *, is_notable: bool) -> bool:
        parcel = Parcel(record, {}, is_notable)
        if not self.backlog.add(parcel):
            return False
        self._chosen.add(record)
        # A record names its batch mates by span id alone, and a link needs their trace ids too.
        for step in record.walk():
            for span_id in batch_mates(step.batch, record.span_id) if step.batch else ():
                mate = self._running.get(span_id)
                if trace_id := mate.trace_id if mate else self._batched.get(span_id):
                    parcel.mates[span_id] = trace_id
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
        """Returns False at the first batch that fails."""
        ended_by_ns = monotonic_ns() - linger_ns
        while True:
            parcels, encoded, size = [], [], 0
            while size < _BATCH_BYTES and (parcel := self.backlog.take(ended_by_ns)):
                try:
                    encoded.append(Raw(_encode((parcel.record, parcel.mates))))
                except (TypeError, ValueError, OverflowError, RecursionError):
                    self.backlog.dropped["unencodable"] += 1
                    continue
                parcels.append(parcel)
                size += len(encoded[-1])
            if not parcels:
                return True
            problem, skipped = await self._link.send(_encode(encoded))
            if problem:
                self.backlog.put_back(parcels)
                self._report(
                    EXPORT_FAILING(
                        f"traces cannot be exported: {problem}",
                        "check that the collector is up, and the endpoint and protocol; "
                        "`clearspan why` has these traces anyway",
                    )
                )
                return False
            self.backlog.dropped["unencodable"] += skipped
            self.exported += len(parcels) - skipped


async def _wait(event: asyncio.Event, secs: float) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), secs)
