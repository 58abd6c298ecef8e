"""Groups requests into releases, and finds the deploy between two releases that slowed them.

A *release* is one combination of builds of all the models that a request runs. So a new version,
code or config of a step, of a called model or of a remote one begins a new release.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median_low

from ..storage.history.samples import StepSample
from .observations import Build, Builds, Component, Observation, Observations, conflict, median_ns

MAX_COMPARED = 100  # A comparison takes at most this many requests for each side.
# A model has become slower if its median time rose by both of these.
_GROWTH_FACTOR = 1.5
_MIN_GROWTH_NS = 1_000_000
# A series of deploys may add up to that, so one of them is blamed for a smaller step.
_STEP_FACTOR = 1.2
# A deploy is blamed for a model that it did not change only if that one's time jumped this much.
_SIDE_EFFECT_FACTOR = 2
_MIN_SHARE = 1 / 3  # The model must account for this much of what the requests have lost.
_MIN_LIKE_BATCHES = 3
_MAX_RELEASES = 32


@dataclass(eq=False)
class Release:
    """The requests that one combination of builds served, the oldest first."""

    builds: Builds = field(default_factory=dict)
    requests: list[Observation] = field(default_factory=list)

    @property
    def first_wall_ns(self) -> int:
        return self.requests[0].wall_ns


@dataclass(frozen=True)
class Deploy:
    """The change from one release to the next, and what it did to one model's time."""

    old: Release
    new: Release
    changed: list[Component]
    slowed: str = ""  # This is empty if there are too few requests to tell.
    before_ns: int = 0
    after_ns: int = 0
    lost_capacity: bool = False  # The model has fewer instances or smaller batches, and a queue.

    @property
    def wall_ns(self) -> int:
        """When the new release served its first request since the old one began."""
        starts = (each.wall_ns for each in self.new.requests)
        return next((ns for ns in starts if ns > self.old.first_wall_ns), self.new.first_wall_ns)


def releases_up_to(own: Observation, others: Sequence[Observation]) -> list[Release]:
    """Return the releases that led to a request's own, the oldest first and its own last.

    One that was rolled back is left out, since going back is no regression even if it costs time.
    """
    releases: list[Release] = []  # The one that was used last comes first.
    first_seen: dict[tuple[Component, Build], int] = {}
    for each in sorted([*others, own], key=lambda each: each.wall_ns):
        recent = releases[:_MAX_RELEASES]
        release = (
            next((r for r in recent if not conflict(each.builds, r.builds)), None) or Release()
        )
        if not releases or release is not releases[0]:
            releases = [release, *(other for other in releases if other is not release)]
        release.requests.append(each)
        for component, builds in each.builds.items():
            release.builds.setdefault(component, builds)
            for build in builds:
                first_seen.setdefault((component, build), each.wall_ns)
        if each is own:
            current = release

    def is_newer(component: Component, theirs: Build, ours: Build) -> bool:
        if theirs.version != ours.version and (theirs.version + ours.version).isdecimal():
            return (len(theirs.version), theirs.version) > (len(ours.version), ours.version)
        return first_seen[component, theirs] > first_seen[component, ours]

    earlier = [
        release
        for release in releases
        if release is not current
        and release.first_wall_ns < own.wall_ns
        and not any(
            is_newer(key, max(release.builds[key]), max(current.builds[key]))
            for key in conflict(release.builds, current.builds)
        )
    ]
    return [*sorted(earlier, key=lambda release: release.first_wall_ns)[-_MAX_RELEASES:], current]


def find_bad_deploy(
    series: Sequence[tuple[Release, Observations]], now: Observations
) -> Deploy | None:
    """Find the deploy that made requests slower `now` than they were in the first of `series`.

    Each release comes with those of its requests that are to be compared. More traffic after a
    harmless deploy makes requests slower too, but only by making them wait. So a deploy is blamed
    only if some model's own work rose with it, or if it left a model less capacity.
    """
    before = series[0][1][-MAX_COMPARED:]
    lost_ns = median_ns(now) - median_ns(before)
    growth = {
        model: _median(now, model, _all_ns) - _median(before, model, _all_ns)
        for model in dict.fromkeys(model for each in now for model in each.steps)
    }
    for model in sorted(growth, key=lambda model: -growth[model]):
        if growth[model] < _MIN_SHARE * lost_ns:
            break
        if deploy := _deploy_that_slowed(model, series, now):
            return deploy
    return None


def _deploy_that_slowed(
    model: str, series: Sequence[tuple[Release, Observations]], now: Observations
) -> Deploy | None:
    overall = _work_on_like_batches(series[0][1][-MAX_COMPARED:], now, model)
    suspects = []
    for (old, earlier), (new, later) in pairwise(series):
        before, after = earlier[-MAX_COMPARED:], later[:MAX_COMPARED]
        changed = conflict(new.builds, old.builds)
        own = [component for component in changed if component.step == model]
        work = _work_on_like_batches(before, after, model)
        factor = _STEP_FACTOR if own else _SIDE_EFFECT_FACTOR
        # A jump at the deploy that is small beside the whole rise was noise, and not its cause.
        is_large = (work[1] - work[0]) * 2 * len(series) >= overall[1] - overall[0]
        if changed and is_large and _rose(*overall, _GROWTH_FACTOR) and _rose(*work, factor):
            suspects.append(Deploy(old, new, own or changed, model, *work))
        elif own and _capacity([*after, *now], model) < _capacity(before, model):
            waits = _median(before, model, _queue_ns), _median(now, model, _queue_ns)
            if _rose(*waits, _GROWTH_FACTOR):
                suspects.append(Deploy(old, new, own, model, *waits, lost_capacity=True))
        elif own and _delay_was_raised(before, after, model):
            delays = _median(before, model, _batching_ns), _median(after, model, _batching_ns)
            suspects.append(Deploy(old, new, own, model, work[0] + delays[0], work[1] + delays[1]))
    return max(suspects, key=lambda deploy: deploy.after_ns - deploy.before_ns, default=None)


def _work_on_like_batches(before: Observations, after: Observations, model: str) -> tuple[int, int]:
    """Return a model's median work in two groups of requests, allowing for batches that have grown.

    More traffic makes batches larger, and a larger batch takes longer.
    """
    earlier, later = _steps(before, model), _steps(after, model)
    before_ns, after_ns = _median(before, model, _work_ns), _median(after, model, _work_ns)
    if not (earlier and later):
        return before_ns, after_ns
    old_size, new_size = (
        max(1, median_low(s.batch_size for s in side)) for side in (earlier, later)
    )
    if new_size <= old_size:
        return before_ns, after_ns
    small = [step.work_ns for step in later if step.batch_size <= old_size]
    if len(small) >= _MIN_LIKE_BATCHES:
        return before_ns, median_low(small)
    return before_ns * new_size // old_size, after_ns


def _delay_was_raised(before: Observations, after: Observations, model: str) -> bool:
    """Whether batches now wait far longer to fill than the earlier config can have allowed.

    Lighter traffic makes them wait longer too. So the evidence is a batch that left unfilled.
    """
    limits_ns = [
        step.queue_ns + step.batching_ns if step.dispatch == "delay_elapsed" else 0
        for step in _steps(before, model)
        if step.dispatch in ("unbatched", "instance_free", "delay_elapsed")
    ]
    delay_ns = _median(after, model, _batching_ns)
    return bool(limits_ns) and _rose(max(limits_ns), delay_ns, _SIDE_EFFECT_FACTOR)


def _capacity(requests: Observations, model: str) -> int:
    """Return how many requests a model was seen to take at once. A queue shows all that it can."""
    steps = _steps(requests, model)
    return len({step.instance for step in steps}) * max((s.batch_size for s in steps), default=0)


def _rose(before_ns: int, after_ns: int, factor: float) -> bool:
    return after_ns > max(factor * before_ns, before_ns + _MIN_GROWTH_NS)


def _steps(requests: Observations, model: str) -> list[StepSample]:
    return [each.steps[model] for each in requests if model in each.steps]


def _median(requests: Observations, model: str, measure: Callable[[StepSample], int]) -> int:
    """Return the median of one of a model's times. It is 0 for a request that did not call it."""
    return median_low(measure(each.steps[model]) if model in each.steps else 0 for each in requests)


def _all_ns(step: StepSample) -> int:
    return step.own_ns


def _work_ns(step: StepSample) -> int:
    return step.work_ns


def _queue_ns(step: StepSample) -> int:
    return step.queue_ns


def _batching_ns(step: StepSample) -> int:
    return step.batching_ns
