"""Finds a conditional step of an ensemble that runs for a larger share of requests than it did."""

from collections.abc import Iterator

import numpy as np

from .... import wording
from ....storage.history.samples import Sample
from ..change_points import latest_rise_in_mean
from ..traffic import Calls, Traffic, mean, pick
from . import evidence
from .base import MILLISECOND_NS, Cause, Inquiry, is_material, is_sustained

_FACTOR = 1.5
_MIN_EXCESS_NS = 2 * MILLISECOND_NS
_MIN_SHARE = 0.3
# A rare branch is sometimes taken several times in a row by chance.
_MIN_REQUESTS = 20


def find_busier_branches(inquiry: Inquiry) -> Iterator[Cause]:
    skipped = {model for sample in inquiry.traffic.requests.sample for model in sample.skipped}
    for model, _ in inquiry.unexplained():
        if model in skipped and (cause := _cause(inquiry, model)):
            yield cause


def _cause(inquiry: Inquiry, model: str) -> Cause | None:
    traffic = inquiry.traffic
    requests, calls = _with_failures(traffic, model), traffic.succeeded[model]
    ran = np.array([_has_run(sample, model) for sample in requests.sample], bool)
    onset = latest_rise_in_mean(1.0 * ran, _FACTOR)
    is_before = np.arange(len(requests)) < onset
    is_present = ~is_before & (requests.wall_ns >= traffic.since_ns)
    before, present = pick(requests, is_before), pick(requests, is_present)
    examples = pick(requests, is_present & ran)
    if min(len(before), len(examples)) < _MIN_REQUESTS or not is_sustained(examples):
        return None
    was, now = mean(before, ran[is_before]), mean(present, ran[is_present])
    # Requests may have moved here from an equally costly branch. So the cost is capped at how
    # much slower they have really become.
    lost_ns = mean(present, present.request_ns) - mean(before, before.request_ns)
    size_ns = min(lost_ns, (now - was) * mean(calls, calls.total_ns))
    if now < _FACTOR * was or size_ns < _MIN_EXCESS_NS:
        return None
    if not is_material(size_ns, before, _MIN_SHARE):
        return None
    caller, during = traffic.parent_of(model), pick(requests, ~is_before)
    message = (
        f"`{caller}` runs its step `{model}` for {wording.percent(now)} of the requests, "
        f"up from {wording.percent(was)}"
    )
    hint = "find out whether the requests have changed, or the step that makes the condition"
    cause = Cause("fanout", model, message, hint, during, examples, size_ns)
    cause.also_explains = [caller]
    cause.evidence += [
        *evidence.before_and_after(before, present),
        *evidence.changes_at_onset(inquiry, before, during),
    ]
    cause.context = {"caller": caller, "before_calls": was, "after_calls": now}
    return cause


def _with_failures(traffic: Traffic, model: str) -> Calls:
    """Return the requests, including the failed ones that ran or skipped a step.

    Without those, a branch that stops failing would seem to be taken more often.
    """
    failed = traffic.failed[traffic.model]
    # Cancelled requests are in both tables.
    chosen = [
        not s.is_cancelled and (model in s.skipped or _has_run(s, model)) for s in failed.sample
    ]
    requests = np.concatenate([traffic.requests, pick(failed, np.array(chosen, bool))])
    return pick(requests.view(np.recarray), requests["wall_ns"].argsort())


def _has_run(sample: Sample, model: str) -> bool:
    return any(step.model == model for step in sample.steps)
