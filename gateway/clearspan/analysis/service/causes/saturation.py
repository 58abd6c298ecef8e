"""Finds the step that limits throughput: its instances are always busy, and calls queue up."""

from collections.abc import Iterator

import numpy as np

from .... import wording
from ..shifts import MIN_GROUP
from ..traffic import SATURATED, Calls, idle_gaps_ns, instance_count, mean, pick, rate, utilization
from . import evidence
from .base import (
    MILLISECOND_NS,
    Cause,
    Inquiry,
    is_draining,
    is_sustained,
    latest_run,
    slowest_half,
    waited_on_path_ns,
)

# On average, this many batches must be waiting, and for this share of a request's time.
_MIN_QUEUE_LENGTH = 2
_MIN_WAIT_SHARE = 0.35
_MIN_WAIT_NS = 2 * MILLISECOND_NS
_MIN_CALLS = 40
# Random arrivals alone keep a half-loaded model busy for dozens of calls now and then.
_MIN_CALLS_AFTER_CALM = 100
# Instances also pause between calls, so they count as saturated from this much on if the model is
# never without a call.
_BUSY_BETWEEN_PAUSES = 0.5
_NEVER_EMPTY = 0.95


def queueing_calls(inquiry: Inquiry, calls: Calls) -> Iterator[Calls]:
    """Yield, for each server at which calls have long been queueing, its calls since that began."""
    calls = inquiry.traffic.in_window(calls)
    if 2 * calls.model_queue_ns.sum() > calls.queue_ns.sum():
        return  # More instances or batches would not shorten a queue that the model keeps itself.
    for server in dict.fromkeys(calls.server[len(calls) * 3 // 4 :]):
        own = pick(calls, calls.server == server)
        if len(own) < _MIN_CALLS:
            continue
        run = latest_run(own, own.queue_ns > own.work_ns * own.calls / 4)
        least_calls = _MIN_CALLS if len(run) >= 0.9 * len(own) else _MIN_CALLS_AFTER_CALM
        if len(run) < least_calls or not is_sustained(run):
            continue
        least_ns = max(_MIN_WAIT_NS, _MIN_WAIT_SHARE * mean(run, run.request_ns))
        if waited_on_path_ns(run, run.queue_ns) >= least_ns and not is_draining(run):
            yield run


def is_overloaded(run: Calls) -> bool:
    busy = utilization(run)
    turn_ns = mean(run, run.work_ns * run.calls) / instance_count(run)
    return mean(run, run.queue_ns) >= _MIN_QUEUE_LENGTH * turn_ns and (
        busy >= SATURATED or (busy >= _BUSY_BETWEEN_PAUSES and _occupancy(run) >= _NEVER_EMPTY)
    )


def _occupancy(calls: Calls) -> float:
    """Return the share of the time in which at least one of these requests was in the server."""
    gaps, whole_ns = idle_gaps_ns(calls)
    return float(1 - gaps.sum() / whole_ns)


def find_saturation(inquiry: Inquiry) -> Iterator[Cause]:
    for model, calls in inquiry.unexplained():
        # A caller's instance is held for as long as the models that it calls take.
        if inquiry.is_explained_below(model):
            continue
        if runs := list(filter(is_overloaded, queueing_calls(inquiry, calls))):
            run = max(runs, key=lambda run: mean(run, run.queue_ns))
            own = pick(calls, calls.server == run.server[0])
            cause = _cause(inquiry, model, run, pick(own, own.wall_ns < run.wall_ns[0]))
            cause.evidence[:0] = evidence.overloaded_servers(calls, run, len(runs))
            yield cause


def _cause(inquiry: Inquiry, model: str, run: Calls, earlier: Calls) -> Cause:
    count, busy = instance_count(run), utilization(run)
    instances = "its one instance is" if count == 1 else f"its {count} instances are"
    message = (
        f"`{model}` limits throughput: {instances} busy {wording.percent(busy)} of the time, and "
        f"calls wait {wording.duration(np.median(run.queue_ns))} "
        f"to run for {wording.duration(np.median(run.work_ns))}"
    )
    hint = f"raise `count` in the `instance_group` of `{model}`, add replicas, or make it faster"
    cause = Cause("saturation", model, message, hint, run, slowest_half(run, run.queue_ns))
    cause.size_ns, cause.has_onset = waited_on_path_ns(run, run.queue_ns), len(earlier) >= MIN_GROUP
    cause.evidence += [
        evidence.served_rate(run, earlier),
        *_spare_capacity(inquiry, model, run),
        *evidence.hottest_line(inquiry, run),
    ]
    cause.context = {"limit": "instances", "instances": count, "busy": busy, "rate": rate(run)}
    return cause


def _spare_capacity(inquiry: Inquiry, model: str, run: Calls) -> Iterator[str]:
    """Name the next busiest step, since that would be the next limit."""
    others = {
        name: utilization(meanwhile)
        for name, calls in inquiry.traffic.succeeded.items()
        if name != model
        and (meanwhile := pick(calls, calls.wall_ns >= run.wall_ns[0])).busy_ns.any()
    }
    if others:
        name = max(others, key=others.__getitem__)
        yield f"the next busiest step is `{name}`, at {wording.percent(others[name])}"
