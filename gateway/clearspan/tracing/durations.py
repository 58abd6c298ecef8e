"""Detects latency spikes: requests that are much slower than their model's recent mean."""

from collections.abc import Callable
from functools import lru_cache

_SPIKE_FACTOR = 5
# Clients choose the names, even of models that do not exist, so the table has a limit.
_MAX_MODELS = 4096


class RecentMean:
    """An exponential moving average of one model's request durations."""

    __slots__ = ("_mean_ns",)

    def __init__(self) -> None:
        self._mean_ns = 0.0

    def observe(self, took_ns: int) -> bool:
        """Add a duration, and return whether it was over five times the mean before it."""
        mean_ns = self._mean_ns or took_ns
        self._mean_ns = mean_ns + (took_ns - mean_ns) / 16
        return took_ns > _SPIKE_FACTOR * mean_ns


def recent_means() -> Callable[[str], RecentMean]:
    """Make a table that gives the `RecentMean` for a model's name."""
    return lru_cache(_MAX_MODELS)(lambda model: RecentMean())
