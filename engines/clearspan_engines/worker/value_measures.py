"""Reduces a tensor to a few figures, and the figures of many calls to one `ValueRange`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..protocol.tensors import Array, widen_bf16
from ..protocol.values import Side, ValueRange

# The figures of a smaller tensor, or of fewer calls, would say too much about one client's values.
MIN_ELEMENTS = 16
MIN_CALLS = 10
_MAX_READ_ELEMENTS = 16_384


class Measure(NamedTuple):
    """The figures of one tensor in one call. The first three leave out NaN and infinities."""

    low: float
    high: float
    mean: float
    non_finite_share: float


def thinned(array: Array) -> Array:
    """Return a flat copy of at most `_MAX_READ_ELEMENTS` evenly spaced elements."""
    step = math.ceil(array.size / _MAX_READ_ELEMENTS)
    # A step that shares a factor with a dimension would visit only some channels or columns.
    while math.gcd(step, array.size) > 1:
        step += 1
    return array.reshape(-1)[:: step or 1].copy()


def measure(array: Array, datatype: str) -> Measure | None:
    """Measure a tensor, or return None if it is small or not numeric."""
    if array.size < MIN_ELEMENTS or datatype in ("BOOL", "BYTES"):
        return None
    values = thinned(array)
    # The model may have told numpy to raise on overflows and signalling NaNs.
    with np.errstate(all="ignore"):
        values = (widen_bf16(values) if datatype == "BF16" else values).astype(np.float64)
        finite = values[np.isfinite(values)]
        if not finite.size:
            return Measure(0, 0, 0, 1)
        mean = float((finite / finite.size).sum())  # Dividing first keeps the sum from overflowing.
    return Measure(float(finite.min()), float(finite.max()), mean, 1 - finite.size / values.size)


def value_range(side: Side, tensor: str, measures: Sequence[Measure]) -> ValueRange | None:
    """Aggregate a tensor's measures, or return None if they are too few to hide each call."""
    # A tensor may be the same in calls that differ in another, and then it counts once. One that
    # has only zeros or no finite value tells nothing of a client, and may mark a broken model.
    blank = [each for each in measures if each.low == each.high == 0]
    measures = [*blank, *set(measures).difference(blank)]
    if len(measures) < MIN_CALLS:
        return None
    all_lows, all_highs, all_means, shares = zip(*measures, strict=True)
    lows, highs, means = map(_middle_half, (all_lows, all_highs, all_means))
    spread = max(lows[-1] - lows[0], highs[-1] - highs[0])
    figures = (_mean(lows), _mean(highs), _mean(means), spread, _mean(shares))
    return ValueRange(side, tensor, len(measures), *map(_rounded, figures))


def _middle_half(values: Sequence[float]) -> list[float]:
    """Drop the outer quarters, since one outlier would show through a plain mean."""
    quarter = len(values) // 4
    return sorted(values)[quarter : len(values) - quarter]


def _mean(values: Sequence[float]) -> float:
    return sum(value / len(values) for value in values)


def _rounded(value: float) -> float:
    """Keep three significant digits, and stay far enough from infinity for sums and for JSON."""
    return float(f"{max(-1e300, min(value, 1e300)):.3g}")
