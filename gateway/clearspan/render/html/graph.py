"""Draws an ensemble's steps as they ran, with the tensors that passed between them."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from xml.etree.ElementTree import Element

from ... import wording
from ...analysis.tree import SpanNode, input_bytes
from ..outline import outcome_of
from .elements import element

_BOX_WIDTH, _BOX_HEIGHT = 150, 46
_COLUMN_GAP, _ROW_GAP, _MARGIN = 130, 34, 8
_NAME_CHARS, _LABEL_CHARS = 17, 19
_OUTCOMES_WORST_FIRST = ("error", "flagged", "running", "cancelled", "ok")


@dataclass(eq=False)
class _GraphBox:
    """The box for all the calls of one step. The request's inputs have a box with no calls."""

    name: str
    calls: list[SpanNode] = field(default_factory=list)
    # This maps each box that feeds this one to the labels of its tensors.
    sources: dict["_GraphBox", list[str]] = field(default_factory=dict)
    column: int = 0
    row: int = 0

    @property
    def corner(self) -> tuple[int, int]:
        x, y = self.column * (_BOX_WIDTH + _COLUMN_GAP), self.row * (_BOX_HEIGHT + _ROW_GAP)
        return x + _MARGIN, y + _MARGIN


def ensemble_steps(node: SpanNode) -> list[SpanNode]:
    return [child for child in node.children if child.get("origin") == "step"]


def draw_graph(ensemble: SpanNode) -> Element:
    """Draw one run of an ensemble as SVG, with data flowing from left to right."""
    boxes = _boxes(ensemble)
    _place(boxes)
    width = max(box.corner[0] for box in boxes) + _BOX_WIDTH + _MARGIN
    height = max(box.corner[1] for box in boxes) + _BOX_HEIGHT + _MARGIN
    return element(
        "svg.graph",
        *(_edge(source, box) for box in boxes for source in box.sources),
        *(_draw_box(box, ensemble) for box in boxes),
        viewBox=f"0 0 {width} {height}",
        width=width,
        role="img",
    )


def _boxes(ensemble: SpanNode) -> list[_GraphBox]:
    """Make the boxes in the order in which they first ran, so each follows those that feed it."""
    request = _GraphBox("inputs")
    boxes: dict[int, _GraphBox] = {}
    for call in ensemble_steps(ensemble):
        position = call.get("step.position")
        if position not in boxes:
            box = _GraphBox(call.name)
            for tensor in call.get("inputs", ()):
                name = tensor.get("producer_tensor") or tensor["name"]
                earlier = [b for b in boxes.values() if b.name == tensor.get("producer")]
                label = f"{name} {wording.shape(tensor['shape'])}"
                box.sources.setdefault(earlier[-1] if earlier else request, []).append(label)
            boxes[position] = box
        boxes[position].calls.append(call)
    return [request, *boxes.values()]


def _place(boxes: list[_GraphBox]) -> None:
    """Give each box its column and row."""
    taken: dict[int, set[int]] = defaultdict(set)  # These are the rows in use in each column.
    for box in boxes[1:]:
        box.column = 1 + max((source.column for source in box.sources), default=0)
    for box in boxes[1:]:
        # An edge that skips a column runs along its source's row, so that row is kept clear.
        crossing = {s.row for b in boxes for s in b.sources if s.column < box.column < b.column}
        box.row = min(set(range(2 * len(boxes))) - taken[box.column] - crossing)
        taken[box.column].add(box.row)


def _edge(source: _GraphBox, target: _GraphBox) -> Element:
    x1, y1 = source.corner[0] + _BOX_WIDTH, source.corner[1] + _BOX_HEIGHT // 2
    x2, y2 = target.corner[0], target.corner[1] + _BOX_HEIGHT // 2
    turn, middle = x2 - _COLUMN_GAP, x2 - _COLUMN_GAP // 2
    tensors = target.sources[source]
    label = _truncate(tensors[0] if len(tensors) == 1 else f"{len(tensors)} tensors", _LABEL_CHARS)
    return element(
        "g.edge",
        element("title", ", ".join(tensors)),
        element("path", d=f"M{x1},{y1} H{turn} C{middle},{y1} {middle},{y2} {x2 - 6},{y2}"),
        element("polygon", points=f"{x2},{y2} {x2 - 7},{y2 - 4} {x2 - 7},{y2 + 4}"),
        element("text", label, x=middle, y=(y1 + y2) // 2 - 6),
    )


def _draw_box(box: _GraphBox, ensemble: SpanNode) -> Element:
    x, y = box.corner
    outcomes = Counter(map(outcome_of, box.calls))
    outcome = next((outcome for outcome in _OUTCOMES_WORST_FIRST if outcomes[outcome]), "plain")
    return element(
        f"g.box.{outcome}",
        element("title", box.name),
        element("rect", x=x, y=y, width=_BOX_WIDTH, height=_BOX_HEIGHT, rx=6),
        element("text.name", _truncate(box.name, _NAME_CHARS), x=x + _BOX_WIDTH // 2, y=y + 20),
        element("text", _caption(box, ensemble), x=x + _BOX_WIDTH // 2, y=y + 36),
    )


def _caption(box: _GraphBox, ensemble: SpanNode) -> str:
    if not box.calls:
        return wording.size(input_bytes(ensemble.get("inputs", ())))
    if error := next((call.error for call in box.calls if call.error), ""):
        return _truncate(error, _LABEL_CHARS + 3)
    position = box.calls[0].get("step.position")
    folded = sum(f["count"] for f in ensemble.get("folded", ()) if f["position"] == position)
    count = len(box.calls) + folded
    return f"{count:,} calls" if count > 1 else wording.duration(box.calls[0].duration_ns)


def _truncate(text: str, chars: int) -> str:
    return text if len(text) <= chars else f"{text[: chars - 1]}…"
