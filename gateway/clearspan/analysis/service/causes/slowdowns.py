"""Finds a model that has become slower for its inputs with no deploy, at once or gradually."""

from collections.abc import Iterator

import numpy as np

from ..change_points import latest_rise
from ..sizes import expected_ns, slower_for_size
from ..traffic import Calls, is_remote, mean, pick
from . import evidence
from .base import MILLISECOND_NS, Case, Cause, added_ns, matters

# Nothing else points to this cause, so it must be larger than the others need to be.
_FACTOR = 1.6
_MIN_EXCESS_NS = 3 * MILLISECOND_NS


def find_slowdowns(case: Case) -> Iterator[Cause]:
    for model, calls in case.unexplained():
        if cause := _cause(case, model, calls):
            yield cause


def _cause(case: Case, model: str, calls: Calls) -> Cause | None:
    typical_ns = np.median(calls.service_ns)
    for_size_ns = calls.service_ns / expected_ns(calls, calls, "service_ns") * typical_ns
    # Sizes that drift with time would pass a slowdown off as an effect of size, so both are tried.
    for values in (for_size_ns, calls.service_ns):
        if rise := latest_rise(calls.wall_ns, values, _FACTOR, _MIN_EXCESS_NS):
            break
    else:
        return None
    before, during = pick(calls, rise.baseline), pick(calls, rise.since)
    present = case.traffic.in_window(pick(calls, rise.present))
    slowdown = slower_for_size(before, present, "service_ns", _FACTOR, _MIN_EXCESS_NS)
    if slowdown is None or not matters(added_ns(before, present, slowdown.excess_ns) / 2, before):
        return None
    took = evidence.took(slowdown.shift, "of before")
    if mean(present, present.work_ns) - mean(before, before.work_ns) < slowdown.excess_ns / 2:
        message = f"requests to `{model}` spend longer outside the models: they take {took}"
        hint = "look at the clients' links, at large JSON tensors, and at the gateway's CPU"
    elif is_remote(present):
        message = f"remote model `{model}` now takes {took}, with the same version and sizes"
        hint = "ask its server with `clearspan why --model`, and look at the network between them"
    elif rise.is_gradual:
        message = f"`{model}` has grown gradually slower, and now takes {took}"
        hint = "look for a list, cache or leak that grows with each call; a reload would reset it"
    else:
        message = f"`{model}` now takes {took}, with the same code and sizes"
        hint = "look at what it depends on: a service that it calls, its data, or the machine"
    cause = Cause("decay" if rise.is_gradual else "slowdown", model, message, hint, during, present)
    cause.examples = slowdown.affected
    cause.size_ns = added_ns(before, present, slowdown.excess_ns)
    cause.evidence += [
        *evidence.before_and_after(before, present),
        *evidence.hottest_line(case, slowdown.affected),
        *evidence.changes_at_onset(case, before, during),
    ]
    cause.context = {
        "before_ns": round(slowdown.shift.before),
        "after_ns": round(slowdown.shift.after),
        "percentile": round(100 * slowdown.shift.percentile),
    }
    return cause
