"""Finds a model that has become slower for its inputs with no deploy, at once or gradually."""

from collections.abc import Iterator

import numpy as np

from .. import token_load
from ..change_points import latest_rise
from ..sizes import slower_for_size, times_for_size
from ..traffic import Calls, is_remote, mean, pick, span_ns
from . import evidence
from .base import MILLISECOND_NS, Cause, CauseKind, Inquiry, added_ns, is_material, shift_context

# Nothing else points to this cause, so it must be larger than the others need to be.
_FACTOR = 1.6
_MIN_EXCESS_NS = 3 * MILLISECOND_NS
# A language model must have been slow for this many times as long as a call runs.
_MIN_CALL_LENGTHS = 5


def find_slowdowns(inquiry: Inquiry) -> Iterator[Cause]:
    for model, calls in inquiry.unexplained():
        if cause := _cause(inquiry, model, calls):
            yield cause


def _cause(inquiry: Inquiry, model: str, calls: Calls) -> Cause | None:
    # Sizes that drift with time would pass a slowdown off as an effect of size, so both are tried.
    for values in (times_for_size(calls, "service_ns"), calls.service_ns):
        if rise := latest_rise(calls.wall_ns, values, _FACTOR, _MIN_EXCESS_NS):
            break
    else:
        return None
    before, during = pick(calls, rise.baseline), pick(calls, rise.since)
    present = inquiry.traffic.in_window(pick(calls, rise.present))
    slowdown = slower_for_size(before, present, "service_ns", _FACTOR, _MIN_EXCESS_NS)
    if slowdown is None:
        return None
    size_ns = added_ns(before, present, slowdown.excess_ns)
    if not is_material(size_ns, before):
        return None
    has_tokens = token_load.has_tokens(present)
    # A long prompt slows all the calls beside it, so neither a tail nor a short stretch counts.
    is_brief = span_ns(during) < _MIN_CALL_LENGTHS * np.median(present.work_ns)
    if has_tokens and (slowdown.shift.percentile > 0.5 or is_brief):
        return None
    took = evidence.took(slowdown.shift, "of before")
    kind: CauseKind = "decay" if rise.is_gradual else "slowdown"
    sent, sends = (np.mean([step.responses for step in of.step]) for of in (before, present))
    worked_longer_ns = mean(present, present.work_ns) - mean(before, before.work_ns)
    same = "the same code and sizes"
    if has_tokens:
        # Its mean work varies with the answers' lengths, whereas the gateway's time does not.
        then_ns, now_ns = (mean(of, of.service_ns - of.work_ns) for of in (before, present))
        worked_longer_ns = slowdown.excess_ns - (now_ns - then_ns)
        same = "the same code and as many tokens"
    if worked_longer_ns < slowdown.excess_ns / 2:
        message = f"requests to `{model}` spend longer outside the models: they take {took}"
        hint = "look at the clients' links, at large JSON tensors, and at the gateway's CPU"
    elif sends >= _FACTOR * max(1, sent) and not has_tokens:
        kind = "fanout"
        message = f"`{model}` streams {sends:,.0f} responses, up from {sent:,.0f}, and takes {took}"
        hint = "find out why its answers are longer; limit their length, or size it for them"
    elif is_remote(present):
        message = (
            f"remote model `{model}` has slowed: it takes {took}, with the same version and sizes"
        )
        hint = "ask its server with `clearspan why --model`, and look at the network between them"
    elif rise.is_gradual:
        message = f"`{model}` has grown gradually slower, and takes {took}"
        hint = "look for a list, cache or leak that grows with each call; a reload would reset it"
    else:
        message = f"`{model}` has slowed: it takes {took}, with {same}"
        hint = "look at what it depends on: a service that it calls, its data, or the machine"
        if has_tokens:
            hint = "look at its GPU or CPU: at what else runs there, and at throttling"
    cause = Cause(kind, model, message, hint, during, slowdown.affected, size_ns)
    cause.evidence += [
        *evidence.before_and_after(before, present),
        *evidence.hottest_line(inquiry, slowdown.affected),
        *evidence.changes_at_onset(inquiry, before, during),
    ]
    cause.context = shift_context(slowdown.shift)
    return cause
