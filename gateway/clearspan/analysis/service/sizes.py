"""Tells a call that is slow because it is large from one that is slow for its size."""

from typing import Any, NamedTuple

import numpy as np

from .shifts import MIN_GROUP, Shift, find_shift
from .traffic import Calls, pick

_BINS_PER_DOUBLING = 3
_MIN_PER_BIN = 4
# A call may be this much larger than any in the baseline, and still count as being of like size.
_LIKE_SIZE_FACTOR = 1.5


class Slowdown(NamedTuple):
    """How much slower some calls are than a baseline's calls of their size."""

    shift: Shift  # Its values are times for a call of the typical size.
    excess_ns: float  # This is the mean for a call.
    affected: Calls


def slower_for_size(
    before: Calls, after: Calls, column: str, factor: float, min_excess_ns: float
) -> Slowdown | None:
    """Compare a column of times, once the sizes of inputs and batches are allowed for."""
    if min(len(before), len(after)) < MIN_GROUP:
        return None
    if len(alike := of_like_size(before, after)) >= 2 * MIN_GROUP:
        after = alike
    usual_ns = expected_ns(before, after, column)
    typical_ns = np.median(usual_ns)
    scaled_before = before[column] / expected_ns(before, before, column) * typical_ns
    scaled_after = after[column] / usual_ns * typical_ns
    shift = find_shift(scaled_before, scaled_after, factor, min_excess_ns)
    if shift is None:
        return None
    excess_ns = float((after[column] - usual_ns * scaled_before.mean() / typical_ns).mean())
    return Slowdown(shift, excess_ns, pick(after, scaled_after > shift.line))


def of_like_size(before: Calls, after: Calls) -> Calls:
    """Return the calls of `after` that are no larger than `before` has seen."""
    return pick(after, _loads(after) <= _LIKE_SIZE_FACTOR * np.quantile(_loads(before), 0.99))


def expected_ns(baseline: Calls, calls: Calls, column: str) -> Any:
    """Return the time that the baseline would have taken for each of the calls.

    Past the baseline's largest size, time is assumed to grow in proportion, which excuses the most.
    """
    loads, times = np.log2(_loads(baseline)), np.log2(np.maximum(1, baseline[column]))
    bins = np.floor(loads * _BINS_PER_DOUBLING)
    values, counts = np.unique(bins, return_counts=True)
    groups = [bins == value for value in values[counts >= _MIN_PER_BIN]] or [bins == bins]
    known_loads, known_times = ([np.median(of[rows]) for rows in groups] for of in (loads, times))
    wanted = np.log2(_loads(calls))
    return 2 ** (np.interp(wanted, known_loads, known_times) + (wanted - known_loads[-1]).clip(0))


def _loads(calls: Calls) -> Any:
    """Estimate the bytes in each call's batch, since its members all take as long as the batch."""
    return np.maximum(1, calls["size"]) * calls.batch_size
