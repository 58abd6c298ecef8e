"""Finds a new version, code or config that is slower than what it replaced."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .... import wording
from ....tracing.records import ServedModel
from .. import token_load
from ..change_points import steady_stretches
from ..changes import config_diff, load_of
from ..epochs import Epoch, epochs_of
from ..shifts import MIN_OUTLIERS
from ..sizes import Slowdown, expected_ns, slower_for_size, times_for_size
from ..traffic import Calls, mean, pick, since
from . import evidence
from .base import MILLISECOND_NS, Cause, Inquiry, added_ns, is_material, shift_context

_FACTOR = 1.3
_MIN_EXCESS_NS = MILLISECOND_NS
_MAX_EARLIER_BUILDS = 8
_MAX_COMPARED = 1000
# A build's first steady calls must show this much of the excess that its latest do.
_MIN_EARLY_SHARE = 1 / 3
# A model that is called in only one request in five may have been missed by the earlier sample.
_RARE_CALL = 0.2


class _BuildPair(NamedTuple):
    """A model's build before and after. For a remote step, it is the other server's model."""

    old: ServedModel
    new: ServedModel
    is_remote: bool


def find_deploys(inquiry: Inquiry) -> Iterator[Cause]:
    for model, calls in inquiry.unexplained():
        epochs = epochs_of(calls)
        causes = (
            _cause(inquiry, model, epochs[: n + 1]) for n, e in enumerate(epochs) if e.is_serving
        )
        if cause := max(filter(None, causes), key=lambda cause: cause.rank, default=None):
            yield cause


def _cause(inquiry: Inquiry, model: str, epochs: list[Epoch]) -> Cause | None:
    """Compare the last epoch with earlier ones, and blame the one after the latest that was faster.

    So a harmless deploy on top of a bad one does not hide it.
    """
    present = pick(inquiry.traffic.in_window(epochs[-1].calls), slice(-_MAX_COMPARED, None))
    for index in range(len(epochs) - 2, -1, -1)[:_MAX_EARLIER_BUILDS]:
        before, culprit = _as_it_ended(epochs[index].calls), epochs[index + 1]
        if not len(present) or before.build[0] == present.build[0]:
            return None
        deploy = _deploy_between(before, culprit.calls)
        diff = config_diff(
            load_of(inquiry.changes, *deploy.old), load_of(inquiry.changes, *deploy.new)
        )
        columns = ["work_ns"]
        if _changed_more_than_its_work(inquiry, model, deploy, before, present):
            columns.append("total_ns")
        for column in columns:
            slowdown = slower_for_size(before, present, column, _FACTOR, _MIN_EXCESS_NS)
            if slowdown is None or _began_later(before, culprit.calls, column):
                continue
            if column == "work_ns" and _is_well_somewhere(before, present):
                continue
            size_ns = added_ns(before, present, slowdown.excess_ns)
            if column == "total_ns":
                size_ns = slowdown.excess_ns
            if is_material(size_ns, before):
                cause = _describe(inquiry, model, deploy, diff, before, present, slowdown)
                cause.size_ns = size_ns
                cause.during = since(inquiry.traffic.succeeded[model], culprit.calls.wall_ns[0])
                if culprit is not epochs[-1]:
                    cause.evidence.append("it has been deployed again since, and is still slow")
                return cause
    return None


def _as_it_ended(calls: Calls) -> Calls:
    """Return a build's last steady stretch, so that the next build is not blamed for its decay."""
    calls = pick(calls, slice(-_MAX_COMPARED, None))
    return pick(calls, steady_stretches(times_for_size(calls, "work_ns"))[-1])


def _changed_more_than_its_work(
    inquiry: Inquiry, model: str, deploy: _BuildPair, before: Calls, after: Calls
) -> bool:
    """Say whether a deploy could explain more waiting, or more time in the models that it calls.

    Otherwise longer waits come from more traffic, and the deploy is a coincidence.
    """
    if inquiry.is_explained_below(model):
        return False
    old, new = (load_of(inquiry.changes, *build) for build in (deploy.old, deploy.new))
    was_batched, is_batched = (calls.step[-1].dispatch != "unbatched" for calls in (before, after))
    below = inquiry.traffic.called_by(model)
    made, makes = (_calls_made(calls, below) for calls in (before, after))
    return (
        len(set(after.instance)) < len(set(before.instance))
        or token_load.slot_count(after) < token_load.slot_count(before)
        or (was_batched and not is_batched)
        or bool(old and new and new.max_batch_size < old.max_batch_size)
        or (bool(config_diff(old, new)) and any(_batching_delay(before, after)))
        or any(count > _FACTOR * made.get(name, 0) + _RARE_CALL for name, count in makes.items())
    )


def _calls_made(calls: Calls, models: set[str]) -> dict[str, float]:
    """Return how often the mean request called each of these models."""
    counts: Counter[str] = Counter()
    for sample in calls.sample if models else ():
        counts.update({step.model: step.calls for step in sample.steps if step.model in models})
    return {model: count / len(calls) for model, count in counts.items()}


def _began_later(before: Calls, deployed: Calls, column: str) -> bool:
    """Say whether a build was well at first, so that something else has slowed it since."""
    slower = deployed[column] / expected_ns(before, deployed, column)
    first, *rest = (slower[rows].mean() - 1 for rows in steady_stretches(MILLISECOND_NS * slower))
    return bool(rest and first < _MIN_EARLY_SHARE * rest[-1])


def _is_well_somewhere(before: Calls, after: Calls) -> bool:
    """Say whether the new build is as fast as the old on some instances, and slow on others."""
    slower = after.work_ns / expected_ns(before, after, "work_ns")
    places = after.server + " " + after.instance
    groups = [slower[places == place] for place in set(places)]
    medians = [np.median(group) for group in groups if len(group) >= MIN_OUTLIERS]
    return bool(medians and min(medians) < _FACTOR and max(medians) > _FACTOR**2 * min(medians))


def _deploy_between(before: Calls, after: Calls) -> _BuildPair:
    old, new = ({b[0]: b for step in of.step for b in step.served_by} for of in (before, after))
    # The innermost model that differs is the one that was deployed.
    for name, build in reversed(new.items()):
        if old.get(name, build) != build:
            return _BuildPair(old[name], build, is_remote=True)
    builds = [(step.model, step.version, step.digest) for step in (before.step[0], after.step[0])]
    return _BuildPair(builds[0], builds[1], is_remote=False)


def _describe(
    inquiry: Inquiry,
    model: str,
    deploy: _BuildPair,
    diff: str,
    before: Calls,
    after: Calls,
    how: Slowdown,
) -> Cause:
    (name, old_version, old_digest), (_, version, digest) = deploy.old, deploy.new
    subject = f"remote model `{name}`" if deploy.is_remote else f"`{name}`"
    if version != old_version:
        message = f"{subject} version {version} takes "
        message += evidence.took(how.shift, f"of version {old_version}")
        hint = f"roll {subject} back to version {old_version}, or make version {version} faster"
    else:
        is_known = all(load_of(inquiry.changes, *build) for build in (deploy.old, deploy.new))
        what = "config" if diff else "code" if is_known else "code or config"
        message = f"the new {what} of {subject} version {version} takes "
        message += evidence.took(how.shift, "of the old")
        hint = f"undo the change to the {what} of {subject}, or make it faster"
    cause = Cause("deploy", model, message, hint, after, how.affected)
    cause.evidence += [
        f"this compares {len(after):,} calls with {len(before):,} earlier ones, allowing for size",
        *evidence.before_and_after(before, after),
        *_batching_delay(before, after),
        *evidence.hottest_line(inquiry, how.affected),
    ]
    cause.context = {
        "deployed_model": name,
        "version": version,
        "hash": digest,
        "previous_version": old_version,
        "previous_hash": old_digest,
        **shift_context(how.shift),
    }
    if diff and inquiry.private:
        cause.context["config_diff"] = diff
    return cause


def _batching_delay(before: Calls, after: Calls) -> Iterator[str]:
    waited_ns, waits_ns = mean(before, before.batching_ns), mean(after, after.batching_ns)
    if waits_ns > max(2 * waited_ns, _MIN_EXCESS_NS):
        waits = " to ".join(map(wording.duration, (waited_ns, waits_ns)))
        yield f"the mean wait for a batch to fill went from {waits}"
