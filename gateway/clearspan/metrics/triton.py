"""The `nv_*` metrics, under the names that Triton's dashboards and autoscalers query."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import psutil

from .quantiles import RecentQuantiles
from .statistics import STAGES, Statistics
from .text import TextFamily, TextSample

_FAILURE_REASONS = ("REJECTED", "CANCELED", "BACKEND", "OTHER")


class ModelReading(NamedTuple):
    """What a scrape reads from one model version for the `nv_*` metrics."""

    labels: dict[str, str]
    statistics: Statistics
    pending: int
    is_cached: bool


@dataclass(frozen=True)
class MetricsConfig:
    """Which latency metrics `--metrics-config` asks for."""

    counter_latencies: bool = True
    summary_latencies: bool = False
    summary_quantiles: tuple[float, ...] = (0.5, 0.9, 0.95, 0.99, 0.999)

    def new_statistics(self) -> Statistics:
        if not self.summary_latencies:
            return Statistics()
        return Statistics(summaries={stage: RecentQuantiles() for stage in ("request", *STAGES)})


def model_families(readings: Sequence[ModelReading], config: MetricsConfig) -> Iterator[TextFamily]:
    def counter(
        name: str, description: str, read: Callable[[Statistics], int], *, cached: bool = False
    ) -> TextFamily:
        chosen = [reading for reading in readings if reading.is_cached or not cached]
        return TextFamily(
            name, "counter", description, [TextSample(r.labels, read(r.statistics)) for r in chosen]
        )

    yield counter("nv_inference_request_success", "Requests that succeeded", lambda s: s.successes)
    failures = [
        TextSample(reading.labels | {"reason": reason}, reading.statistics.failures[reason])
        for reading in readings
        for reason in _FAILURE_REASONS
    ]
    yield TextFamily("nv_inference_request_failure", "counter", "Requests that failed", failures)
    yield counter("nv_inference_count", "Batch rows inferred, cache hits apart", lambda s: s.rows)
    yield counter("nv_inference_exec_count", "Batches executed", lambda s: s.executions)
    pending = [TextSample(reading.labels, reading.pending) for reading in readings]
    yield TextFamily(
        "nv_inference_pending_request_count", "gauge", "Requests not yet begun", pending
    )
    loads = [TextSample(reading.labels, reading.statistics.load_secs) for reading in readings]
    yield TextFamily("nv_model_load_duration_secs", "gauge", "Time taken to load", loads)
    for stage in ("request", *STAGES):
        description = f"Microseconds in {stage}, of requests that succeeded"
        if config.counter_latencies:
            times = [TextSample(r.labels, r.statistics.stage_ns(stage) // 1000) for r in readings]
            yield TextFamily(f"nv_inference_{stage}_duration_us", "counter", description, times)
        if config.summary_latencies:
            summary = [sample for r in readings for sample in _summary(r, stage, config)]
            yield TextFamily(f"nv_inference_{stage}_summary_us", "summary", description, summary)
    if any(reading.is_cached for reading in readings):
        for name, description, read in (
            ("num_hits", "Cache hits", lambda s: s.cache_hits),
            ("num_misses", "Cache misses", lambda s: s.cache_misses),
            ("hit_duration", "Microseconds in hits", lambda s: s.cache_hit_ns // 1000),
            ("miss_duration", "Microseconds in misses", lambda s: s.cache_miss_ns // 1000),
        ):
            yield counter(f"nv_cache_{name}_per_model", description, read, cached=True)


def cpu_families() -> Iterator[TextFamily]:
    memory = psutil.virtual_memory()
    for name, description, value in (
        ("utilization", "CPU use since the last scrape, 0 to 1", psutil.cpu_percent() / 100),
        ("memory_total_bytes", "The machine's memory", memory.total),
        ("memory_used_bytes", "Memory in use on the machine", memory.total - memory.available),
    ):
        yield TextFamily(f"nv_cpu_{name}", "gauge", description, [TextSample({}, value)])


def _summary(reading: ModelReading, stage: str, config: MetricsConfig) -> Iterator[TextSample]:
    recent = (reading.statistics.summaries or {})[stage]
    values = recent.at(config.summary_quantiles)
    for quantile, value_ns in zip(config.summary_quantiles, values, strict=True):
        yield TextSample(reading.labels | {"quantile": str(quantile)}, value_ns / 1000)
    yield TextSample(reading.labels, recent.count, "_count")
    yield TextSample(reading.labels, recent.total // 1000, "_sum")
