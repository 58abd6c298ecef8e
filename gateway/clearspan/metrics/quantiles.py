"""Quantiles over the latest observations, which prometheus-client's Summary does not offer."""

import math
from collections import deque
from collections.abc import Sequence

_WINDOW = 2048


class RecentQuantiles:
    """Keeps a window of the latest observations, and the count and sum of all of them."""

    def __init__(self) -> None:
        self._recent: deque[int] = deque(maxlen=_WINDOW)
        self.count = 0
        self.total = 0

    def add(self, values: Sequence[int]) -> None:
        self._recent += values
        self.count += len(values)
        self.total += sum(values)

    def at(self, quantiles: Sequence[float]) -> list[float]:
        ordered = sorted(self._recent)
        if not ordered:
            return [math.nan] * len(quantiles)
        return [ordered[max(0, math.ceil(q * len(ordered)) - 1)] for q in quantiles]
