"""Tells a leak from memory that grows once."""

from collections import deque
from collections.abc import Callable
from itertools import pairwise

from msgspec import Struct

_WINDOWS = 8
# By the requests in a window, the least growth over all windows. Longer ones catch slower leaks.
_MIN_GROWTH_MIB = {8: 48, 24: 64, 64: 96, 512: 96, 4096: 96, 32768: 96}
_SAMPLE_EVERY = min(_MIN_GROWTH_MIB)


class Sample(Struct, frozen=True, gc=False):
    requests: int  # served so far
    size: int


class MemorySeries:
    """A process's memory, sampled by requests and not by time, since a burst is quickly over.

    A leak adds a similar amount in every window of requests; weights that load late, a cache that
    fills or an allocator that settles do not.
    """

    def __init__(self) -> None:
        self._requests = 0
        self._due = _SAMPLE_EVERY
        self._samples = {window: deque[Sample](maxlen=_WINDOWS + 1) for window in _MIN_GROWTH_MIB}

    def add(self, requests: int, measure: Callable[[], int]) -> list[Sample] | None:
        """If it is a leak, the samples that show it."""
        self._requests += requests
        if self._requests < self._due:
            return None
        self._due = self._requests + _SAMPLE_EVERY
        sample = Sample(self._requests, measure())
        for window, samples in self._samples.items():
            if samples and sample.requests - samples[-1].requests < window:
                continue
            samples.append(sample)
            if _is_leak(samples, _MIN_GROWTH_MIB[window] << 20):
                evidence = list(samples)
                samples.clear()
                return evidence
        return None

    def forget(self) -> None:
        for samples in self._samples.values():
            samples.clear()


def _is_leak(samples: deque[Sample], min_growth: int) -> bool:
    if len(samples) <= _WINDOWS or samples[-1].size - samples[0].size < min_growth:
        return False
    least = min(bytes_per_request(*pair) for pair in pairwise(samples))
    return 3 * least >= bytes_per_request(samples[0], samples[-1])


def bytes_per_request(first: Sample, last: Sample) -> float:
    return (last.size - first.size) / (last.requests - first.requests)
