"""Tells growth that will not stop from growth that is meant."""

from collections import deque
from itertools import pairwise

_GEOMETRIC_RESPONSES = 6
_ACCELERATING_RESPONSES = 14


class SizeSeries:
    """The sizes of one tensor along a stream.

    It looks at how much each response adds. Cumulative text adds uneven but bounded amounts, and
    unrelated chunks add and remove at random. Only a runaway adds more every time.
    """

    __slots__ = ("_rising", "runaway", "sizes")

    def __init__(self) -> None:
        self.sizes: deque[int] = deque(maxlen=_ACCELERATING_RESPONSES)
        self.runaway = False
        self._rising = 0  # how many responses in a row were larger than the one before

    def add(self, size: int) -> bool:
        """Returns True once: when the series is first seen to run away."""
        sizes = self.sizes
        self._rising = self._rising + 1 if sizes and size > sizes[-1] else 0
        sizes.append(size)
        if self.runaway or self._rising < _GEOMETRIC_RESPONSES - 1:
            return False
        gains = [after - before for before, after in pairwise(sizes)][-self._rising :]
        self.runaway = _is_geometric(gains[1 - _GEOMETRIC_RESPONSES :]) or (
            len(gains) == _ACCELERATING_RESPONSES - 1
            and all(after > before for before, after in pairwise(gains))
        )
        return self.runaway

    @property
    def still_growing(self) -> bool:
        return self.runaway and self._rising > 0


def _is_geometric(gains: list[int]) -> bool:
    ratios = [after / before for before, after in pairwise(gains)]
    return min(ratios) >= 1.4 and max(ratios) <= 1.25 * min(ratios)


class MemorySeries:
    """A process's memory, sampled once every SAMPLE_EVERY requests.

    A leak adds a similar amount in every window of requests; weights that load late, or an
    allocator that settles, do not. Longer windows catch slower leaks.
    """

    SAMPLE_EVERY = 8
    _WINDOWS = 8
    _STRIDES = (1, 8, 64, 512, 4096)
    _MIN_GROWTH_BYTES = 96 << 20

    def __init__(self) -> None:
        self._count = 0
        self._samples = {stride: deque[int](maxlen=self._WINDOWS + 1) for stride in self._STRIDES}

    def add(self, size: int) -> tuple[int, list[int]] | None:
        """If it is a leak: over how many requests, and the samples that show it."""
        self._count += 1
        for stride, samples in self._samples.items():
            if self._count % stride:
                break
            samples.append(size)
            growth = size - samples[0]
            if len(samples) > self._WINDOWS and growth >= self._MIN_GROWTH_BYTES:
                least = min(after - before for before, after in pairwise(samples))
                if least * self._WINDOWS * 3 >= growth:
                    evidence = list(samples)
                    samples.clear()
                    return stride * self._WINDOWS * self.SAMPLE_EVERY, evidence
        return None
