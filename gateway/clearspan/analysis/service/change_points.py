"""Finds when a series of values changed, by binary segmentation."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from .shifts import MIN_GROUP, MIN_SIGMAS, Shift, find_shift

_MAX_DEPTH = 5
_MIN_PRESENT = 20
_MIN_BASELINE = 20
# A tail is made of the values that exceed the median by one of these factors.
_TAIL_FACTORS = (2, 4, 10)
# A climb is followed back for as long as each regime is this much lower than the next.
_CLIMB_FACTOR = 1.05
# A level that was usual for this long before a rise is part of a cycle, and so it is not news.
_CYCLE_NS = 48 * 3600 * 10**9


class Rise(NamedTuple):
    """A series is higher now than it was. These select rows of the series."""

    baseline: slice
    since: slice  # This runs from the end of the baseline to the end of the series.
    present: slice
    shift: Shift
    is_gradual: bool


def regimes(values: Any) -> list[slice]:
    """Split a series into stretches within which it does not change, in order."""
    return _regimes(np.maximum(1, values), _level_and_tail)


def steady_stretches(values: Any) -> list[slice]:
    """Return the regimes that are long enough to judge by. A warm-up or a hiccup is not."""
    lasting = [rows for rows in regimes(values) if rows.stop - rows.start >= _MIN_BASELINE]
    return lasting or [slice(0, len(values))]


def latest_rise_in_mean(values: Any, factor: float) -> int:
    """Return the row since which a series has had its present mean, or 0 if it was never lower.

    Unlike `latest_rise`, this suits a series that is mostly zeros.
    """
    *earlier, last = _regimes(values / max(1, values.mean()), lambda part: [part])
    present = values[min(last.start, len(values) - _MIN_PRESENT) :].mean()
    return next((rows.stop for rows in earlier[::-1] if factor * values[rows].mean() < present), 0)


def latest_rise(wall_ns: Any, values: Any, factor: float, min_excess: float) -> Rise | None:
    """Find the rise that brought a series to its present level, however long ago that was."""
    *earlier, last = regimes(values)
    present = slice(max(0, min(last.start, len(values) - _MIN_PRESENT)), len(values))

    def shift_from(rows: slice) -> Shift | None:
        return find_shift(values[rows], values[present], factor, min_excess)

    while earlier and not shift_from(earlier[-1]):
        earlier.pop()
    if not earlier:
        return None
    lowest = earlier.pop()
    while earlier and _CLIMB_FACTOR * _level(values[earlier[-1]]) < _level(values[lowest]):
        lowest = earlier.pop()
    baseline = slice(max(0, min(lowest.start, lowest.stop - _MIN_BASELINE)), lowest.stop)
    cycle = slice(int(np.searchsorted(wall_ns, wall_ns[lowest.stop - 1] - _CYCLE_NS)), lowest.stop)
    shift = shift_from(baseline)
    if shift is None or not shift_from(cycle):
        return None
    # A tail has too few members to show the shape of its rise.
    flat_count = baseline.stop - baseline.start
    is_gradual = shift.percentile == 0.5 and _is_gradual(values[baseline.start :], flat_count)
    return Rise(baseline, slice(lowest.stop, len(values)), present, shift, is_gradual)


def _regimes(values: Any, views_of: Callable[[Any], list[Any]]) -> list[slice]:
    """Cut a series where the mean of one of its views changes the most, and then each side."""

    def cuts(start: int, stop: int, depth: int) -> list[int]:
        if not depth or stop - start < 2 * MIN_GROUP:
            return []
        sigmas, at = max(map(_best_cut, views_of(values[start:stop])))
        if sigmas < MIN_SIGMAS:
            return []
        cut = start + at
        return [*cuts(start, cut, depth - 1), cut, *cuts(cut, stop, depth - 1)]

    bounds = [0, *cuts(0, len(values), _MAX_DEPTH), len(values)]
    return [slice(start, stop) for start, stop in pairwise(bounds)]


def _level_and_tail(values: Any) -> list[Any]:
    tails = (values > factor * np.median(values) for factor in _TAIL_FACTORS)
    return [np.log(values), *(tail for tail in tails if tail.sum() >= MIN_GROUP)]


def _best_cut(values: Any) -> tuple[float, int]:
    """Return how far the means on the two sides of the best cut differ, as a z-score, and where."""
    count = len(values)
    before = np.arange(MIN_GROUP, count - MIN_GROUP + 1)
    if values.dtype == bool:  # The normal distribution fits rare events badly, so this is a G-test.
        hits, total = np.cumsum(values)[before - 1], values.sum()
        apart = _log_likelihood(hits, before) + _log_likelihood(total - hits, count - before)
        sigmas = np.sqrt(2 * (apart - _log_likelihood(total, count)).clip(0))
    else:
        sums = np.cumsum(values - values.mean())[before - 1]
        # The floor keeps rounding errors in a constant series from passing for a change.
        spread = max(values.std(), 1e-3)
        sigmas = np.abs(sums) * np.sqrt(count / (before * (count - before))) / spread
    return float(sigmas.max()), int(before[sigmas.argmax()])


def _log_likelihood(hits: Any, count: Any) -> Any:
    return sum(part * np.log(np.maximum(part, 1) / count) for part in (hits, count - hits))


def _level(values: Any) -> float:
    return float(np.exp(np.log(np.maximum(1, values)).mean()))


def _is_gradual(values: Any, flat_count: int) -> bool:
    """Say whether a ramp from about `flat_count` on fits the series better than any one step."""
    values = np.minimum(values, np.quantile(values, 0.98))
    rows = np.arange(len(values))
    step = rows >= _best_cut(values / max(1, values.mean()))[1]
    ramps = [(rows - start).clip(0) for start in (0, flat_count // 2, flat_count)]

    def fit(shape: Any) -> float:
        return float(np.cov(shape, values)[0, 1] / shape.std())

    return max(map(fit, ramps)) > fit(step)
