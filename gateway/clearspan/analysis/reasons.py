"""Names the reason for a request's bottleneck, which decides the advice that `why` gives.

A stage says where the time went, and that is not always why. Above all, a busy instance may be busy
with the backlog of a restart, with its first call, with batches that shapes keep small, or with
slower code. More instances cure none of those.
"""

from typing import Literal

from ..tracing.schema import Document
from . import critical_path as stages
from .peers import MIN_EXCESS_NS
from .tree import SpanNode

Reason = Literal[
    "deploy",
    "large_input",
    "first_use",
    "load",
    "own_calls",
    "shapes",
    "restart",
    "sequence_slot",
    "sequence_order",
    "backpressure",
    "batching_delay",
]
_RECORDED: dict[str, Reason] = {
    stages.RESTART: "restart",
    stages.SEQUENCE_SLOT: "sequence_slot",
    stages.SEQUENCE_ORDER: "sequence_order",
    stages.BACKPRESSURE: "backpressure",
    stages.BATCHING: "batching_delay",
}
# A slower model lengthens these waits, so after a bad deploy they are only its symptoms.
_SYMPTOMS = (None, "load", "own_calls", "batching_delay", "sequence_order")
# A first call is to blame only if it took this many times as long as a later one.
_FIRST_USE_FACTOR = 3


def reason_for(
    verdict: Document, step: SpanNode | None, held_by: dict[str, int] | None
) -> Reason | None:
    """Give the reason for a verdict's bottleneck, which is in `step`, or None if none is known.

    `held_by` says what held the step's instance, if that was looked up.
    """
    part, change = verdict["bottleneck"], verdict["change"]
    if part is None:
        return None
    reason = _RECORDED.get(part["stage"])
    if step and part["stage"] == stages.BUSY:
        reason = _why_busy(step, held_by)
    elif step and stages.is_execution(part["stage"]) and _was_cold(verdict, step):
        reason = "first_use"
    is_deploy = change and change["kind"] == "deploy" and (change["slowed"] or verdict["slow"])
    if is_deploy and reason in _SYMPTOMS:
        return "deploy"
    if reason is None and verdict["large"] and part["stage"] not in stages.WAITS:
        is_slow_for_its_size = verdict["slow"] and verdict["usual"]["like_size"]
        return None if is_slow_for_its_size else "large_input"
    return reason


def _why_busy(step: SpanNode, held_by: dict[str, int] | None) -> Reason | None:
    queue, execute = step.stage("queue"), step.stage("execute")
    if queue is None:
        return None
    if queue.get("queue.instance_restart_ns", 0) > MIN_EXCESS_NS:
        return "restart"
    if held_by is None:
        return "load"
    busy_ns = queue.get("queue.busy_ns", queue.duration_ns)

    def is_mostly(trait: str) -> bool:
        return bool(2 * held_by.get(trait, 0) >= busy_ns)

    if is_mostly("restart_backlog"):
        return "restart"
    took_ns = execute.duration_ns if execute and not execute.is_running else busy_ns
    if is_mostly("first_use") and held_by.get("first_use", 0) > _FIRST_USE_FACTOR * took_ns:
        return "first_use"
    if is_mostly("other_shapes"):
        return "shapes"
    if is_mostly("own_calls"):
        return "own_calls"
    # If the instance was idle, another one would not have helped.
    return "load" if 4 * held_by.get("any", 0) >= busy_ns else None


def _was_cold(verdict: Document, step: SpanNode) -> bool:
    """Whether a step was its instance's first, and took far longer than the later ones do."""
    execute, change = step.stage("execute"), verdict["change"]
    if not (verdict["slow"] and execute and execute.get("execute.first_use")):
        return False
    now_ns = change and change["median_ns"]
    return not now_ns or verdict["duration_ns"] > _FIRST_USE_FACTOR * now_ns
