"""A mergeable summary of durations, from which percentiles are read to within 1%.

This is DDSketch's method: the bins grow by a fixed ratio, so the error is relative. numpy does the
counting, because a call for each request would cost more than the whole history may.
"""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

Integers = NDArray[np.int64]

# These are part of the stored format.
_RATIO = 1.02
_COUNT_TYPE = np.dtype("<u4")


class Sketch(Struct, array_like=True, gc=False, frozen=True):
    """How many durations fell into each bin, from the lowest that is in use to the highest."""

    first_bin: int
    counts: bytes


def bins_of(durations_ns: Integers) -> Integers:
    """Return the bin of each duration."""
    return np.asarray(np.ceil(np.log(np.maximum(durations_ns, 1)) / np.log(_RATIO)), np.int64)


def sketch_of(bins: Integers, counts: Integers) -> Sketch:
    """Make a sketch in which each of `bins` occurs as often as `counts` says."""
    first_bin = int(bins.min())
    totals = np.minimum(np.bincount(bins - first_bin, counts), np.iinfo(_COUNT_TYPE).max)
    return Sketch(first_bin, totals.astype(_COUNT_TYPE).tobytes())


def merge_sketches(sketches: Sequence[Sketch]) -> Sketch:
    return sketches[0] if len(sketches) == 1 else sketch_of(*_joined(sketches))


def percentiles(sketches: Sequence[Sketch], shares: Sequence[float]) -> list[int]:
    """Return, for each share, the least duration that so much of all the durations stay within."""
    if not sketches:
        return [0] * len(shares)
    running = np.bincount(*_joined(sketches)).cumsum()
    # Rounding first keeps 0.9 * 100 from being taken for a little more than 90.
    ranks = np.maximum(1, np.ceil(np.round(np.multiply(shares, running[-1]), 6)))
    return [round(middle) for middle in _middles(np.searchsorted(running, ranks)).tolist()]


def durations_in(sketch: Sketch) -> tuple[NDArray[np.float64], Integers]:
    """Return the duration that each bin stands for, in ascending order, and each bin's count."""
    bins, counts = _joined([sketch])
    return _middles(bins), counts


def _middles(bins: Integers) -> NDArray[np.float64]:
    return np.asarray(2 * _RATIO**bins / (_RATIO + 1), np.float64)


def _joined(sketches: Sequence[Sketch]) -> tuple[Integers, Integers]:
    """Return the bins and the counts of all the sketches, one sketch after another."""
    counts = np.frombuffer(b"".join([sketch.counts for sketch in sketches]), _COUNT_TYPE)
    lengths = np.array([len(sketch.counts) for sketch in sketches]) // _COUNT_TYPE.itemsize
    offsets = np.array([sketch.first_bin for sketch in sketches]) - (lengths.cumsum() - lengths)
    return np.arange(len(counts)) + np.repeat(offsets, lengths), counts.astype(np.int64)
