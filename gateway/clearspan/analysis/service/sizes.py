"""Tells a call that is slow because it is large from one that is slow for its size.

A language model's call is as large as its tokens, and any other is as large as its inputs' bytes.
"""

from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from . import token_load
from .shifts import MIN_GROUP, MIN_OUTLIERS, Shift, find_outliers, find_shift
from .traffic import Calls, mean, pick

_BINS_PER_DOUBLING = 3
_MIN_PER_BIN = 4
# A call may be this much larger than any in the baseline, and still count as being of like size.
_LIKE_SIZE_FACTOR = 1.5
# Time may grow as the square of the size, as that of attention does.
_MAX_EXPONENT = 2
_MIN_DOUBLINGS_TO_FIT = 0.6
_LARGER_BATCH_FACTOR = 1.3


class Slowdown(NamedTuple):
    """How much slower some calls are than a baseline's calls of their size."""

    shift: Shift  # Its values are times for a call of the typical size.
    excess_ns: float  # This is the mean for a call.
    affected: Calls


def slower_for_size(
    before: Calls,
    after: Calls,
    column: str,
    factor: float,
    min_excess_ns: float,
    *,
    may_be_few: bool = False,
) -> Slowdown | None:
    """Compare a column of times, once the sizes of inputs and batches are allowed for."""
    if len(before) < MIN_GROUP or len(after) < (MIN_OUTLIERS if may_be_few else MIN_GROUP):
        return None
    if _only_batches_more(before, after):
        return None
    if token_load.has_tokens(before) and column != "total_ns":
        factor *= token_load.crowding_factor(before, after)
    if len(alike := of_like_size(before, after)) >= MIN_GROUP:
        after = alike
    usual_ns = expected_ns(before, after, column)
    typical_ns = np.median(usual_ns)
    scaled_before = before[column] / expected_ns(before, before, column) * typical_ns
    scaled_after = after[column] / usual_ns * typical_ns
    shift = find_shift(scaled_before, scaled_after, factor, min_excess_ns)
    if shift is None and may_be_few:
        shift = find_outliers(scaled_before, scaled_after, min_excess_ns)
    if shift is None:
        return None
    excess_ns = float((after[column] - usual_ns * scaled_before.mean() / typical_ns).mean())
    return Slowdown(shift, excess_ns, pick(after, scaled_after > shift.line))


def times_for_size(calls: Calls, column: str) -> Any:
    """Return the time that each call would have taken if all had been of the typical size."""
    return calls[column] / expected_ns(calls, calls, column) * np.median(calls[column])


def of_like_size(before: Calls, after: Calls) -> Calls:
    """Return the calls of `after` that are no larger than `before` has seen."""
    size_of = attrgetter("uncached_tokens") if token_load.has_tokens(before) else _batch_bytes
    return pick(after, size_of(after) <= _LIKE_SIZE_FACTOR * np.quantile(size_of(before), 0.99))


def expected_ns(baseline: Calls, calls: Calls, column: str) -> Any:
    """Return the time that the baseline would have taken for each of the calls."""
    if len(timed := token_load.timed(baseline)) >= MIN_GROUP:
        return _expected_by_tokens(timed, calls, column)
    known_sizes, known_times = _curve(_batch_bytes(baseline), baseline[column])
    sizes = np.log2(_batch_bytes(calls))
    beyond = (sizes - known_sizes[-1]).clip(0)
    larger = pick(calls, beyond > 0)
    exponent = _growth_exponent(baseline, larger, column) if len(larger) else 0
    return 2 ** (np.interp(sizes, known_sizes, known_times) + exponent * beyond)


def _expected_by_tokens(baseline: Calls, calls: Calls, column: str) -> Any:
    """Add the baseline's time for a prompt of each call's length to its time for so many tokens."""
    known_sizes, known_times = _curve(
        baseline.uncached_tokens, baseline[column] - baseline.decode_ns
    )
    sizes = np.log2(np.maximum(1, calls.uncached_tokens))
    has_longer_prompts = np.median(sizes) > known_sizes[-1] + np.log2(_LIKE_SIZE_FACTOR)
    beyond = (sizes - known_sizes[-1]).clip(0) * (_MAX_EXPONENT if has_longer_prompts else 1)
    lead_ns = 2 ** (np.interp(sizes, known_sizes, known_times) + beyond)
    decode_ns = calls.decode_steps * token_load.usual_per_token_ns(baseline)
    # A call whose tokens are not known is taken to be as quick as it should be.
    return np.where(calls.is_timed, lead_ns + decode_ns, np.maximum(1, calls[column]))


def _only_batches_more(before: Calls, after: Calls) -> bool:
    """Say whether batches are larger, and calls wait so much less that longer runs cost nothing."""
    old_size, new_size = (mean(calls, calls.batch_size) for calls in (before, after))
    old_ns, new_ns = (mean(calls, calls.total_ns) for calls in (before, after))
    return new_size > _LARGER_BATCH_FACTOR * old_size and new_ns <= old_ns


def _growth_exponent(baseline: Calls, larger: Calls, column: str) -> float:
    """Estimate the power of the size to which time grows, past the sizes that the baseline had.

    If the larger calls do not show that themselves, the guess is the one that excuses the most.
    """
    sizes, times = _curve(_batch_bytes(larger), larger[column])
    if sizes[-1] - sizes[0] >= _MIN_DOUBLINGS_TO_FIT:
        return float(np.clip(np.polyfit(sizes, times, 1)[0], 0, _MAX_EXPONENT))
    has_larger_inputs = np.median(larger["size"]) > _LIKE_SIZE_FACTOR * baseline["size"].max()
    return _MAX_EXPONENT if has_larger_inputs else 1


def _curve(amounts: Any, times_ns: Any) -> tuple[list[float], list[float]]:
    """Return the median size and time of each group of like sizes, as logarithms, in order."""
    sizes, times = np.log2(np.maximum(1, amounts)), np.log2(np.maximum(1, times_ns))
    bins = np.floor(sizes * _BINS_PER_DOUBLING)
    values, counts = np.unique(bins, return_counts=True)
    groups = [bins == value for value in values[counts >= _MIN_PER_BIN]] or [slice(None)]
    return [np.median(sizes[rows]) for rows in groups], [np.median(times[rows]) for rows in groups]


def _batch_bytes(calls: Calls) -> Any:
    """Estimate the bytes in each call's batch, since its members all take as long as the batch."""
    return np.maximum(1, calls["size"]) * calls.batch_size
