"""Decides whether one group of values is larger than another, by much and not by chance.

A fault may slow every request or only a few, so several percentiles are compared. Where one has
risen enough, a line is drawn between its two values, and the shares above that line are tested.
"""

import math
from typing import Any, NamedTuple

import numpy as np

# Each percentile must rise by this factor. Those of the tail are noisier, so they must rise more.
_FACTORS = {0.5: 1.0, 0.75: 1.7, 0.9: 2.0, 0.95: 2.0, 0.98: 2.0, 0.99: 2.0}
# A hiccup of the machine adds some milliseconds to a few calls, so a tail must gain this many
# times the least excess that counts for the median.
_TAIL_EXCESS = 6
# A diagnosis makes dozens of tests, on groups that were chosen because they differ.
MIN_SIGMAS = 4.5
MIN_ABOVE = 6
_MIN_ODDS_RATIO = 4
MIN_GROUP = 8
# A group as small as this can stand out, if each of its values is this many times the usual one.
MIN_OUTLIERS = 4
_OUTLIER_FACTOR = 10


class Shift(NamedTuple):
    """A percentile that has risen from `before` to `after`."""

    percentile: float
    before: float
    after: float

    @property
    def line(self) -> float:
        """The value above which a member of the later group counts as affected."""
        return math.sqrt(max(1, self.before) * self.after)

    @property
    def factor(self) -> float:
        return self.after / max(1, self.before)


def find_shift(before: Any, after: Any, factor: float, min_excess: float) -> Shift | None:
    """Return the lowest percentile that has risen by `factor`, and by `min_excess`.

    `after` is in the order of time, and the rise must show in both its halves.
    """
    if min(len(before), len(after)) < MIN_GROUP:
        return None
    lows, highs = (np.quantile(group, [*_FACTORS], method="higher") for group in (before, after))
    for (percentile, least), low, high in zip(_FACTORS.items(), lows, highs, strict=True):
        excess = min_excess * (_TAIL_EXCESS if percentile > 0.5 else 1)
        if high >= max(factor, least) * low and high - low >= excess:
            shift = Shift(percentile, float(low), float(high))
            above = after > shift.line
            if _is_lasting(above) and is_more_common(above, before > shift.line):
                return shift
    return None


def find_outliers(usual: Any, few: Any, min_excess: float) -> Shift | None:
    """Compare a group that may be too small for `find_shift`, such as a very slow instance's.

    This does not suit a comparison over time, where a few slow calls in a row are a warm-up.
    """
    if len(few) < MIN_OUTLIERS or len(usual) < MIN_GROUP:
        return None
    shift = Shift(0.5, float(np.median(usual)), float(np.median(few)))
    is_far = few.min() >= max(_OUTLIER_FACTOR * shift.before, _TAIL_EXCESS * min_excess)
    stands_out = is_more_common(few > shift.line, usual > shift.line, MIN_OUTLIERS)
    return shift if is_far and stands_out else None


def is_more_common(among: Any, than: Any, min_hits: int = MIN_ABOVE) -> bool:
    """Say whether the first of two masks is true far more often, and not by chance."""
    hits, misses, other_hits, other_misses = (
        int(count) for mask in (among, than) for count in (mask.sum(), len(mask) - mask.sum())
    )
    return (
        hits >= min_hits
        and hits * other_misses > _MIN_ODDS_RATIO * misses * other_hits
        and _sigmas(np.array([[hits, misses], [other_hits, other_misses]])) >= MIN_SIGMAS
    )


def _is_lasting(above: Any) -> bool:
    return all(half.mean() >= above.mean() / 3 for half in np.array_split(above, 2))


def _sigmas(table: Any) -> float:
    """Run a G-test on a table of two rows and two columns, and give the result as a z-score."""
    expected = np.outer(table.sum(axis=1), table.sum(axis=0)) / table.sum()
    seen = table > 0
    return math.sqrt(max(0, 2 * (table[seen] * np.log(table[seen] / expected[seen])).sum()))
