"""The graph of a model's steps and of the models that they call, with the load on each."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from xml.etree.ElementTree import Element

from .... import wording
from ....render.html.components import card
from ....render.html.graph import GraphEdge, GraphNode, draw_graph
from ....repository.config.conditions import conditions_of
from ....repository.config.pbtxt.parser import parse
from ....tracing.schema import Document
from ...visit import Visit

# A step whose instances are this busy limits throughput, whatever its share of the time.
_SATURATED = 0.85
_INPUTS = ""  # No model has this name, so it is free to be the key of the inputs' box.


def steps_card(visit: Visit, model: str, entry: Document | None, stats: Document) -> Element | None:
    groups = {group["key"]: group for group in stats["groups"]}
    names, edges = _wiring(entry.get("config", "") if entry else "")
    if not names:
        names = {model: model}
    # No config lists the models that a step calls from its code, so the history supplies them.
    keys = {name: key for key, name in names.items()} | {model: next(iter(names))}
    called = {name: name for name in groups if name not in keys}
    names, keys = names | called, keys | called
    edges += [
        GraphEdge(keys[caller], keys[name], ["calls"])
        for name, group in groups.items()
        for caller in group["callers"]
        if caller in keys and (name in called or caller != model)
    ]
    uses = Counter(names.values())
    if len(names) < 2:
        return None
    bottleneck = _bottleneck(groups)
    tone = "warning" if bottleneck and _is_saturated(groups[bottleneck]) else "info"
    nodes = [
        GraphNode(key, "inputs")
        if key == _INPUTS
        else GraphNode(
            key,
            name,
            _lines(groups.get(name), uses[name]),
            tone=tone if name == bottleneck else "plain",
            href=visit.model_url(name) if name != model else "",
            tag="bottleneck" if name == bottleneck else "",
        )
        for key, name in names.items()
    ]
    note = (
        "The bottleneck is a step whose instances are nearly always busy, or else the one with the "
        "largest share of the critical path."
    )
    return card(
        "Steps",
        draw_graph(nodes, edges, f"The steps of {model}"),
        id="steps",
        note=note if bottleneck else "",
    )


def _wiring(config: str) -> tuple[dict[str, str], list[GraphEdge]]:
    """Return the model of each box by the box's key, and the edges. Only an ensemble has any."""
    parsed = parse(config).config
    steps, conditions = parsed.ensemble_scheduling.step, conditions_of(parsed)
    # One model may be several steps, so a key is a position. No model's name has a slash.
    by_key = {f"/{position}": step for position, step in enumerate(steps)}
    makers = defaultdict(list)
    for key, step in by_key.items():
        for tensor in step.output_map.values():
            makers[tensor].append(key)
    tensors: dict[tuple[str, str], list[str]] = defaultdict(list)
    for key, step in by_key.items():
        reads = [(tensor, tensor) for tensor in sorted(set(step.input_map.values()))]
        if condition := conditions.get(step.model_name):
            reads.append((condition.tensor, f"if {condition}"))
        for tensor, label in reads:
            for maker in makers.get(tensor, [_INPUTS]):
                tensors[maker, key].append(label)
    names = {_INPUTS: ""} | {key: step.model_name for key, step in by_key.items()}
    return names if steps else {}, [GraphEdge(*ends, labels) for ends, labels in tensors.items()]


def _bottleneck(groups: Mapping[str, Document]) -> str:
    # A caller's instance is busy while it waits for its callee, so the critical path breaks a tie.
    def rank(name: str) -> tuple[bool, float]:
        return _is_saturated(groups[name]), groups[name]["critical_path_share"] or 0

    return max(groups, key=rank, default="")


def _is_saturated(group: Document) -> bool:
    return bool((group["busy"] or 0) >= _SATURATED)


def _lines(group: Document | None, uses: int) -> list[str]:
    if group is None:
        return ["no calls in the range"]
    lines = [f"p50 {wording.duration(group['p50_ns'])} · p99 {wording.duration(group['p99_ns'])}"]
    if group["queue_ns"] is not None and group["busy"] is not None:
        lines.append(
            f"queue {wording.duration(group['queue_ns'])} · {wording.percent(group['busy'])} busy"
        )
    if group["critical_path_share"] is not None:
        lines.append(f"{wording.percent(group['critical_path_share'])} of the critical path")
    if group["errors"]:
        lines.append(f"{wording.percent(group['errors'] / group['count'])} failed")
    return [f"its {uses} steps together:", *lines] if uses > 1 else lines
