"""The `clearspan_*` metrics of each model version."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from .statistics import Statistics

_LABELS = ("model", "version")
_BATCH_BOUNDS = [2**power for power in range(11)]
_FUTURE_KINDS = ("execute", "task", "thread", "job", "call")


@dataclass
class Workers:
    """The state of one model version's worker processes at a scrape."""

    wanted: int
    up: int
    restarts: int
    resident_bytes: int
    futures: Counter[str]  # This counts the unfinished futures of each kind.


@dataclass
class ModelState:
    """What a scrape reads from one model version for the `clearspan_*` metrics."""

    labels: tuple[str, str]
    statistics: Statistics
    is_up: bool
    open_calls: int
    is_decoupled: bool
    is_ensemble: bool
    workers: Workers | None
    # A remote model has the counts of its ready endpoints and of all.
    endpoints: tuple[int, int] | None
    oldest_wait_ns: int | None = None  # Only a local model has this.


def state_families(states: Sequence[ModelState]) -> Iterator[Metric]:
    streaming = [state for state in states if state.is_decoupled]
    executing = [state for state in states if not state.is_ensemble]
    for name, timing, description, chosen in (
        ("step_duration", "step", "A call of a model, whoever made it", states),
        ("queue_duration", "queue", "A call's wait in queues, even if it gave up", executing),
        ("execute_duration", "execute", "From the end of that wait to the last answer", executing),
        ("time_to_first_response", "first_response", "A stream's wait to begin", streaming),
        ("response_gap", "response_gap", "Between two responses of a stream", streaming),
    ):
        family = HistogramMetricFamily(f"clearspan_{name}_seconds", description, labels=_LABELS)
        for state in chosen:
            getattr(state.statistics.timings, timing).write(family, state.labels)
        yield family
    yield _batch_sizes(executing)
    yield _gauge("model_up", "Whether it can serve", {s.labels: s.is_up for s in states})
    yield _gauge("open_calls", "Calls queued or running", {s.labels: s.open_calls for s in states})
    yield _gauge("open_streams", "Streams not ended", {s.labels: s.open_calls for s in streaming})
    waits = {s.labels: s.oldest_wait_ns / 1e9 for s in states if s.oldest_wait_ns is not None}
    yield _gauge("oldest_queued_seconds", "How long the oldest queued call has waited", waits)
    remotes = {state.labels: state.endpoints for state in states if state.endpoints}
    yield _gauge("endpoints_up", "Ready endpoints", {k: v[0] for k, v in remotes.items()})
    yield _gauge("endpoints_known", "Endpoints resolved", {k: v[1] for k, v in remotes.items()})
    yield from _worker_families({state.labels: state.workers for state in states if state.workers})


def _gauge(name: str, description: str, values: Mapping[tuple[str, str], float]) -> Metric:
    family = GaugeMetricFamily(f"clearspan_{name}", description, labels=_LABELS)
    for labels, value in values.items():
        family.add_metric(labels, value)
    return family


def _batch_sizes(states: Sequence[ModelState]) -> Metric:
    family = HistogramMetricFamily("clearspan_batch_size", "Rows in a batch", labels=_LABELS)
    for state in states:
        counts = {rows: totals[0] for rows, totals in state.statistics.batches.items()}
        buckets = [
            (str(float(bound)), sum(count for rows, count in counts.items() if rows <= bound))
            for bound in _BATCH_BOUNDS
        ]
        total_rows = sum(rows * count for rows, count in counts.items())
        family.add_metric(state.labels, [*buckets, ("+Inf", sum(counts.values()))], total_rows)
    return family


def _worker_families(workers: dict[tuple[str, str], Workers]) -> Iterator[Metric]:
    for name, attribute, description in (
        ("workers_wanted", "wanted", "Instances in the config"),
        ("workers_up", "up", "Instances that have a live worker"),
        ("worker_memory_bytes", "resident_bytes", "The largest worker, with its child processes"),
    ):
        yield _gauge(name, description, {k: getattr(v, attribute) for k, v in workers.items()})
    restarts = CounterMetricFamily(
        "clearspan_worker_restarts", "Attempts to replace a worker", labels=_LABELS
    )
    futures = GaugeMetricFamily(
        "clearspan_open_futures", "Futures that have not finished", labels=(*_LABELS, "kind")
    )
    for labels, pool in workers.items():
        restarts.add_metric(labels, pool.restarts)
        for kind in _FUTURE_KINDS:
            futures.add_metric((*labels, kind), pool.futures[kind])
    yield from (restarts, futures)
