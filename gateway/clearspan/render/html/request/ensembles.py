"""Draws an ensemble's steps as they ran, with the tensors that passed between them."""

from collections import defaultdict
from xml.etree.ElementTree import Element

from .... import wording
from ....analysis.tree import SpanNode, input_bytes
from ...outline import outcome_of
from ..graph import GraphEdge, GraphNode, draw_graph

_OUTCOMES_WORST_FIRST = ("error", "flagged", "running", "cancelled", "ok")
_TAGS = {"error": "failed", "flagged": "flagged", "running": "running", "cancelled": "cancelled"}
_INPUTS = "inputs"


def ensemble_steps(node: SpanNode) -> list[SpanNode]:
    return [child for child in node.children if child.get("origin") == "step"]


def draw_ensemble(ensemble: SpanNode, bottleneck_id: str = "") -> Element:
    """Draw one run of an ensemble, with a box for all the calls of each step."""
    calls: dict[str, list[SpanNode]] = defaultdict(list)
    for call in ensemble_steps(ensemble):
        calls[str(call.get("step.position"))].append(call)
    given = wording.size(input_bytes(ensemble.get("inputs", ())))
    nodes = [GraphNode(_INPUTS, "inputs", [given])]
    nodes += (_node(key, own, ensemble, bottleneck_id) for key, own in calls.items())
    return draw_graph(nodes, _edges(calls), f"The steps of {ensemble.name}")


def _edges(calls: dict[str, list[SpanNode]]) -> list[GraphEdge]:
    """Link each step to its producers. `calls` has the steps in the order in which they began."""
    labels: dict[tuple[str, str], list[str]] = defaultdict(list)
    latest: dict[str | None, str] = {}
    for key, (call, *_) in calls.items():
        for tensor in call.get("inputs", ()):
            name = tensor.get("producer_tensor") or tensor["name"]
            source = latest.get(tensor.get("producer"), _INPUTS)
            labels[source, key].append(f"{name} {wording.shape(tensor['shape'])}")
        latest[call.name] = key
    return [GraphEdge(*ends, tensors) for ends, tensors in labels.items()]


def _node(key: str, calls: list[SpanNode], ensemble: SpanNode, bottleneck_id: str) -> GraphNode:
    outcomes = set(map(outcome_of, calls))
    outcome = next(outcome for outcome in _OUTCOMES_WORST_FIRST if outcome in outcomes)
    position = calls[0].get("step.position")
    folded = sum(f["count"] for f in ensemble.get("folded", ()) if f["position"] == position)
    count = len(calls) + folded
    lines = [f"{count:,} calls" if count > 1 else wording.duration(calls[0].duration_ns)]
    if outcome == "error":
        lines += [next((call.error for call in calls if call.error), "")]
    if outcome != "ok":
        return GraphNode(key, calls[0].name, lines, outcome, tag=_TAGS[outcome])
    if any(node.span["span_id"] == bottleneck_id for call in calls for node in call.walk()):
        return GraphNode(key, calls[0].name, lines, "warning", tag="bottleneck")
    return GraphNode(key, calls[0].name, lines)
