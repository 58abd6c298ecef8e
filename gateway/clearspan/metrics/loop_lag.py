"""How late the event loop runs a timer, which is how long it keeps every request waiting."""

import asyncio
from time import monotonic_ns

from prometheus_client.core import HistogramMetricFamily, Metric

from .histogram import Histogram

_PERIOD_NS = 100_000_000


class LoopLag:
    """Runs a timer ten times a second, and keeps a histogram of how late it fired."""

    def __init__(self) -> None:
        self._lags = Histogram()
        self._arm()

    def family(self) -> Metric:
        family = HistogramMetricFamily(
            "clearspan_loop_lag_seconds", "How late the gateway ran a timer of 100 ms", labels=()
        )
        self._lags.write(family, ())
        return family

    def _arm(self) -> None:
        due_ns = monotonic_ns() + _PERIOD_NS
        asyncio.get_running_loop().call_later(_PERIOD_NS / 1e9, self._fire, due_ns)

    def _fire(self, due_ns: int) -> None:
        self._arm()  # This comes first, so that an exception below does not stop the timer.
        self._lags.observe(monotonic_ns() - due_ns)
