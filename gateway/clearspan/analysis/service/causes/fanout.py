"""Finds a model that each request now calls more often, with no deploy of its caller."""

from collections.abc import Iterator

from ..change_points import latest_rise
from ..traffic import mean, pick
from . import evidence
from .base import MILLISECOND_NS, Cause, Inquiry, is_material

_FACTOR = 1.5
_MIN_EXCESS_NS = 2 * MILLISECOND_NS
_MIN_SHARE = 0.3


def find_fanout(inquiry: Inquiry) -> Iterator[Cause]:
    for model, calls in inquiry.unexplained():
        caller = inquiry.traffic.parent_of(model)
        if not caller or any(cause.model == caller for cause in inquiry.causes):
            continue
        if (rise := latest_rise(calls.wall_ns, calls.calls, _FACTOR, 0)) is None:
            continue
        before, during = pick(calls, rise.baseline), pick(calls, rise.since)
        present = inquiry.traffic.in_window(pick(calls, rise.present))
        size_ns = mean(present, present.path_ns) - mean(before, before.path_ns)
        if size_ns < _MIN_EXCESS_NS or not is_material(size_ns, before, _MIN_SHARE):
            continue
        made, makes = mean(before, before.calls), mean(present, present.calls)
        message = (
            f"`{caller}` calls `{model}` {makes:.3g} times for each request, up from {made:.3g}"
        )
        hint = "find out what in the requests or their data has changed; batch or limit the calls"
        examples = pick(present, present.calls > rise.shift.line)
        cause = Cause("fanout", model, message, hint, during, examples, size_ns)
        cause.also_explains = [caller]
        cause.evidence += [
            *evidence.before_and_after(before, present),
            *evidence.changes_at_onset(inquiry, before, during),
        ]
        cause.context = {"caller": caller, "before_calls": made, "after_calls": makes}
        yield cause
