"""Finds one client whose long prompts hold up a language model's other clients.

They suffer in two ways. They wait in the queue behind it, and the sequences that are running get
no token, or slow ones, while the engine reads its prompt.
"""

from collections.abc import Iterator

import numpy as np

from .... import wording
from .. import token_load
from ..change_points import latest_rise_in_mean
from ..shifts import MIN_GROUP, MIN_OUTLIERS, find_shift, is_more_common
from ..sizes import expected_ns
from ..traffic import Calls, mean, pick
from . import evidence
from .base import MILLISECOND_NS, Cause, Inquiry, is_material, is_sustained, waited_on_path_ns
from .clients import latest_calls, sum_by_client, victims_context
from .model_queue import standing_queues

_LONG_FACTOR = 3
_MIN_TOKEN_SHARE = 0.4
# The engine must spend this share of its time on the long prompts.
_MIN_ENGINE_SHARE = 0.1
# With no queue and no better past to compare with, it must spend this share, on this many.
_STANDING_ENGINE_SHARE = 0.45
_STANDING_PROMPTS = 8
_MAX_STANDING_REQUEST_SHARE = 0.5
_ONSET_FACTOR = 2
_MAX_BASELINE = 1000
_MIN_LOSS_SHARE = 0.3
_FIRST_TOKEN_FACTOR = 3
_MIN_FIRST_TOKEN_EXCESS_NS = 50 * MILLISECOND_NS


def find_long_prompts(inquiry: Inquiry) -> Iterator[Cause]:
    for model, calls in inquiry.unexplained():
        is_candidate = token_load.has_tokens(calls) and len(set(calls.client)) > 1
        if is_candidate and (cause := _cause(inquiry, model, calls)):
            yield cause


def advice_on_long_prompts(client: str, model: str) -> str:
    return (
        f"limit the length of the prompts of `{client}`, or give it a replica of its own; a lower "
        f"`max_num_batched_tokens` in the model.json of `{model}` reads a prompt in shorter pieces"
    )


def _cause(inquiry: Inquiry, model: str, calls: Calls) -> Cause | None:
    recent = latest_calls(inquiry, calls)
    computed = sum_by_client(recent, recent.uncached_tokens)
    client = max(computed, key=computed.__getitem__)
    onset = latest_rise_in_mean(calls.uncached_tokens * (calls.client == client), _ONSET_FACTOR)
    before = pick(calls, slice(max(0, onset - _MAX_BASELINE), onset))
    during = pick(calls, slice(onset, None))
    present = inquiry.traffic.in_window(during)
    is_theirs = present.client == client
    others = pick(present, ~is_theirs)
    if not client or len(token_load.timed(others)) < MIN_GROUP or not is_sustained(present):
        return None
    usual_tokens = np.median(others.input_tokens)
    is_long = present.input_tokens >= _LONG_FACTOR * usual_tokens
    computed = sum_by_client(present, present.uncached_tokens)
    token_share = computed.get(client, 0) / max(1, sum(computed.values()))
    if token_share < _MIN_TOKEN_SHARE or not is_more_common(
        is_long[is_theirs], is_long[~is_theirs], MIN_OUTLIERS
    ):
        return None
    long = pick(present, is_theirs & is_long)
    extra_ns = (present.prefill_ns - np.median(token_load.timed(others).prefill_ns)).clip(0)
    engine_share = min(1, token_load.share_of_time(present, extra_ns * (is_theirs & is_long)))
    if engine_share < _MIN_ENGINE_SHARE:
        return None
    earlier_others = pick(before, before.client != client)
    request_share = mean(present, is_theirs)
    size_ns = _gained_ns(earlier_others, others)
    has_onset = bool(size_ns)
    if not size_ns and request_share <= _MAX_STANDING_REQUEST_SHARE:
        is_heavy = engine_share >= _STANDING_ENGINE_SHARE and len(long) >= _STANDING_PROMPTS
        if is_heavy or standing_queues(inquiry, calls):
            size_ns = engine_share * waited_on_path_ns(others, others.own_ns)
    if not size_ns:
        return None
    long_tokens = np.median(long.input_tokens)
    message = (
        f"client `{client}` sends long prompts, of {long_tokens:,.0f} tokens where others send "
        f"{usual_tokens:,.0f}; `{model}` spends {wording.percent(engine_share)} of its time "
        "reading them, and other clients wait for that"
    )
    cause = Cause("client", model, message, advice_on_long_prompts(client, model), during, long)
    cause.size_ns, cause.has_onset = size_ns, has_onset
    cause.context = {
        "client": client,
        "request_share": request_share,
        "busy_share": engine_share,
        "input_tokens": round(long_tokens),
        "usual_input_tokens": round(usual_tokens),
        "input_token_share": token_share,
        **victims_context(others, token_load.first_token_ns(others)),
    }
    prefills = (wording.duration(np.median(of.prefill_ns)) for of in (long, others))
    cause.evidence += [
        f"it sends {wording.percent(request_share)} of the requests, and "
        f"{wording.percent(token_share)} of the input tokens that are not cached",
        "its prefill takes {}, and that of the others {}".format(*prefills),
        evidence.victims(cause.context["waiting_clients"]),
        _first_tokens(earlier_others if has_onset else None, others),
    ]
    return cause


def _gained_ns(before: Calls, others: Calls) -> float:
    """Return the time that the other clients' requests have gained, or 0 if it does not matter."""
    before, others = token_load.timed(before), token_load.timed(others)
    if len(before) < MIN_GROUP:
        return 0
    usual_ns, needed_ns = (expected_ns(before, of, "work_ns") * of.calls for of in (before, others))
    lost_ns = mean(others, others.own_ns - needed_ns) - mean(before, before.own_ns - usual_ns)
    typical_ns = np.median(usual_ns)
    scaled = (before.own_ns / usual_ns * typical_ns, others.own_ns / needed_ns * typical_ns)
    if is_material(lost_ns, before, _MIN_LOSS_SHARE) and find_shift(*scaled, 1.3, MILLISECOND_NS):
        return lost_ns
    # A late first token matters to a user even if the whole answer takes far longer.
    then, now = (token_load.first_token_ns(of) for of in (before, others))
    if find_shift(then, now, _FIRST_TOKEN_FACTOR, _MIN_FIRST_TOKEN_EXCESS_NS):
        return max(0, lost_ns, mean(others, now) - mean(before, then))
    return 0


def _first_tokens(before: Calls | None, others: Calls) -> str:
    def p90(calls: Calls) -> str:
        return wording.duration(np.quantile(token_load.first_token_ns(calls), 0.9))

    sentence = f"their first token takes {p90(others)} at p90"
    return sentence if before is None else f"{sentence}, against {p90(before)} before"
