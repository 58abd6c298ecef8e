"""Chooses the requests with which one request is compared.

As a rule they are the nearest ones of like size that ran the same code. But if those are all slow,
they would make a regression look usual. So they are first compared with earlier times:

1. If an earlier release was clearly faster, and a deploy explains that, the peers come from it.
2. If requests are several times slower than when a release began, they come from that beginning.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from .observations import Observation, Observations, conflict, median_ns, p90_ns
from .releases import MAX_COMPARED, Deploy, Release, find_bad_deploy, releases_up_to

MIN_SAMPLE = 5
MIN_EXCESS_NS = 5_000_000  # A smaller difference in time is noise, however large its ratio.
_DEPLOY_FACTOR = 1.5
# Earlier releases within this factor of the fastest are as good as it, and the latest is used.
_AS_FAST_FACTOR = 1.25
# With no deploy to explain it, a lasting slowdown needs more evidence.
_SHIFT_FACTOR = 3
_MIN_SHIFT_SAMPLE = 20
_MIN_CONFIRMING = 3  # Fewer requests after a deploy cannot show that it is to blame.

_Likeness = Callable[[Observation], bool]


@dataclass(frozen=True)
class Peers:
    """The requests to compare with, and why they were chosen."""

    requests: Observations
    any_size: Observations  # These show what size is usual, and what that takes.
    deploy: Deploy | None = None
    # If the peers are from before a slowdown, this has the requests around the one in question.
    now: Observations = ()


@dataclass(frozen=True)
class _FasterRelease:
    """An earlier release that served one kind of request faster than the current one does."""

    release: Release
    ratio: float  # The current release takes this many times as long.
    is_like: _Likeness  # This selects the kind of request.
    now: Observations  # These are the current release's requests of that kind.


def choose_peers(own: Observation, others: Sequence[Observation]) -> Peers | None:
    """Choose the peers of `own` from `others`. Returns None if none will do."""
    others = sorted(others, key=lambda each: each.wall_ns)
    releases = releases_up_to(own, others)
    if peers := _before_a_deploy(own, releases, _any_size(own, releases)):
        return peers
    # Requests that skipped a step which this one ran are quicker for that, and so are no baseline.
    if any(each.skipped_part_of(own) for each in others):
        others = [each for each in others if not each.skipped_part_of(own)]
        releases = releases_up_to(own, others)
    *earlier, current = releases
    any_size = _any_size(own, releases)
    # Those that ran beside it may have been slowed by the same cause.
    apart = [each for each in current.requests if not each.overlaps(own)]
    if len(apart) >= MIN_SAMPLE:
        is_like = _strictest(_likenesses(own, current, current), apart)
        nearby = _nearest(own, list(filter(is_like, apart)))
        if start := _before_a_shift(own, releases, nearby, is_like):
            return Peers(start, any_size, now=nearby)
        return Peers(nearby, any_size)
    # The current release has too few requests for a baseline, so the previous release gives it.
    previous = next((r for r in reversed(earlier) if len(r.requests) >= MIN_SAMPLE), None)
    pool = [e for e in (previous.requests if previous else others) if not e.overlaps(own)]
    if not pool:
        return None
    is_like = _strictest(_likenesses(own, current, previous or current), pool)
    changed = conflict(current.builds, previous.builds) if previous else []
    is_untested = sum(map(is_like, current.requests)) < _MIN_CONFIRMING
    deploy = Deploy(previous, current, changed) if previous and changed and is_untested else None
    return Peers(_nearest(own, list(filter(is_like, pool))), any_size, deploy)


def _any_size(own: Observation, releases: list[Release]) -> Observations:
    sizeable = next((r for r in releases if len(r.requests) >= MIN_SAMPLE), releases[-1])
    return [each for each in sizeable.requests if each is not own][:MAX_COMPARED]


def _before_a_deploy(
    own: Observation, releases: list[Release], any_size: Observations
) -> Peers | None:
    """Return the peers from before a bad deploy, or None if no deploy is to blame."""
    current = releases[-1]
    for faster in _faster_releases(own, releases):
        since = releases[releases.index(faster.release) :]
        series = [(r, list(filter(faster.is_like, r.requests))) for r in since]
        series = [(r, similar) for r, similar in series if len(similar) >= _MIN_CONFIRMING]
        if deploy := find_bad_deploy(series, faster.now):
            pool = [each for each in faster.release.requests if not each.overlaps(own)]
            # After a rollback, the earlier release also has requests from after the deploy.
            preceding = [each for each in pool if each.wall_ns < deploy.wall_ns]
            pool = preceding if len(preceding) >= MIN_SAMPLE else pool
            is_peer = _strictest(_likenesses(own, current, faster.release), pool)
            if peers := list(filter(is_peer, pool))[-MAX_COMPARED:]:
                return Peers(peers, any_size, deploy, faster.now)
    return None


def _faster_releases(own: Observation, releases: list[Release]) -> Iterator[_FasterRelease]:
    """Yield the releases that were clearly faster than the last, the best baseline first."""
    *earlier, current = releases
    found = []
    for release in earlier:
        if is_like := _shared_likeness(own, current, release):
            now = _nearest(own, list(filter(is_like, current.requests)))
            before = list(filter(is_like, release.requests))[-MAX_COMPARED:]
            if _is_slower(now, before, _DEPLOY_FACTOR):
                ratio = median_ns(now) / max(1, median_ns(before))
                found.append(_FasterRelease(release, ratio, is_like, now))
    # Each pass takes the fastest release that is left, or a later one that is about as fast.
    while found:
        worst = max(each.ratio for each in found)
        chosen = [each for each in found if each.ratio * _AS_FAST_FACTOR >= worst][-1]
        found.remove(chosen)
        yield chosen


def _before_a_shift(
    own: Observation, releases: list[Release], nearby: Observations, is_like: _Likeness
) -> Observations:
    """Return the first requests of a release, if they were far quicker than those `nearby`."""
    # Otherwise a change in the mix of sizes would pass for a slowdown.
    if len(nearby) < _MIN_SHIFT_SAMPLE or not all(map(own.has_like_input, nearby)):
        return ()
    for release in reversed(releases):
        similar = [e for e in release.requests if is_like(e) and e.wall_ns < own.wall_ns]
        for count in (MAX_COMPARED, _MIN_SHIFT_SAMPLE):
            start = similar[:count]
            if (
                len(start) >= _MIN_SHIFT_SAMPLE
                and _is_slower(nearby, start, _SHIFT_FACTOR)
                and median_ns(nearby) > p90_ns(start)
            ):
                return start
    return ()


def _likenesses(own: Observation, one: Release, other: Release) -> Iterator[_Likeness]:
    """Yield tests of whether a request of two releases is like `own`, the strictest first."""
    # A model that only one release calls is part of the change, and not a different path.
    shared = {component.model for component in one.builds.keys() & other.builds.keys()}
    path = own.executed & shared

    def has_like_path(each: Observation) -> bool:
        return each.executed & shared == path

    yield lambda e: own.has_like_input(e) and has_like_path(e) and own.has_like_responses(e)
    yield lambda e: own.has_like_input(e) and has_like_path(e)
    yield own.has_like_input


def _strictest(likenesses: Iterator[_Likeness], pool: Observations) -> _Likeness:
    """Return the first test that enough of a pool pass, or else one that all pass."""
    enough = (is_like for is_like in likenesses if sum(map(is_like, pool)) >= MIN_SAMPLE)
    return next(enough, lambda _: True)


def _shared_likeness(own: Observation, current: Release, earlier: Release) -> _Likeness | None:
    """Find a kind of request that both releases served: like `own`, or else of the usual size."""
    by_size = sorted(earlier.requests, key=lambda each: each.input_bytes)
    # A release that has only just begun may still suffer from an earlier deploy.
    needed = min(_MIN_CONFIRMING, len(current.requests))
    for example in (own, by_size[len(by_size) // 2]):
        for is_like in _likenesses(example, current, earlier):
            if (
                sum(map(is_like, earlier.requests)) >= MIN_SAMPLE
                and sum(map(is_like, current.requests)) >= needed
            ):
                return is_like
    return None


def _nearest(own: Observation, pool: Observations) -> Observations:
    """Take the requests just before one, and if those are too few, the ones just after it."""
    before = [each for each in pool if each.wall_ns <= own.wall_ns][-MAX_COMPARED:]
    after = [each for each in pool if each.wall_ns > own.wall_ns]
    return before + after[: MAX_COMPARED - len(before)]


def _is_slower(now: Observations, before: Observations, factor: float) -> bool:
    before_ns = median_ns(before)
    return median_ns(now) > max(factor * before_ns, before_ns + MIN_EXCESS_NS)
