"""Custom metrics. The gateway holds the values, so all instances add to the same ones."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, cast

from ...sdk import queries
from . import _state
from ._errors import TritonModelException, ask_gateway
from ._text import as_text


class MetricKind(IntEnum):
    """Triton's kinds of metric, which models reach as attributes of MetricFamily."""

    COUNTER = 0
    GAUGE = 1
    HISTOGRAM = 2


class Metric:
    """One series of a custom metric."""

    def __init__(self, name: str, kind: MetricKind, series: int) -> None:
        self._name = name
        self._kind = kind
        self._series = series

    def increment(self, value: float) -> None:
        if self._kind is MetricKind.COUNTER and not value >= 0:
            raise TritonModelException(f"counter `{self._name}` cannot be incremented by {value}")
        self._change("increment", value, MetricKind.COUNTER, MetricKind.GAUGE)

    def set(self, value: float) -> None:
        self._change("set", value, MetricKind.GAUGE)

    def observe(self, value: float) -> None:
        self._change("observe", value, MetricKind.HISTOGRAM)

    def value(self) -> float:
        self._require("value", MetricKind.COUNTER, MetricKind.GAUGE)
        return float(ask_gateway(queries.ReadMetric(series=self._series)))

    def _change(self, action: queries.MetricAction, value: float, *kinds: MetricKind) -> None:
        self._require(action, *kinds)
        _state.worker.bls.tell(queries.ChangeMetric(self._series, action, float(value)))

    def _require(self, action: str, *kinds: MetricKind) -> None:
        if self._kind not in kinds:
            raise TritonModelException(f"{self._kind.name} `{self._name}` has no `{action}`")


class MetricFamily:
    """A custom metric, which has one series for each set of labels."""

    COUNTER = MetricKind.COUNTER
    GAUGE = MetricKind.GAUGE
    HISTOGRAM = MetricKind.HISTOGRAM

    def __init__(self, name: str, description: str, kind: MetricKind) -> None:
        self._name = as_text(name)
        self._kind = MetricKind(kind)
        ask_gateway(
            queries.DeclareMetricFamily(
                name=self._name,
                description=as_text(description),
                kind=cast(queries.MetricType, self._kind.name.lower()),
            )
        )

    def Metric(
        self, labels: dict[str, Any] | None = None, buckets: Sequence[float] | None = None
    ) -> Metric:
        series = ask_gateway(
            queries.DeclareMetricSeries(
                name=self._name,
                labels={as_text(key): as_text(value) for key, value in (labels or {}).items()},
                buckets=None if buckets is None else [float(bound) for bound in buckets],
            )
        )
        return Metric(self._name, self._kind, series)
