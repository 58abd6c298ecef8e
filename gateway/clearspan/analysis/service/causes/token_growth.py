"""Finds a language model that takes longer because it has more tokens to read or to generate."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .... import wording
from .. import token_load
from ..change_points import latest_rise
from ..shifts import MIN_GROUP, Shift, find_shift
from ..sizes import slower_for_size
from ..traffic import Calls, mean, pick
from . import evidence
from .base import MILLISECOND_NS, Cause, Inquiry, is_material, shift_context, waited_on_path_ns
from .inputs import sender_of
from .long_prompts import advice_on_long_prompts
from .model_queue import KV_CACHE_ADVICE

_TOKEN_FACTOR = 1.5
_MIN_EXCESS_TOKENS = 8
_TIME_FACTOR = 1.4
_MIN_EXCESS_NS = 2 * MILLISECOND_NS
# A first token that comes this much later, and takes twice as long, matters in any answer.
_LATE_FIRST_TOKEN_NS = 200 * MILLISECOND_NS
_SLOWER_FACTOR = 1.6


class _Growth(NamedTuple):
    """A rise in one count of tokens, and the rise in time that it has brought."""

    before: Calls
    during: Calls
    present: Calls
    large: Calls
    line: float  # A call with more tokens than this is large.
    shift: Shift
    size_ns: float


def find_token_growth(inquiry: Inquiry) -> Iterator[Cause]:
    for model, calls in inquiry.unexplained():
        if token_load.has_tokens(calls) and len(calls := token_load.timed(calls)) >= 2 * MIN_GROUP:
            yield from filter(None, (find(inquiry, model, calls) for find in (_prompts, _answers)))


def find_missed_prefix_caches(inquiry: Inquiry) -> Iterator[Cause]:
    for model, calls in inquiry.unexplained():
        if token_load.has_tokens(calls) and len(calls := token_load.timed(calls)) >= 2 * MIN_GROUP:
            yield from filter(None, [_missed_cache(inquiry, model, calls)])


def _growth(inquiry: Inquiry, calls: Calls, column: str) -> _Growth | None:
    rise = latest_rise(calls.wall_ns, calls[column], _TOKEN_FACTOR, _MIN_EXCESS_TOKENS)
    if rise is None:
        return None
    before, during = pick(calls, rise.baseline), pick(calls, rise.since)
    present = inquiry.traffic.in_window(pick(calls, rise.present))
    is_input = column != "output_tokens"

    def times_ns(of: Calls) -> Any:
        return token_load.lead_ns(of) if is_input else of.work_ns

    shift = find_shift(times_ns(before), times_ns(present), _TIME_FACTOR, _MIN_EXCESS_NS)
    # Lengths have long tails, so the line is drawn above nearly all the old ones if it can be.
    line = max(rise.shift.line, np.quantile(before[column], 0.98))
    line = line if (present[column] > line).sum() >= MIN_GROUP else rise.shift.line
    large = pick(present, present[column] > line)
    if shift is None or not len(large):
        return None
    excess_ns = mean(present, times_ns(present)) - mean(before, times_ns(before))
    size_ns = excess_ns * mean(present, present.calls)
    was_ns = mean(before, token_load.first_token_ns(before))
    is_late = is_input and excess_ns >= max(_LATE_FIRST_TOKEN_NS, was_ns)
    if not (is_late or is_material(size_ns, before)):
        return None
    waited_ns, waits_ns = (waited_on_path_ns(of, of.queue_ns) for of in (before, present))
    size_ns += max(0, waits_ns - waited_ns)
    return _Growth(before, during, present, large, line, shift, size_ns)


def _missed_cache(inquiry: Inquiry, model: str, calls: Calls) -> Cause | None:
    """Explain more tokens to compute by fewer cached ones, if that accounts for most of them."""
    if (growth := _growth(inquiry, calls, "uncached_tokens")) is None:
        return None
    before, present = growth.before, growth.present
    was_cached, is_cached = (
        mean(of, of.input_tokens - of.uncached_tokens) for of in (before, present)
    )
    more = mean(present, present.uncached_tokens) - mean(before, before.uncached_tokens)
    if was_cached - is_cached < more / 2:
        return None
    then, now = (
        was_cached / mean(before, before.input_tokens),
        is_cached / mean(present, present.input_tokens),
    )
    message = (
        f"the prefix cache of `{model}` supplies {wording.percent(now)} of the input tokens, down "
        f"from {wording.percent(then)}, so prefill takes {evidence.took(growth.shift, 'of before')}"
    )
    repeated = mean(present, present.repeated_tokens)
    repeated_share = repeated / mean(present, present.input_tokens)
    if still_repeat := repeated - is_cached >= (was_cached - is_cached) / 2:
        why = (
            f"prompts still repeat: {wording.percent(repeated_share)} of the input was seen before"
        )
        hint = (
            f"in the model.json of `{model}`, check `enable_prefix_caching`, and {KV_CACHE_ADVICE}"
        )
    else:
        why = "prompts no longer begin as the earlier ones on their server did"
        hint = (
            "look for something that varies at the start of the prompts, such as a time, and move "
            "it to the end; with several replicas, keep each conversation on one"
        )
    cause = Cause("prefix_cache", model, message, hint, growth.during, growth.large)
    cause.evidence.append(why)
    cause.context = {
        "before_cached_share": then,
        "after_cached_share": now,
        "prompts_repeat": bool(still_repeat),
    }
    return _completed(inquiry, cause, growth)


def _prompts(inquiry: Inquiry, model: str, calls: Calls) -> Cause | None:
    if (growth := _growth(inquiry, calls, "input_tokens")) is None:
        return None
    usual, larger = (np.median(of.input_tokens) for of in (growth.before, growth.large))
    prefill = f"so prefill in `{model}` takes {evidence.took(growth.shift, 'of before')}"
    message = f"prompts grew from {usual:,.0f} to {larger:,.0f} tokens, {prefill}"
    hint = f"find out why prompts are longer; shorten them, or size `{model}` for them"
    cause = Cause("input", model, message, hint, growth.during, growth.large)
    present = growth.present
    if client := sender_of(growth.large, pick(calls, calls.input_tokens <= growth.line)):
        cause.kind, cause.hint = "client", advice_on_long_prompts(client, model)
        cause.message = (
            f"client `{client}` sends long prompts, of {larger:,.0f} tokens where {usual:,.0f} "
            f"was usual, {prefill}"
        )
        is_theirs = present.client == client
        cause.context = {
            "client": client,
            "request_share": mean(present, is_theirs),
            "busy_share": min(1, token_load.share_of_time(present, present.prefill_ns * is_theirs)),
            "waiting_clients": [],
            "waiting_ids": [],
        }
    else:
        small, large = (evidence.typical_step(of) for of in (growth.before, growth.large))
        cause.context = {"before_bytes": small.input_bytes, "after_bytes": large.input_bytes}
        cause.context |= {"input": evidence.most_grown_input(small, large)} if large.inputs else {}
    cause.context |= {"input_tokens": round(larger), "usual_input_tokens": round(usual)}
    share = mean(present, present.input_tokens > growth.line)
    cause.evidence.append(f"{wording.percent(share)} of the calls have the longer prompts")
    return _completed(inquiry, cause, growth)


def _answers(inquiry: Inquiry, model: str, calls: Calls) -> Cause | None:
    if (growth := _growth(inquiry, calls, "output_tokens")) is None:
        return None
    usual, longer = (np.median(of.output_tokens) for of in (growth.before, growth.large))
    message = (
        f"the answers of `{model}` grew from {usual:,.0f} to {longer:,.0f} tokens, "
        f"so it takes {evidence.took(growth.shift, 'of before')}"
    )
    hint = "find out why its answers are longer; limit `max_tokens`, or size it for them"
    cause = Cause("fanout", model, message, hint, growth.during, growth.large)
    cause.context = {
        **shift_context(growth.shift),
        "output_tokens": round(longer),
        "usual_output_tokens": round(usual),
    }
    if client := sender_of(growth.large, pick(calls, calls.output_tokens <= growth.line)):
        cause.message += f"; the long ones are for client `{client}`"
        cause.context["client"] = client
    if slower_for_size(growth.before, growth.present, "work_ns", _SLOWER_FACTOR, _MIN_EXCESS_NS):
        cause.evidence.append("it has also become slower for answers of the same length")
    return _completed(inquiry, cause, growth)


def _completed(inquiry: Inquiry, cause: Cause, growth: _Growth) -> Cause:
    cause.size_ns = growth.size_ns
    cause.evidence += [
        *evidence.before_and_after(growth.before, growth.present),
        *evidence.changes_at_onset(inquiry, growth.before, growth.during),
    ]
    return cause
