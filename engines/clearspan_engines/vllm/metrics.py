"""The `vllm:*` metrics. vLLM counts them in prometheus_client's registry, which a scrape reads."""

from collections.abc import Iterable
from time import monotonic_ns
from typing import TYPE_CHECKING, Any, cast

from msgspec.structs import replace

from ..sdk import Reporter, queries

if TYPE_CHECKING:
    from prometheus_client import Histogram, Metric

_KINDS = ("counter", "gauge", "histogram")
# Triton's dashboards know this family of vLLM's by an older name.
_TRITON_NAMES = {"vllm:inter_token_latency_seconds": "vllm:time_per_output_token_seconds"}
# vLLM's buckets for the queue begin at 0.3 s, so this family is counted here, with these as well.
_QUEUE_TIME = "vllm:request_queue_time_seconds"
_SHORT_WAITS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5)


class EngineStats:
    """Notes when vLLM last stepped, and gives its metric families the worker's labels."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._labels: dict[str, str] = {}
        self._queue_time: Histogram | None = None
        self.stepped_ns = 0

    def publish(self) -> None:
        """Begin to export. Call this once vLLM has started, and before the first request."""
        from prometheus_client import Histogram

        load, families = self._reporter.load, _vllm_families()
        instance = load.instance + (f"_gpu{load.device_id}" if load.device_id else "")
        self._labels = {"model": load.model, "version": load.version, "model_instance": instance}
        for family in families:
            if family.name == _QUEUE_TIME and family.samples:
                bounds = {float(s.labels["le"]) for s in family.samples if "le" in s.labels}
                self._labels["model_name"] = family.samples[0].labels["model_name"]
                self._queue_time = Histogram(
                    _QUEUE_TIME,
                    family.documentation,
                    ["engine"],
                    buckets=sorted(bounds.union(_SHORT_WAITS)),
                    registry=None,
                )
                for sample in family.samples:
                    self._queue_time.labels(sample.labels["engine"])

    def record(self, scheduler: Any, iteration: Any, engine_index: int = 0) -> None:
        """Take one step's statistics. vLLM calls this on the event loop."""
        self.stepped_ns = monotonic_ns()
        if self._queue_time is None or iteration is None:
            return
        try:
            for request in iteration.finished_requests:
                self._queue_time.labels(engine_index).observe(request.queued_time)
        except AttributeError as error:  # If it reached vLLM, it would end every request.
            self._queue_time = None
            self._reporter.log("warning", "engine", f"{_QUEUE_TIME} has vLLM's buckets: {error}")

    def families(self) -> list[queries.EngineFamily]:
        """Return the present values, or nothing if they are not published. Any thread may ask."""
        if not self._labels:
            return []
        metrics = {family.name: family for family in _vllm_families()}
        if queue_time := self._queue_time:
            (metrics[_QUEUE_TIME],) = queue_time.collect()
        families = {name: _labelled(family, self._labels) for name, family in metrics.items()}
        for name, old_name in _TRITON_NAMES.items():
            if name in families:
                families.setdefault(old_name, replace(families[name], name=old_name))
        return list(families.values())


def _vllm_families() -> Iterable["Metric"]:
    from prometheus_client import REGISTRY

    return [f for f in REGISTRY.collect() if f.name.startswith("vllm:") and f.type in _KINDS]


def _labelled(family: "Metric", added: dict[str, str]) -> queries.EngineFamily:
    """Add labels to each series that lacks them. A few of vLLM's families lack `model_name`."""
    name = f"{family.name}_total" if family.type == "counter" else family.name
    series: dict[tuple[str, ...], queries.EngineSeries] = {}
    for sample in family.samples:
        if sample.name == f"{family.name}_created":
            continue
        labels = dict(sample.labels)
        bound = labels.pop("le", "")
        if (key := tuple(labels.values())) not in series:
            series[key] = queries.EngineSeries(added | labels, [])
        series[key].samples.append((sample.name.removeprefix(name), bound, sample.value))
    kind = cast("queries.MetricType", family.type)
    return queries.EngineFamily(name, kind, family.documentation, list(series.values()))
