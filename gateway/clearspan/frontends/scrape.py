"""The page that Prometheus scrapes."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import ProcessCollector, exposition
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.openmetrics import exposition as open_exposition

from ..metrics.clients import ClientMeter
from ..metrics.custom import CustomMetrics
from ..metrics.gpu import GpuMetrics
from ..metrics.loads import Deployment, ModelKind, load_families
from ..metrics.loop_lag import LoopLag
from ..metrics.merge import merge_families
from ..metrics.models import ModelState, Workers, state_families
from ..metrics.relays import RelaySplitter
from ..metrics.requests import RequestMeter
from ..metrics.text import TextFamily, render
from ..metrics.triton import MetricsConfig, ModelReading, cpu_families, model_families
from ..models.ensemble.model import Ensemble
from ..models.local import LocalModel
from ..models.model import Model
from ..models.remote.model import RemoteModel
from ..repository.gpus import find_gpus
from ..repository.registry import Registry
from ..settings import Settings
from ..storage.trace_store import TraceStore
from ..tracing.recorder import Recorder
from ..workers.worker import Worker
from .admission import Budget
from .worker_readings import WorkerReadings

_TEXT = "text/plain; version=0.0.4; charset=utf-8"
_OPEN_METRICS = "application/openmetrics-text; version=1.0.0; charset=utf-8"


class Scraper:
    """Gathers every metric for one scrape. Make it on the event loop, before the first request."""

    def __init__(
        self,
        settings: Settings,
        config: MetricsConfig,
        registry: Registry,
        custom: CustomMetrics,
        recorder: Recorder,
        store: TraceStore,
        budget: Budget,
    ) -> None:
        self._settings = settings
        self._config = config
        self._registry = registry
        self._custom = custom
        self._store = store
        self._budget = budget
        self._recorder = recorder
        self._requests = recorder.meter = RelaySplitter(lambda: _request_meter(settings, registry))
        for entry in recorder.finding_counts.newest_first():  # These came before the meter existed.
            self._requests.found(entry.finding, None)
        self._gpus: GpuMetrics | None = None
        if settings.allow_metrics and settings.allow_gpu_metrics:
            self._gpus = GpuMetrics([device.uuid for device in find_gpus().devices])
        self._loop_lag = LoopLag()
        self._process = ProcessCollector(namespace="clearspan", registry=None)
        self._readings = WorkerReadings()
        self._clashes: set[str] = set()

    async def page(self, accept: str) -> tuple[bytes, str]:
        """Return the body and its media type. Only OpenMetrics has room for exemplars."""
        workers = [worker for model in self._registry.models() for worker in _live_workers(model)]
        await self._readings.refresh(workers)
        models = list(self._registry.models())
        page = _MetricsPage(list(self._text_families(models)), list(self._own_families(models)))
        # With many models, writing the lines takes long enough to delay requests.
        return await asyncio.to_thread(page.render, "application/openmetrics-text" in accept)

    def _text_families(self, models: list[Model]) -> Iterator[TextFamily]:
        """Yield Triton's and the models' metrics, whose names must be written exactly as given."""
        yield from model_families([_reading(model) for model in models], self._config)
        if self._settings.allow_cpu_metrics:
            yield from cpu_families()
        if self._gpus is not None:
            yield from self._gpus.families
        workers = [worker for model in models for worker in _live_workers(model)]
        from_engines = self._readings.engine_families(workers)
        yield from merge_families(self._custom.families(), from_engines, self._note_clash)

    def _note_clash(self, name: str) -> None:
        if name not in self._clashes:
            self._clashes.add(name)
            reason = "a model has declared a metric of that name with another type"
            self._recorder.log.write("warning", "metric_left_out", metric=name, reason=reason)

    def _own_families(self, models: list[Model]) -> Iterator[Metric]:
        """Yield the `clearspan_*` metrics, which prometheus_client writes."""
        timings = {(model.name, model.version): model.statistics.timings for model in models}
        for record in self._requests.take_exemplars():
            for step in record.walk():
                if step.end_ns and (step.model, step.version) in timings:
                    timings[step.model, step.version].add_exemplar(step, record)
        yield from self._requests.families({model.name for model in models})
        yield from state_families([self._state(model) for model in models])
        deployed = [self._deployment(model) for model in models]
        yield from load_families(deployed, self._registry.load_failures())
        held = "What open requests and unread answers hold of --max-inflight-bytes"
        held_bytes = self._budget.in_flight.total + self._budget.slot_waits.total
        yield GaugeMetricFamily("clearspan_inflight_bytes", held, held_bytes)
        yield self._loop_lag.family()
        yield from self._process.collect()
        yield from self._trace_counts()

    def _trace_counts(self) -> Iterator[Metric]:
        family = CounterMetricFamily(
            "clearspan_traces_dropped", "Traces that were lost", labels=("sink", "reason")
        )
        for reason, count in self._store.dropped.items():
            family.add_metric(("store", reason), count)
        if exporter := self._recorder.exporter:
            for reason, count in exporter.dropped.items():
                family.add_metric(("otlp", reason), count)
            sent = "Traces that the collector accepted"
            yield CounterMetricFamily("clearspan_traces_exported", sent, exporter.exported)
        yield family

    def _state(self, model: Model) -> ModelState:
        return ModelState(
            (model.name, model.version),
            model.statistics.flushed(),
            model.is_up(),
            model.open_calls,
            model.signature.decoupled,
            isinstance(model, Ensemble),
            self._workers(model) if isinstance(model, LocalModel) else None,
            model.endpoint_counts() if isinstance(model, RemoteModel) else None,
            oldest_wait_ns=model.oldest_wait_ns() if isinstance(model, LocalModel) else None,
        )

    def _deployment(self, model: Model) -> Deployment:
        kind: ModelKind = "ensemble" if isinstance(model, Ensemble) else "local"
        target = model.name
        if isinstance(model, RemoteModel):
            given = model.config.parameters.get("remote_model")
            kind, target = "remote", (given and given.string_value) or model.name
        loaded_at = self._registry.entries[model.name].loaded_at[model.version]
        return Deployment(model.name, model.version, kind, target, model.digest, loaded_at)

    def _workers(self, model: LocalModel) -> Workers:
        live = _live_workers(model)
        futures: Counter[str] = Counter()
        for worker in live:
            futures.update(self._readings.futures(worker), call=len(worker.bls))
        resident_bytes = max(map(self._readings.resident_bytes, live), default=0)
        return Workers(
            len(model.pool.workers), len(live), model.pool.restarts, resident_bytes, futures
        )


@dataclass
class _MetricsPage:
    """A snapshot of the metrics, which can be rendered on another thread."""

    text_families: list[TextFamily]
    own_families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.own_families

    def render(self, open_metrics: bool) -> tuple[bytes, str]:
        writer = open_exposition if open_metrics else exposition
        body = render(self.text_families, open_metrics=open_metrics) + writer.generate_latest(self)
        return body, _OPEN_METRICS if open_metrics else _TEXT


def _request_meter(settings: Settings, registry: Registry) -> RequestMeter:
    def is_model(name: str) -> bool:
        return name in registry.entries

    max_clients = settings.metrics_max_clients
    return ClientMeter(is_model, max_clients) if max_clients else RequestMeter(is_model)


def _live_workers(model: Model) -> list[Worker]:
    return model.pool.live() if isinstance(model, LocalModel) else []


def _reading(model: Model) -> ModelReading:
    tags = model.config.metric_tags
    labels = {f"_{key}": tags[key] for key in tags if key.isidentifier() and key.isascii()}
    labels |= {"model": model.name, "version": model.version}
    statistics = model.statistics.flushed()
    return ModelReading(labels, statistics, model.pending_count(), model.cache is not None)
