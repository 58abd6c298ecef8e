"""Draws an ensemble's steps as they ran, with the tensors that passed between them."""

from collections import defaultdict
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from .... import wording
from ....analysis.tree import SpanNode, input_bytes
from ....tracing.schema import Document
from ...outline import outcome_of
from ...skip_wording import skip_reason
from ..components import card
from ..graph import GraphEdge, GraphNode, draw_graph
from .facts import RequestReport
from .parts import left_out, step_figure

_OUTCOMES_WORST_FIRST = ("error", "flagged", "running", "cancelled", "ok")
_TAGS = {"error": "failed", "flagged": "flagged", "running": "running", "cancelled": "cancelled"}
_INPUTS = "inputs"
_MAX_GRAPHS = 8


def graph_section(report: RequestReport) -> Element | None:
    """Draw each ensemble once: a run that failed, if there is one, or else the first."""
    runs: dict[str, SpanNode] = {}
    ensembles = [step for step in report.root.steps() if _steps_of(step) or step.get("skipped")]
    for step in sorted(ensembles, key=lambda step: not step.error):
        runs.setdefault(step.name, step)
    if not (shown := list(runs.values())[:_MAX_GRAPHS]):
        return None
    return card(
        "Graph",
        *(step_figure(run, "", _draw_ensemble(report, run)) for run in shown),
        left_out(len(runs) - len(shown), "more ensemble"),
        id="graph",
        note="The steps that ran or were skipped, and the shapes that each was first given.",
    )


def _steps_of(node: SpanNode) -> list[SpanNode]:
    return [child for child in node.children if child.get("origin") == "step"]


def _draw_ensemble(report: RequestReport, ensemble: SpanNode) -> Element:
    """Draw one run of an ensemble, with a box for all the calls of each step."""
    calls: dict[str, list[SpanNode]] = defaultdict(list)
    for call in _steps_of(ensemble):
        calls[str(call.get("step.position"))].append(call)
    skips: dict[str, list[Document]] = defaultdict(list)
    for skip in ensemble.get("skipped", ()):
        skips[str(skip["position"])].append(skip)
    given = wording.size(input_bytes(ensemble.get("inputs", ())))
    nodes = [GraphNode(_INPUTS, "inputs", [given])]
    nodes += (_node(report, key, own, ensemble, skips.get(key, [])) for key, own in calls.items())
    nodes += (_skipped_node(report, key, own) for key, own in skips.items() if key not in calls)
    labels = _input_labels(calls)
    for source, target, label in dict.fromkeys(_gates(calls, skips)):
        labels[source, target].append(label)
    edges = [GraphEdge(*ends, tensors) for ends, tensors in labels.items()]
    return draw_graph(nodes, edges, f"The steps of {ensemble.name}")


def _input_labels(calls: dict[str, list[SpanNode]]) -> dict[tuple[str, str], list[str]]:
    """Link each step to its producers. `calls` has the steps in the order in which they began."""
    labels: dict[tuple[str, str], list[str]] = defaultdict(list)
    latest: dict[str | None, str] = {}
    for key, (call, *_) in calls.items():
        for tensor in call.get("inputs", ()):
            name = tensor.get("producer_tensor") or tensor["name"]
            source = latest.get(tensor.get("producer"), _INPUTS)
            labels[source, key].append(f"{name} {wording.shape(tensor['shape'])}")
        latest[call.name] = key
    return labels


def _gates(
    calls: dict[str, list[SpanNode]], skips: dict[str, list[Document]]
) -> Iterator[tuple[str, str, str]]:
    """Yield the ends and the label of an arrow for each tensor that decided whether a step ran."""
    gates = [
        (call.get("step.condition_positions", ()), key, f"if {condition}")
        for key, (call, *_) in calls.items()
        if (condition := call.get("step.condition"))
    ]
    for key, own in skips.items():
        for skip in own:
            is_unset = skip["reason"] == "unset"
            label = f"{skip['tensor']} unset" if is_unset else f"if {skip['condition']}"
            gates.append((skip["producer_positions"], key, label))
    for positions, key, label in gates:
        yield from ((str(source), key, label) for source in positions or [_INPUTS])


def _skipped_node(report: RequestReport, key: str, skips: list[Document]) -> GraphNode:
    name, reasons = skips[0]["model"], list(map(skip_reason, skips))
    return GraphNode(key, name, reasons, "skipped", report.links.model(name), "skipped")


def _node(
    report: RequestReport,
    key: str,
    calls: list[SpanNode],
    ensemble: SpanNode,
    skips: list[Document],
) -> GraphNode:
    outcomes = set(map(outcome_of, calls))
    outcome = next(outcome for outcome in _OUTCOMES_WORST_FIRST if outcome in outcomes)
    position = calls[0].get("step.position")
    folded = sum(f["count"] for f in ensemble.get("folded", ()) if f["position"] == position)
    count = len(calls) + folded
    lines = [f"{count:,} calls" if count > 1 else wording.duration(calls[0].duration_ns)]
    if skips:
        lines.append(f"skipped {wording.how_often(sum(skip['count'] for skip in skips))}")
    if outcome == "error":
        lines += [next((call.error for call in calls if call.error), "")]
    tone, tag = ("plain", "") if outcome == "ok" else (outcome, _TAGS[outcome])
    slowest_id = report.verdict["bottleneck"]["span_id"] if report.verdict["slow"] else None
    if not tag and any(n.span["span_id"] == slowest_id for call in calls for n in call.walk()):
        tone, tag = "warning", "bottleneck"
    return GraphNode(key, calls[0].name, lines, tone, report.links.model(calls[0].name), tag)
