"""A histogram that takes its observations many at a time, and keeps an exemplar for each bucket."""

from bisect import bisect_left
from collections.abc import Sequence
from time import time

import numpy as np
from numpy.typing import NDArray
from prometheus_client.core import Exemplar, HistogramMetricFamily

from ..tracing.records import Record

_NS_PER_SEC = 10**9
# The bounds are 1, 2.5 and 5 in each decade, from 100 microseconds to 250 seconds.
_BOUNDS_NS = [first * 10**power for power in range(4, 11) for first in (10, 25, 50)][:-1]
_BOUND_LABELS = [*(str(bound / _NS_PER_SEC) for bound in _BOUNDS_NS), "+Inf"]
# This many observations wait to be counted together, since numpy's cost is mostly per call.
PENDING_LIMIT = 2048


def exemplar(record: Record, value: float) -> Exemplar:
    """Make an exemplar with the request's IDs. Its `span_id` is what `clearspan why` takes."""
    labels = {"trace_id": record.trace_id, "span_id": record.span_id}
    return Exemplar(labels, value, record.end_wall_ns / _NS_PER_SEC if record.end_ns else time())


class Histogram:
    """Counts durations. The hottest paths repeat the lines of `observe`, to save a call."""

    __slots__ = ("_counts", "_exemplars", "_total_secs", "pending")

    def __init__(self) -> None:
        self.pending: list[int] = []
        self._counts = np.zeros(len(_BOUND_LABELS), np.int64)
        self._total_secs = 0.0
        self._exemplars: dict[int, Exemplar] = {}  # The key is a bucket's index.

    def observe(self, duration_ns: int) -> None:
        self.pending.append(duration_ns)
        if len(self.pending) > PENDING_LIMIT:
            self.flush()

    def add(self, durations_ns: NDArray[np.int64]) -> None:
        buckets = np.searchsorted(_BOUNDS_NS, durations_ns)
        self._counts += np.bincount(buckets, minlength=len(_BOUND_LABELS))
        self._total_secs += float(durations_ns.clip(0).sum(dtype=np.float64)) / _NS_PER_SEC

    def flush(self) -> None:
        """Move the pending observations into the buckets."""
        if self.pending:
            self.add(np.array(self.pending, np.int64))
            self.pending.clear()

    def count(self) -> int:
        return int(self._counts.sum()) + len(self.pending)

    def add_exemplar(self, duration_ns: int, record: Record) -> None:
        bucket = bisect_left(_BOUNDS_NS, duration_ns)
        self._exemplars[bucket] = exemplar(record, duration_ns / _NS_PER_SEC)

    def write(self, family: HistogramMetricFamily, labels: Sequence[str]) -> None:
        """Add this histogram to a family, as the series with these labels."""
        self.flush()
        rows = enumerate(zip(_BOUND_LABELS, self._counts.cumsum().tolist(), strict=True))
        buckets = [(bound, count, self._exemplars.get(index)) for index, (bound, count) in rows]
        family.add_metric(labels, buckets, self._total_secs)  # type: ignore[arg-type]
