"""The page that Prometheus scrapes."""

from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, Metric

from ..metrics.text import render
from ..metrics.triton import Reading, cpu_families, model_families
from .gateway import Gateway


def scrape(gateway: Gateway) -> bytes:
    repository = gateway.repository
    readings = [
        Reading(
            {
                f"_{key}": tag
                for key, tag in model.config.metric_tags.items()
                if key.isidentifier() and key.isascii()
            }
            | {"model": model.name, "version": model.version},
            model.statistics,
            model.pending_count(),
            model.cache is not None,
        )
        for model in repository.models()
    ]
    families = [
        *model_families(readings, repository.metrics_config),
        *(cpu_families() if gateway.settings.allow_cpu_metrics else ()),
        *repository.custom_metrics.families(),
    ]
    return render(families) + generate_latest(_OwnMetrics(gateway))


class _OwnMetrics:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    def collect(self) -> Iterator[Metric]:
        findings = CounterMetricFamily(
            "clearspan_findings", "Findings, once for each request", labels=["code", "severity"]
        )
        for labels, count in self._gateway.recorder.tally.by_code.items():
            findings.add_metric(labels, count)
        yield findings
        dropped = CounterMetricFamily(
            "clearspan_traces_dropped", "Records that the trace store lost", labels=["reason"]
        )
        for reason, count in self._gateway.archive.dropped.items():
            dropped.add_metric([reason], count)
        yield dropped
