"""Finds a model whose workers keep being lost, so that calls wait for their replacements."""

from collections.abc import Iterator

import numpy as np

from .... import wording
from ..traffic import pick, since
from .base import Cause, Inquiry, have_stopped, is_material, waited_on_path_ns

_MIN_RESTARTS = 2


def find_restarts(inquiry: Inquiry) -> Iterator[Cause]:
    for model, calls in inquiry.unexplained():
        calls = inquiry.traffic.in_window(calls)
        end_ns = calls.wall_ns[-1] + calls.request_ns[-1]
        times_ns = [change.wall_ns for change in inquiry.changes_to(model, "restart", end_ns)]
        if len(times_ns) < _MIN_RESTARTS:
            continue
        gap_ns = np.median(np.diff(times_ns))
        waited = pick(calls, np.array([s.held_for == "instance_restart" for s in calls.step]))
        if not len(waited) or have_stopped(times_ns, end_ns):
            continue
        during = since(calls, waited.wall_ns[0])
        size_ns = waited_on_path_ns(during, np.array([step.held_ns for step in during.step]))
        if is_material(size_ns, during):
            message = (
                f"the workers of `{model}` were lost {len(times_ns):,} times, about every "
                f"{wording.duration(gap_ns)}, and calls wait for their replacements"
            )
            hint = f"`clearspan findings --model {model}` says why they are lost"
            cause = Cause("restarts", model, message, hint, during, waited, size_ns)
            wait = wording.duration(np.median([step.held_ns for step in waited.step]))
            share = wording.percent(len(waited) / len(during))
            cause.evidence.append(f"{share} of the calls wait, for about {wait}")
            cause.context = {"restarts": len(times_ns)}
            yield cause
