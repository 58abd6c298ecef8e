"""Finds the step that limits throughput: its instances are always busy, and calls queue up."""

from collections.abc import Iterator

import numpy as np

from .... import wording
from ..shifts import MIN_GROUP
from ..traffic import Calls, instance_count, mean, pick, rate, span_ns, utilization
from . import evidence
from .base import (
    MILLISECOND_NS,
    MIN_OVERLOAD_NS,
    Case,
    Cause,
    latest_run,
    slowest_half,
    waited_on_path_ns,
)

_SATURATED = 0.85
# On average, this many batches must be waiting, and for this share of a request's time.
_MIN_QUEUE_LENGTH = 2
_MIN_WAIT_SHARE = 0.35
_MIN_WAIT_NS = 2 * MILLISECOND_NS
_MIN_CALLS = 30


def overloaded_calls(case: Case, calls: Calls, *, queue_length: float = _MIN_QUEUE_LENGTH) -> Calls:
    """Return a model's calls since its queue last formed, or none if it keeps up with them."""
    calls = case.traffic.in_window(calls)
    run = latest_run(calls, calls.queue_ns > calls.work_ns * calls.calls / 4)
    if len(run) < _MIN_CALLS or span_ns(run) < MIN_OVERLOAD_NS:
        return pick(calls, slice(0))
    waits_ns = waited_on_path_ns(run, run.queue_ns)
    turn_ns = mean(run, run.work_ns * run.calls) / instance_count(run)
    is_overloaded = (
        utilization(run) >= _SATURATED
        and mean(run, run.queue_ns) >= queue_length * turn_ns
        and waits_ns >= max(_MIN_WAIT_NS, _MIN_WAIT_SHARE * mean(run, run.request_ns))
    )
    return run if is_overloaded else pick(calls, slice(0))


def find_saturation(case: Case) -> Iterator[Cause]:
    for model, calls in case.unexplained():
        # A caller's instance is held for as long as the models that it calls take.
        if case.is_explained_below(model):
            continue
        if len(run := overloaded_calls(case, calls)):
            yield _cause(case, model, run, pick(calls, calls.wall_ns < run.wall_ns[0]))


def _cause(case: Case, model: str, run: Calls, earlier: Calls) -> Cause:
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
    serves = f"it serves {wording.rate(rate(run))} requests a second"
    if cause.has_onset:
        earlier = pick(earlier, slice(-len(run), None))
        serves += f", against {wording.rate(rate(earlier))} before the queue formed"
    cause.evidence += [
        serves,
        *_spare_capacity(case, model, run),
        *evidence.hottest_line(case, run),
    ]
    cause.context = {"limit": "instances", "instances": count, "busy": busy, "rate": rate(run)}
    return cause


def _spare_capacity(case: Case, model: str, run: Calls) -> Iterator[str]:
    """Name the next busiest step, since that would be the next limit."""
    others = {
        name: utilization(meanwhile)
        for name, calls in case.traffic.succeeded.items()
        if name != model
        and (meanwhile := pick(calls, calls.wall_ns >= run.wall_ns[0])).busy_ns.any()
    }
    if others:
        name = max(others, key=others.__getitem__)
        yield f"the next busiest step is `{name}`, at {wording.percent(others[name])}"
