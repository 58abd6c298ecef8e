"""Tells a streamed tensor that will not stop growing from one that is meant to grow."""

from collections import deque
from itertools import pairwise
from typing import Any

from ..findings.catalogue.tensors import RUNAWAY_GROWTH
from ..findings.finding import Finding

FEWEST_TELLING_RESPONSES = 6
# A run of growing gains can begin by chance at any response of a long stream, so a run that does
# not begin at the first response must be longer.
_ACCELERATING_FROM_START = 10
_ACCELERATING_ANYWHERE = 14
# A buffer that is padded to powers of two also doubles, but it stays at each size ever longer.
_MAX_REPEATS = 2


class SizeSeries:
    """The sizes of one tensor along a stream.

    It looks at how much each response adds. Cumulative text adds uneven but bounded amounts, and
    unrelated chunks add and remove at random. Only a runaway adds more every time.
    """

    __slots__ = ("_from_start", "_repeats", "runaway", "sizes")

    def __init__(self) -> None:
        # This holds the latest run of rising sizes.
        self.sizes: deque[int] = deque(maxlen=_ACCELERATING_ANYWHERE)
        self.runaway = False
        self._from_start = True
        self._repeats = 0

    def add(self, size: int) -> bool:
        """Add the next size. Return True only when the series is first seen to run away."""
        sizes = self.sizes
        if sizes and size <= sizes[-1]:
            if size == sizes[-1] and self._repeats < _MAX_REPEATS:
                self._repeats += 1
                return False
            sizes.clear()
            self._from_start = False
        self._repeats = 0
        sizes.append(size)
        if self.runaway or len(sizes) < FEWEST_TELLING_RESPONSES:
            return False
        self.runaway = self._multiplies() or self._accelerates()
        return self.runaway

    @property
    def still_growing(self) -> bool:
        """Whether the series has run away, and its latest size rose again."""
        return self.runaway and len(self.sizes) > 1

    def finding(self, model: str, tensor: str, **context: Any) -> Finding:
        return RUNAWAY_GROWTH(
            f"output `{tensor}` of model `{model}` grows faster than linearly with each "
            f"response: {', '.join(map(str, self.sizes))} bytes",
            "look for a buffer that is appended to itself, and send only what is new",
            model=model,
            tensor=tensor,
            sizes_bytes=list(self.sizes),
            **context,
        )

    def _multiplies(self) -> bool:
        """Return whether the gains grow by a steady factor, or by a rising one."""
        sizes = self.sizes
        if sizes[-1] < 2 * sizes[-FEWEST_TELLING_RESPONSES]:
            return False
        gains = _gains(list(sizes)[-FEWEST_TELLING_RESPONSES:])
        ratios = [after / before for before, after in pairwise(gains)]
        is_steady = min(ratios) >= 1.4 and max(ratios) <= 1.25 * min(ratios)
        return is_steady or (min(ratios) >= 2 and ratios == sorted(ratios))

    def _accelerates(self) -> bool:
        """Return whether every gain has exceeded the one before, for too long to be chance."""
        needed = _ACCELERATING_FROM_START if self._from_start else _ACCELERATING_ANYWHERE
        self._from_start &= len(self.sizes) < _ACCELERATING_FROM_START
        return len(self.sizes) >= needed and min(_gains(_gains(list(self.sizes)))) > 0


def _gains(values: list[int]) -> list[int]:
    return [after - before for before, after in pairwise(values)]
