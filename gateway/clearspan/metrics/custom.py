"""The metrics that models make with `pb_utils.MetricFamily`."""

import bisect
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from clearspan_engines.protocol import queries

from .text import TextFamily, TextSample

_NAME = re.compile(r"[a-zA-Z_:][a-zA-Z0-9_:]*")
_LABEL = re.compile(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]*")
_RESERVED = ("nv_inference_", "nv_cache_", "nv_cpu_", "nv_gpu_", "nv_model_", "clearspan_")
_MAX_SERIES = 10_000


@dataclass
class _CustomSeries:
    labels: dict[str, str]
    buckets: list[float]
    counts: list[int]  # There is one for each bucket, and a last one for +Inf.
    value: float = 0.0  # For a histogram, this is the sum.
    owners: set[object] = field(default_factory=set)


@dataclass
class _CustomFamily:
    description: str
    kind: str
    series: dict[frozenset[tuple[str, str]], int] = field(default_factory=dict)
    owners: set[object] = field(default_factory=set)


class CustomMetrics:
    """Holds models' own metrics. Each lasts for as long as some worker that made it does."""

    def __init__(self) -> None:
        self._families: dict[str, _CustomFamily] = {}
        self._series: dict[int, _CustomSeries] = {}
        self._ids = itertools.count(1)

    def handle(self, owner: object, query: queries.MetricQuery) -> float | None:
        """Carry out a worker's query. Raises ValueError, whose text the model sees."""
        if isinstance(query, queries.DeclareMetricFamily):
            self._add_family(owner, query.name, query.description, query.kind)
            return None
        if isinstance(query, queries.DeclareMetricSeries):
            return self._add_series(owner, query.name, query.labels, query.buckets)
        series = self._series[query.series]
        if isinstance(query, queries.ChangeMetric):
            series.value = query.value if query.action == "set" else series.value + query.value
            if query.action == "observe":
                series.counts[bisect.bisect_left(series.buckets, query.value)] += 1
        return series.value

    def release(self, owner: object) -> None:
        """Forget the series and families that only this worker had declared."""
        for name, family in list(self._families.items()):
            for labels, id in list(family.series.items()):
                self._series[id].owners.discard(owner)
                if not self._series[id].owners:
                    del self._series[id], family.series[labels]
            family.owners.discard(owner)
            if not family.owners:
                del self._families[name]

    def families(self) -> Iterator[TextFamily]:
        for name, family in self._families.items():
            samples = [
                sample
                for id in family.series.values()
                for sample in _samples(self._series[id], family.kind)
            ]
            yield TextFamily(name, family.kind, family.description, samples)

    def _add_family(self, owner: object, name: str, description: str, kind: str) -> None:
        if not _NAME.fullmatch(name) or name.startswith(_RESERVED):
            raise ValueError(f"`{name}` is not a valid metric name, or is one of the server's")
        family = self._families.setdefault(name, _CustomFamily(description, kind))
        if family.kind != kind:
            raise ValueError(f"the metric `{name}` exists already, as a {family.kind}")
        family.owners.add(owner)

    def _add_series(
        self, owner: object, name: str, labels: dict[str, str], buckets: list[float] | None
    ) -> int:
        family = self._families[name]
        taken = "le" if family.kind == "histogram" else None
        if bad := [label for label in labels if not _LABEL.fullmatch(label) or label == taken]:
            raise ValueError(f"`{bad[0]}` is not a valid label name")
        if (family.kind == "histogram") != (buckets is not None):
            raise ValueError(f"`{name}` is a {family.kind}, and only a histogram needs `buckets`")
        bounds = [bound for bound in buckets or () if bound != float("inf")]
        if bounds != sorted(set(bounds)):
            raise ValueError(f"the buckets of `{name}` must rise")
        key = frozenset(labels.items())
        if key not in family.series:
            if len(family.series) >= _MAX_SERIES:
                raise ValueError(f"`{name}` has reached the limit of {_MAX_SERIES} label sets")
            family.series[key] = id = next(self._ids)
            self._series[id] = _CustomSeries(labels, bounds, [0] * (len(bounds) + 1))
        self._series[family.series[key]].owners.add(owner)
        return family.series[key]


def _samples(series: _CustomSeries, kind: str) -> Iterator[TextSample]:
    if kind != "histogram":
        yield TextSample(series.labels, series.value)
        return
    bounds = [*map(str, series.buckets), "+Inf"]
    for bound, count in zip(bounds, itertools.accumulate(series.counts), strict=True):
        yield TextSample(series.labels | {"le": bound}, count, "_bucket")
    yield TextSample(series.labels, sum(series.counts), "_count")
    yield TextSample(series.labels, series.value, "_sum")
