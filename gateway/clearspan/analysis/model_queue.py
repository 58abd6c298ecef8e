"""Puts the stages of a step that waited in its model's own queue back in their true order.

Such a model begins a call, puts it in a queue, and resumes it later. The step's `queue` span covers
all of its waiting as if that had come first, and `execute` the rest. The model's own spans keep
their true times, so they overlap both. The critical path must count no time twice, and so it works
on these stand-ins:

    recorded:  [ queue                      ][ execute                   ]
    true:      [ queue ][ execute ][ queue, in the model ][ execute      ]
"""

from typing import Any

from .tree import SpanNode

_IS_MODEL_QUEUE = "queue.in_model"


def stages_in_true_order(step: SpanNode) -> list[SpanNode]:
    """Return stand-ins for a step's children, or none if it never waited in its model's queue."""
    queue = step.stage("queue") if step.kind == "model" else None
    if queue is None or not (recorded := queue.get("queue.model_queue_waits")):
        return []
    waits = [(wait["start_ns"], wait["end_ns"] or step.end_ns) for wait in recorded]
    execute = step.stage("execute")
    work = [child for child in step.children if child not in (queue, execute)]
    work += execute.children if execute else []

    taken_ns = min(queue.end_ns - sum(end - start for start, end in waits), waits[0][0])
    resumed_ns = max(queue.start_ns, taken_ns)
    stages = [_stand_in(queue, queue.start_ns, resumed_ns, [])]
    for start_ns, end_ns in waits:
        before = {"span.kind": "execute", "execute.interrupted": True}
        stages.append(_stand_in(queue, resumed_ns, start_ns, work, before))
        stages.append(_stand_in(queue, start_ns, end_ns, [], {_IS_MODEL_QUEUE: True}))
        resumed_ns = end_ns
    if execute:
        stages.append(_stand_in(execute, resumed_ns, execute.end_ns, work))
    return stages


def is_model_queue(node: SpanNode) -> bool:
    """Whether a span is a wait in the model's own queue: a stand-in, or vLLM's span for it.

    A model's code may name any span `queue`, so the name alone does not make it a wait.
    """
    if node.kind == "inner" and node.name == "queue" and node.parent:
        return bool(node.parent.span["attributes"].get("gen_ai.provider.name") == "vllm")
    return bool(node.get(_IS_MODEL_QUEUE))


def _stand_in(
    like: SpanNode,
    start_ns: int,
    end_ns: int,
    children: list[SpanNode],
    attributes: dict[str, Any] | None = None,
) -> SpanNode:
    added = {f"clearspan.{name}": value for name, value in (attributes or {}).items()}
    span = like.span | {"start_ns": start_ns, "attributes": like.span["attributes"] | added}
    return SpanNode(span, max(start_ns, end_ns), like.parent, children, like.depth)
