"""Finds a language model whose tokens are slow because too many sequences share its engine."""

from collections.abc import Iterator

import numpy as np

from .... import wording
from .. import token_load
from ..change_points import latest_rise, latest_rise_in_mean
from ..shifts import MIN_GROUP
from ..traffic import Calls, mean, pick, rate
from . import evidence
from .base import MILLISECOND_NS, Cause, Inquiry, is_material, is_sustained, waited_on_path_ns
from .model_queue import KV_CACHE_ADVICE, standing_queues

_MIN_PREEMPTED = 6
_ONSET_FACTOR = 2
_SLOWER_FACTOR = 2
_MORE_RUNNING_FACTOR = 2
_MIN_CROWDED_CALLS = 100


def find_preemptions(inquiry: Inquiry) -> Iterator[Cause]:
    """Find calls that lose their place in a full KV cache, and wait to be computed again."""
    for model, calls in inquiry.unexplained():
        if not calls.preemptions.any():
            continue
        onset = latest_rise_in_mean(1.0 * (calls.preemptions > 0), _ONSET_FACTOR)
        during = pick(calls, slice(onset, None))
        present = token_load.timed(inquiry.traffic.in_window(during))
        is_preempted = present.preemptions > 0
        if is_preempted.sum() < _MIN_PREEMPTED or not is_sustained(present):
            continue
        # They must still be happening, so the latest calls need their share of them too.
        share, latest_share = (
            mean(present, is_preempted),
            is_preempted[len(present) * 2 // 3 :].mean(),
        )
        usual_ns = token_load.usual_per_token_ns(pick(calls, calls.preemptions == 0))
        lost_ns = (present.decode_ns - usual_ns * present.decode_steps).clip(0) * is_preempted
        size_ns = waited_on_path_ns(present, lost_ns * present.calls)
        is_common = min(share, latest_share) >= token_load.MIN_PREEMPTED_SHARE
        if not (is_common and is_material(size_ns, present)):
            continue
        message = (
            f"the KV cache of `{model}` is too small: {wording.percent(share)} of the calls are "
            f"preempted, and each of those loses {wording.duration(lost_ns[is_preempted].mean())}"
        )
        if standing_queues(inquiry, calls):
            size_ns += waited_on_path_ns(present, present.model_queue_ns)
            wait = wording.duration(np.median(present.model_queue_ns))
            message += f"; calls also wait {wait} in its own queue"
        hint = (
            f"in the model.json of `{model}`, {KV_CACHE_ADVICE}, or lower `max_num_seqs`; "
            "or add replicas"
        )
        cause = Cause("saturation", model, message, hint, during, pick(present, is_preempted))
        cause.size_ns, cause.has_onset = size_ns, onset >= MIN_GROUP
        cause.evidence.append(f"{token_load.sequences_running(present):.1f} sequences run at once")
        if cause.has_onset:
            before = pick(calls, slice(onset))
            cause.evidence += [
                *evidence.before_and_after(before, present),
                *evidence.changes_at_onset(inquiry, before, during),
            ]
        cause.context = {"limit": "kv_cache", "preempted_share": share, "rate": rate(present)}
        yield cause


def find_crowded_engines(inquiry: Inquiry) -> Iterator[Cause]:
    """Find load that slows every token, in an engine with so many slots that no queue forms."""
    for model, calls in inquiry.unexplained():
        calls = pick(calls, calls.is_timed & (calls.decode_steps > 0))
        if len(calls) > _MIN_CROWDED_CALLS and (cause := _crowding(inquiry, model, calls)):
            yield cause


def _crowding(inquiry: Inquiry, model: str, calls: Calls) -> Cause | None:
    times_ns = token_load.per_token_ns(calls)
    rise = latest_rise(calls.wall_ns, times_ns, _SLOWER_FACTOR, MILLISECOND_NS)
    if rise is None or rise.shift.percentile != 0.5:
        return None
    before, during = pick(calls, rise.baseline), pick(calls, rise.since)
    present = inquiry.traffic.in_window(pick(calls, rise.present))
    if len(inquiry.traffic.in_window(during)) < _MIN_CROWDED_CALLS or not len(present):
        return None
    ran, runs = (max(1, token_load.sequences_running(of)) for of in (before, present))
    if runs < _MORE_RUNNING_FACTOR * ran or not is_sustained(during):
        return None
    message = (
        f"`{model}` runs {runs:,.0f} sequences at once, up from {ran:,.0f}, "
        f"so each token takes {evidence.took(rise.shift, 'of before')}"
    )
    hint = (
        f"add replicas; a lower `max_num_seqs` in the model.json of `{model}` keeps tokens quick, "
        "but makes calls queue"
    )
    cause = Cause("saturation", model, message, hint, during, present)
    lost_ns = (present.decode_ns - rise.shift.before * present.decode_steps) * present.calls
    cause.size_ns = max(0, waited_on_path_ns(present, lost_ns))
    rates = " to ".join(wording.rate(rate(of)) for of in (before, present))
    cause.evidence += [
        f"it went from {rates} requests a second",
        *evidence.before_and_after(before, present),
    ]
    cause.context = {"limit": "engine", "running": runs, "rate": rate(present)}
    return cause if is_material(cause.size_ns, before) else None
