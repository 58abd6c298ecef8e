"""Counts clients' requests by outcome, and findings by code. This is the hot path."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, Exemplar, HistogramMetricFamily, Metric

from clearspan_engines.findings.finding import Finding

from ..tracing.recorder import Meter
from ..tracing.records import CLIENT_KINDS, Record
from .histogram import PENDING_LIMIT, Histogram, exemplar

OUTCOMES = ("ok", "invalid", "error", "cancelled")
_SERVER_FAULTS = ("UNKNOWN", "INTERNAL", "UNAVAILABLE")


class _RequestSeries(Histogram):
    """Durations for one model and outcome, and the two requests that will be its exemplars."""

    __slots__ = ("exemplar", "latest", "slowest", "slowest_ns")

    def __init__(self) -> None:
        super().__init__()
        self.latest: Record | None = None
        self.slowest: Record | None = None
        self.slowest_ns = 0
        self.exemplar: Exemplar | None = None  # This one goes on `requests_total`.


@dataclass(slots=True)
class _ExemplarCount:
    value: int = 0
    exemplar: Exemplar | None = None


class RequestMeter(Meter):
    """Counts by model. A name that is no model's, such as a typo, counts under model ""."""

    def __init__(self, is_model: Callable[[str], bool]) -> None:
        self._is_model = is_model
        self._series: dict[str, dict[str, _RequestSeries]] = {outcome: {} for outcome in OUTCOMES}
        self._ok = self._series["ok"]
        self._findings: dict[tuple[str, str, str], _ExemplarCount] = {}

    def ended(self, record: Record, is_linkable: bool) -> None:
        if record.kind not in CLIENT_KINDS:
            return
        by_model = self._ok if record.error is None else self._series[outcome_of(record.error)]
        series = by_model.get(record.model)
        if series is None:
            model = self._label(record.model)
            series = by_model.get(model) or by_model.setdefault(model, _RequestSeries())
        took_ns = record.end_ns - record.start_ns
        series.pending.append(took_ns)
        if len(series.pending) > PENDING_LIMIT:
            series.flush()
        if is_linkable:
            series.latest = record
            if took_ns > series.slowest_ns:
                series.slowest, series.slowest_ns = record, took_ns

    def found(self, finding: Finding, record: Record | None) -> None:
        key = (finding.code, finding.severity, self._label(str(finding.context.get("model", ""))))
        count = self._findings.get(key) or self._findings.setdefault(key, _ExemplarCount())
        count.value += 1
        if record is not None:
            count.exemplar = exemplar(record, 1)

    def take_exemplars(self) -> list[Record]:
        """Make each series' latest and slowest request its exemplars, and return those records."""
        records = []
        for by_model in self._series.values():
            for series in by_model.values():
                for record in filter(None, (series.latest, series.slowest)):
                    series.add_exemplar(record.end_ns - record.start_ns, record)
                    series.exemplar = exemplar(record, 1)
                    records.append(record)
                series.latest, series.slowest, series.slowest_ns = None, None, 0
        return records

    def families(self, serving: set[str]) -> Iterator[Metric]:
        self._forget_removed_models()
        labels = ("model", "outcome")
        requests = CounterMetricFamily("clearspan_requests", "Clients' requests", labels=labels)
        durations = HistogramMetricFamily(
            "clearspan_request_duration_seconds",
            "From a request's arrival to its last response",
            labels=labels,
        )
        for outcome, by_model in self._series.items():
            # A series that first appears at 1 has no increase, so these begin at 0.
            for model in {"", *serving} - by_model.keys():
                requests.add_metric((model, outcome), 0)
            for model, series in by_model.items():
                _add_count(
                    requests, (model, outcome), _ExemplarCount(series.count(), series.exemplar)
                )
                series.write(durations, (model, outcome))
        findings = CounterMetricFamily(
            "clearspan_findings",
            "Findings, once for each request, by the model that they blame",
            labels=("code", "severity", "model"),
        )
        for key, count in self._findings.items():
            _add_count(findings, key, count)
        yield from (requests, durations, findings)

    def _label(self, name: str) -> str:
        return name if name and self._is_model(name) else ""

    def _forget_removed_models(self) -> None:
        for by_model in self._series.values():
            for model in [model for model in by_model if model != self._label(model)]:
                del by_model[model]
        self._findings = {k: v for k, v in self._findings.items() if k[2] == self._label(k[2])}


def outcome_of(error: Finding) -> str:
    """Return the `outcome` label of a request that ended with this error."""
    if error.status == "CANCELLED":
        return "cancelled"
    return "error" if error.status in _SERVER_FAULTS else "invalid"


def _add_count(family: CounterMetricFamily, labels: tuple[str, ...], count: _ExemplarCount) -> None:
    family.add_metric(labels, count.value)
    family.samples[-1] = family.samples[-1]._replace(exemplar=count.exemplar)
