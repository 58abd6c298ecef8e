"""Learns from a model's batches how much padding is worth one batch saved.

On a GPU a batch's time hardly depends on its size, so nearly any padding pays. On a CPU the time is
mostly proportional to the size, so very little does. A line fitted to the latest batches tells the
two apart: its intercept is what a batch costs in itself, and its slope what an element costs.
"""

import math
import statistics
from collections import deque

_WINDOW_BATCHES = 64
_BATCHES_PER_FIT = 8
# Below this correlation, the size of a batch explains too little of its time to be worth saving.
_MIN_CORRELATION = 0.5
# A batch also costs a round trip to the worker, which its measured time leaves out.
_ROUND_TRIP_NS = 250_000


class PaddingCost:
    """Estimates `free_elements`, how many padded elements cost as much as one more batch.

    It is infinite until enough batches have been measured.
    """

    def __init__(self) -> None:
        self.free_elements = math.inf
        self._batches: deque[tuple[int, int]] = deque(maxlen=_WINDOW_BATCHES)
        self._count = 0

    def add(self, elements: int, took_ns: int) -> None:
        """Take the size of a batch that has run, with its padding, and the time that it took."""
        self._count += 1
        if self._count > 1:  # The first batch also pays for what the model sets up on first use.
            self._batches.append((elements, took_ns))
        if self._count % _BATCHES_PER_FIT == 0:
            self._fit()

    def _fit(self) -> None:
        sizes, times_ns = zip(*self._batches, strict=True)
        try:
            correlation = statistics.correlation(sizes, times_ns)
        except statistics.StatisticsError:  # Batches that are all alike say nothing new.
            return
        if correlation < _MIN_CORRELATION:
            self.free_elements = math.inf
        else:
            element_ns, batch_ns = statistics.linear_regression(sizes, times_ns)
            self.free_elements = (max(0, batch_ns) + _ROUND_TRIP_NS) / element_ns
