"""Names the reason for a request's bottleneck, which decides the advice that `why` gives.

A stage says where the time went, and that is not always why. Above all, a busy instance may be busy
with the backlog of a restart, with its first call, with batches that shapes keep small, or with
slower code. More instances cure none of those.

A deploy, a restart or a first call is blamed only if it accounts for a fair share of the time that
this request lost. That it happened is not enough.
"""

import math
from typing import Literal

from ..tracing.schema import Document
from . import critical_path as stages
from .tree import ODD_SIZE_FACTOR, SpanNode, input_bytes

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
    "model_queue",
    "long_output",
    "long_prompt_ahead",
    "slots_busy",
    "preempted",
    "prefix_not_kept",
    "prefix_differs",
    "cold_start",
]
_RECORDED: dict[str, Reason] = {
    stages.RESTART: "restart",
    stages.SEQUENCE_SLOT: "sequence_slot",
    stages.SEQUENCE_ORDER: "sequence_order",
    stages.BACKPRESSURE: "backpressure",
    stages.BATCHING: "batching_delay",
    stages.MODEL_QUEUE: "model_queue",
    stages.COLD_START: "cold_start",
}
# A slower model lengthens these waits, so after a bad deploy they are only its symptoms.
_SYMPTOMS = (
    None,
    "load",
    "own_calls",
    "batching_delay",
    "sequence_order",
    "model_queue",
    "slots_busy",
)
_SYMPTOM_STAGES = (stages.BUSY, stages.BATCHING, stages.SEQUENCE_ORDER, stages.MODEL_QUEUE)
_FAIR_SHARE = 1 / 3
# A request within this factor of the usual time has lost too little for a deploy to explain.
_NOISE_FACTOR = 1.2
# A first call is to blame only if it took this many times as long as a later one.
_FIRST_USE_FACTOR = 3


def reason_for(
    verdict: Document, request: SpanNode, step: SpanNode | None, held_by: dict[str, int] | None
) -> Reason | None:
    """Give the reason for a verdict's bottleneck, which is in `step`, or None if none is known.

    `held_by` says what held the step's instance, if that was looked up.
    """
    part = verdict["bottleneck"]
    if part is None:
        return None
    reason = _RECORDED.get(part["stage"])
    if cause := _cause_in_engine(verdict):
        reason = cause
    elif step and part["stage"] == stages.BUSY:
        reason = _why_busy(verdict, step, held_by)
    elif step and stages.is_execution(part["stage"]) and _was_cold(verdict, step):
        reason = "first_use"
    if reason in _SYMPTOMS and _is_due_to_deploy(verdict, request):
        return "deploy"
    if reason is None and _size_explains(verdict) and part["stage"] not in stages.WAITS:
        tokens = verdict["tokens"]
        is_output = tokens and tokens["long_output"] and part["stage"] != stages.PREFILL
        return "long_output" if is_output else "large_input"
    return reason


def _cause_in_engine(verdict: Document) -> Reason | None:
    """Return the cause that cost the bottleneck most, if that is in a language model's engine."""
    tokens, part = verdict["tokens"], verdict["bottleneck"]
    if not (tokens and tokens["span_id"] == part["span_id"]):
        return None
    stage = stages.PREFILL if part["stage"] == stages.POOL else part["stage"]
    costs = {cause["cause"]: cause["stages"].get(stage, 0) for cause in tokens["causes"]}
    return max(costs, key=lambda cause: costs[cause]) if any(costs.values()) else None


def is_judged_by_tokens(verdict: Document) -> bool:
    """Whether the usual time that a request is compared with allows for its tokens."""
    return bool(verdict["tokens"] and verdict["tokens"]["usual"])


def _size_explains(verdict: Document) -> bool:
    """Whether a request is large, and is not known to be slow for its size."""
    if not verdict["large"]:
        return False
    return not (verdict["slow"] and (verdict["usual"]["like_size"] or is_judged_by_tokens(verdict)))


def _is_due_to_deploy(verdict: Document, request: SpanNode) -> bool:
    change = verdict["change"]
    if not (change and change["kind"] == "deploy" and (change["slowed"] or verdict["slow"])):
        return False
    took_ns, usual_ns = verdict["duration_ns"], verdict["expected_ns"]
    if took_ns <= _NOISE_FACTOR * usual_ns:
        return False
    return bool(_deploy_cost_ns(verdict, request) >= _FAIR_SHARE * (took_ns - usual_ns))


def _deploy_cost_ns(verdict: Document, request: SpanNode) -> float:
    """Estimate what a deploy added to a request: in its models' work, and in queues behind them."""
    steps = _steps_affected(verdict["change"], request)
    affected = {step.name for step in steps}
    # A model that calls a slower one holds its own instance for longer, so its queue grows too.
    held_up = {node.name for step in steps for node in step.ancestry() if node.kind == "model"}
    # A remote step's time includes the remote queue, unless that server's trace is known.
    queues = _SYMPTOM_STAGES if _size_explains(verdict) else (*_SYMPTOM_STAGES, stages.REMOTE)
    queue_ns = work_ns = usual_work_ns = 0
    for part in verdict["critical_path"]:
        usual_ns = part["usual_ns"] or 0
        if part["model"] in held_up and part["stage"] in queues:
            queue_ns += max(0, part["ns"] - usual_ns)
        elif part["model"] in affected and part["stage"] not in stages.WAITS:
            work_ns, usual_work_ns = work_ns + part["ns"], usual_work_ns + usual_ns
    return queue_ns + min(max(0, work_ns - usual_work_ns), _most_added_ns(verdict, usual_work_ns))


def _steps_affected(change: Document, request: SpanNode) -> list[SpanNode]:
    """List the steps that a deploy slowed or, if it is too early to tell, may have slowed."""
    slowed = change["slowed"]
    names = {slowed["model"]} if slowed else {m["via"] or m["model"] for m in change["models"]}
    steps = []
    for step in request.steps():
        if step.name in names:
            # A slowed model's time leaves out its local calls, but includes a remote's steps.
            steps += [step] if slowed and not step.is_remote else [step, *step.steps()]
    return steps


def _most_added_ns(verdict: Document, usual_work_ns: int) -> float:
    """Bound the work that a deploy added to a request by what it added to the others."""
    change = verdict["change"]
    if not (slowed := change["slowed"]):
        return 0 if _size_explains(verdict) else math.inf
    added_ns = slowed["after_ns"] - slowed["before_ns"]
    # The deploy may have been judged on smaller requests, to which it added less.
    scaled_ns = added_ns * usual_work_ns / slowed["before_ns"] if slowed["before_ns"] else 0
    # The deploy may be the worst of several, whose costs add up.
    overall_ns = change["median_ns"] - verdict["usual"]["median_ns"]
    return float(max(added_ns, scaled_ns, overall_ns))


def _why_busy(verdict: Document, step: SpanNode, held_by: dict[str, int] | None) -> Reason | None:
    queue, execute = step.stage("queue"), step.stage("execute")
    if queue is None:
        return None
    restart_ns = queue.get("queue.instance_restart_ns", 0)
    busy_ns = queue.get("queue.busy_ns", queue.duration_ns - restart_ns)
    backlog_ns = held_by.get("restart_backlog", 0) if held_by else 0
    if restart_ns + backlog_ns > _FAIR_SHARE * (restart_ns + busy_ns):
        return "restart"
    if held_by is None:
        return "load"

    def is_mostly(trait: str) -> bool:
        return bool(2 * held_by.get(trait, 0) >= busy_ns)

    took_ns = execute.duration_ns if execute and not execute.is_running else busy_ns
    warm_ns = took_ns * _size_ratio(verdict["bottleneck_step"]["ahead"][:1], step.get("inputs", ()))
    if is_mostly("first_use") and held_by.get("first_use", 0) > _FIRST_USE_FACTOR * warm_ns:
        return "first_use"
    if is_mostly("other_shapes"):
        return "shapes"
    if is_mostly("own_calls"):
        return "own_calls"
    # If the instance was idle, another one would not have helped.
    return "load" if 4 * held_by.get("any", 0) >= busy_ns else None


def _was_cold(verdict: Document, step: SpanNode) -> bool:
    """Whether a step was its instance's first, and took far longer than its size explains."""
    execute, change = step.stage("execute"), verdict["change"]
    if not (verdict["slow"] and execute and execute.get("execute.first_use")):
        return False
    call, part = verdict["bottleneck_step"], verdict["bottleneck"]
    if (usual := call["usual"]) and not is_judged_by_tokens(verdict):
        ratio = _size_ratio([call, *call["batch"]["mates"]], usual["inputs"])
        if 0 < ODD_SIZE_FACTOR * usual["responses"] < call["responses"]:
            ratio = max(ratio, call["responses"] / usual["responses"])
        if ratio > 1 and part["ns"] <= _FIRST_USE_FACTOR * ratio * (part["usual_ns"] or 0):
            return False
    now_ns = change and change["median_ns"]
    return not now_ns or verdict["duration_ns"] > _FIRST_USE_FACTOR * now_ns


def _size_ratio(calls: list[Document], usual_inputs: list[Document]) -> float:
    """Say how many times the usual input the largest call has, or 1 if it does not stand out."""
    largest = max((input_bytes(call["inputs"]) for call in calls), default=0)
    ratio = largest / max(1, input_bytes(usual_inputs))
    return ratio if ratio > ODD_SIZE_FACTOR else 1
