"""Keeps the times at which something happened, in bounded memory. Older times are less exact."""

from itertools import chain
from typing import NamedTuple

MAX_BURSTS = 48
_BURST_NS = 2 * 10**9
_LEAST_BLUR = 0.1


class Burst(NamedTuple):
    """Something happened so many times, from `first_ns` to `last_ns`."""

    first_ns: int
    last_ns: int
    times: int


def add_occurrence(bursts: list[Burst], wall_ns: int) -> None:
    if bursts and 0 <= wall_ns - bursts[-1].first_ns < _BURST_NS:
        first_ns, last_ns, count = bursts[-1]
        bursts[-1] = Burst(first_ns, max(last_ns, wall_ns), count + 1)
    else:
        bursts[:] = joined_bursts(bursts, [Burst(wall_ns, wall_ns, 1)])


def remove_occurrence(bursts: list[Burst]) -> None:
    """Take back the latest occurrence."""
    if bursts:
        first_ns, last_ns, count = bursts.pop()
        bursts += [Burst(first_ns, last_ns, count - 1)] if count > 1 else []


def joined_bursts(*lists: list[Burst]) -> list[Burst]:
    """Join lists in order of time. Past MAX_BURSTS, neighbours are merged, older ones sooner."""
    bursts = sorted(chain(*lists))
    blur = _LEAST_BLUR
    while len(bursts) > MAX_BURSTS:
        bursts = _merged(bursts, blur)
        blur *= 1.25
    return bursts


def _merged(bursts: list[Burst], blur: float) -> list[Burst]:
    """Merge neighbouring bursts, unless the result would be too long for how recent it is.

    `blur` is the longest allowed length, as a share of the time since the burst began. At 0.1, a
    burst that began an hour before the latest occurrence may cover six minutes.
    """
    now_ns, merged = bursts[-1].last_ns, bursts[:1]
    for burst in bursts[1:]:
        first_ns, last_ns, times = merged[-1]
        if burst.last_ns - first_ns <= blur * (now_ns - first_ns):
            merged[-1] = Burst(first_ns, max(last_ns, burst.last_ns), times + burst.times)
        else:
            merged.append(burst)
    return merged
