"""Counts requests by client, with --metrics-max-clients.

Senders choose their own names, so only a fixed number of names become labels, and later ones share
the label `(other)`. A name gives its place up after an idle hour. These are metrics of their own,
so that the others keep their labels, and their series can still begin at 0.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import monotonic_ns

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric

from ..tracing.records import CLIENT_KINDS, Record
from .histogram import Histogram
from .requests import OUTCOMES, RequestMeter, outcome_of

OTHER = "(other)"
IDLE_NS = 3600 * 10**9
_REFUSED_ACCESS = ("UNAUTHENTICATED", "FORBIDDEN")


@dataclass(slots=True)
class _ModelUse:
    """One client's requests to one model."""

    outcomes: Counter[str] = field(default_factory=Counter)
    durations: Histogram = field(default_factory=Histogram)


class ClientMeter(RequestMeter):
    """A `RequestMeter` that also counts by client. Requests with no client have the label ""."""

    def __init__(
        self,
        is_model: Callable[[str], bool],
        max_clients: int,
        clock_ns: Callable[[], int] = monotonic_ns,
    ) -> None:
        super().__init__(is_model)
        self._max_clients = max_clients
        self._clock_ns = clock_ns
        self._last_seen_ns: dict[str, int] = {}  # This has the names that are labels.
        self._uses: dict[tuple[str, str], _ModelUse] = defaultdict(_ModelUse)

    def ended(self, record: Record, is_linkable: bool) -> None:
        super().ended(record, is_linkable)
        if record.kind not in CLIENT_KINDS:
            return
        use = self._uses[self._label(record.model), self._client_label(record)]
        use.outcomes[outcome_of(record.error) if record.error else "ok"] += 1
        use.durations.observe(record.end_ns - record.start_ns)

    def families(self, serving: set[str]) -> Iterator[Metric]:
        yield from super().families(serving)
        self._forget_stale_series()
        requests = CounterMetricFamily(
            "clearspan_client_requests",
            "Requests, by the client that sent them",
            labels=("model", "client", "outcome"),
        )
        durations = HistogramMetricFamily(
            "clearspan_client_request_duration_seconds",
            "From a request's arrival to its last response, by client",
            labels=("model", "client"),
        )
        for labels, use in self._uses.items():
            for outcome in OUTCOMES:
                requests.add_metric((*labels, outcome), use.outcomes[outcome])
            use.durations.write(durations, labels)
        yield from (requests, durations)

    def _client_label(self, record: Record) -> str:
        name = record.client
        if name in ("", OTHER):
            return name
        # A sender without credentials must not take, or keep, the place of a real client.
        if record.error is not None and record.error.status in _REFUSED_ACCESS:
            return name if name in self._last_seen_ns else OTHER
        if name not in self._last_seen_ns and len(self._last_seen_ns) >= self._max_clients:
            return OTHER
        self._last_seen_ns[name] = record.end_ns
        return name

    def _forget_stale_series(self) -> None:
        oldest_ns = self._clock_ns() - IDLE_NS
        idle = {name for name, seen_ns in self._last_seen_ns.items() if seen_ns < oldest_ns}
        for name in idle:
            del self._last_seen_ns[name]
        for model, client in list(self._uses):
            if client in idle or model != self._label(model):
                del self._uses[model, client]
