"""Keeps the times at which something happened, in bounded room. Older times are less exact."""

from itertools import pairwise
from typing import NamedTuple

MAX_BURSTS = 48
_BURST_NS = 2 * 10**9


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


def joined_bursts(some: list[Burst], others: list[Burst]) -> list[Burst]:
    """Join two lists in order of time. Past the limit, those closest for their age are merged."""
    bursts = sorted(some + others)
    while len(bursts) > MAX_BURSTS:
        now_ns = bursts[-1].first_ns + _BURST_NS
        blurs = [(b.last_ns - a.first_ns) / (now_ns - a.first_ns) for a, b in pairwise(bursts)]
        at = blurs.index(min(blurs))
        a, b = bursts[at : at + 2]
        bursts[at : at + 2] = [Burst(a.first_ns, max(a.last_ns, b.last_ns), a.times + b.times)]
    return bursts
