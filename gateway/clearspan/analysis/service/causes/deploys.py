"""Finds a new version, code or config that is slower than what it replaced."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .... import wording
from ....tracing.records import ServedModel
from ..change_points import regimes
from ..changes import config_diff, load_of
from ..epochs import Epoch, epochs_of
from ..sizes import Slowdown, expected_ns, slower_for_size
from ..traffic import Calls, mean, pick, rate, since
from . import evidence
from .base import MILLISECOND_NS, Case, Cause, added_ns, matters

_FACTOR = 1.3
_MIN_EXCESS_NS = MILLISECOND_NS
_MAX_EARLIER_BUILDS = 8
_MAX_COMPARED = 1000
_WARM_UP = 20
# If traffic has grown by more than this, longer waits are not put down to a new config.
_MAX_RATE_GROWTH = 1.25


class _BuildPair(NamedTuple):
    """A model's build before and after. For a remote step, it is the other server's model."""

    old: ServedModel
    new: ServedModel
    is_remote: bool


def find_deploys(case: Case) -> Iterator[Cause]:
    for model, calls in case.unexplained():
        epochs = epochs_of(calls)
        causes = (
            _cause(case, model, epochs[: n + 1]) for n, e in enumerate(epochs) if e.is_serving
        )
        if cause := max(filter(None, causes), key=lambda cause: cause.rank, default=None):
            yield cause


def _cause(case: Case, model: str, epochs: list[Epoch]) -> Cause | None:
    """Compare the last epoch with earlier ones, and blame the one after the latest that was faster.

    So a harmless deploy on top of a bad one does not hide it.
    """
    present = pick(case.traffic.in_window(epochs[-1].calls), slice(-_MAX_COMPARED, None))
    for index in range(len(epochs) - 2, -1, -1)[:_MAX_EARLIER_BUILDS]:
        before, culprit = pick(epochs[index].calls, slice(-_MAX_COMPARED, None)), epochs[index + 1]
        if not len(present) or before.code[0] == present.code[0]:
            return None
        deploy = _deploy_between(before, culprit.calls)
        diff = config_diff(load_of(case.changes, *deploy.old), load_of(case.changes, *deploy.new))
        columns = ["work_ns"]
        if _may_have_changed_the_rest(case, model, before, present, bool(diff)):
            columns.append("total_ns")
        for column in columns:
            slowdown = slower_for_size(before, present, column, _FACTOR, _MIN_EXCESS_NS)
            if slowdown is None or _began_later(before, culprit.calls, column):
                continue
            size_ns = added_ns(before, present, slowdown.excess_ns)
            if column == "total_ns":
                size_ns = slowdown.excess_ns
            if matters(size_ns, before):
                cause = _describe(case, model, deploy, diff, before, present, slowdown)
                cause.size_ns = size_ns
                cause.during = since(case.traffic.succeeded[model], culprit.calls.wall_ns[0])
                if culprit is not epochs[-1]:
                    cause.evidence.append("it has been deployed again since, and is still slow")
                return cause
    return None


def _may_have_changed_the_rest(
    case: Case, model: str, before: Calls, after: Calls, has_new_config: bool
) -> bool:
    """Say whether a deploy could explain more waiting, or more time in the models that it calls."""
    if case.is_explained_below(model):
        return False
    chance = 1 + 3 / min(len(before), len(after)) ** 0.5
    has_like_rate = rate(after) <= _MAX_RATE_GROWTH * chance * rate(before)
    if has_new_config and (has_like_rate or any(_batching_delay(before, after))):
        return True
    below = case.traffic.called_by(model)

    def calls_made(calls: Calls) -> float:
        made = [sum(s.calls for s in sample.steps if s.model in below) for sample in calls.sample]
        return float(np.mean(made))

    return bool(below) and calls_made(after) > _MAX_RATE_GROWTH * calls_made(before)


def _began_later(before: Calls, deployed: Calls, column: str) -> bool:
    """Say whether a build was well at first, so that something else has slowed it since."""
    slower = deployed[column] / expected_ns(before, deployed, column)
    # A short stretch at the start is the model's warm-up.
    stretches = [rows for rows in regimes(MILLISECOND_NS * slower) if len(slower[rows]) >= _WARM_UP]
    excesses = [slower[rows].mean() - 1 for rows in stretches]
    return len(excesses) > 1 and bool(3 * excesses[0] < excesses[-1])


def _deploy_between(before: Calls, after: Calls) -> _BuildPair:
    old, new = ({b[0]: b for step in of.step for b in step.served_by} for of in (before, after))
    # The innermost model that differs is the one that was deployed.
    for name, build in reversed(new.items()):
        if old.get(name, build) != build:
            return _BuildPair(old[name], build, is_remote=True)
    builds = [(step.model, step.version, step.digest) for step in (before.step[0], after.step[0])]
    return _BuildPair(builds[0], builds[1], is_remote=False)


def _describe(
    case: Case,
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
        is_known = all(load_of(case.changes, *build) for build in (deploy.old, deploy.new))
        what = "config" if diff else "code" if is_known else "code or config"
        message = f"the new {what} of {subject} version {version} takes "
        message += evidence.took(how.shift, "of the old")
        hint = f"undo the change to the {what} of {subject}, or make it faster"
    cause = Cause("deploy", model, message, hint, after, how.affected)
    cause.evidence += [
        f"this compares {len(after):,} calls with {len(before):,} earlier ones of like size",
        *evidence.before_and_after(before, after),
        *_batching_delay(before, after),
        *evidence.hottest_line(case, how.affected),
    ]
    cause.context = {
        "deployed_model": name,
        "version": version,
        "hash": digest,
        "previous_version": old_version,
        "previous_hash": old_digest,
        "before_ns": round(how.shift.before),
        "after_ns": round(how.shift.after),
        "percentile": round(100 * how.shift.percentile),
    }
    if diff and case.private:
        cause.context["config_diff"] = diff
    return cause


def _batching_delay(before: Calls, after: Calls) -> Iterator[str]:
    waited_ns, waits_ns = mean(before, before.batching_ns), mean(after, after.batching_ns)
    if waits_ns > max(2 * waited_ns, _MIN_EXCESS_NS):
        waits = " to ".join(map(wording.duration, (waited_ns, waits_ns)))
        yield f"the mean wait for a batch to fill went from {waits}"
