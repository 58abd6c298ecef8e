"""Draws an ensemble's steps as they ran, with the tensors that passed between them."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from xml.etree.ElementTree import Element

from ...analysis.tree import Node, input_bytes
from .. import wording
from ..outline import tone_of
from .elements import element

_BOX_WIDTH, _BOX_HEIGHT = 150, 46
_COLUMN_GAP, _ROW_GAP, _MARGIN = 130, 34, 8
_NAME_CHARS, _LABEL_CHARS = 17, 19
_TONES_WORST_FIRST = ("error", "flagged", "running", "cancelled", "ok")


@dataclass(eq=False)
class _Box:
    """All the calls of one step. The request's own inputs have a box with none."""

    name: str
    calls: list[Node] = field(default_factory=list)
    feeds: dict["_Box", list[str]] = field(default_factory=dict)  # tensors, by where they are from
    column: int = 0
    row: int = 0

    @property
    def corner(self) -> tuple[int, int]:
        x, y = self.column * (_BOX_WIDTH + _COLUMN_GAP), self.row * (_BOX_HEIGHT + _ROW_GAP)
        return x + _MARGIN, y + _MARGIN


def ensemble_steps(node: Node) -> list[Node]:
    return [child for child in node.children if child.get("origin") == "step"]


def draw_graph(ensemble: Node) -> Element:
    boxes = _boxes(ensemble)
    _place(boxes)
    width = max(box.corner[0] for box in boxes) + _BOX_WIDTH + _MARGIN
    height = max(box.corner[1] for box in boxes) + _BOX_HEIGHT + _MARGIN
    return element(
        "svg.graph",
        *(_edge(source, box) for box in boxes for source in box.feeds),
        *(_draw_box(box, ensemble) for box in boxes),
        viewBox=f"0 0 {width} {height}",
        width=width,
        role="img",
    )


def _boxes(ensemble: Node) -> list[_Box]:
    """In the order in which they first ran, which puts each after those that feed it."""
    request = _Box("inputs")
    boxes: dict[int, _Box] = {}
    for call in ensemble_steps(ensemble):
        position = call.get("step.position")
        if position not in boxes:
            box = _Box(call.name)
            for tensor in call.get("inputs", ()):
                name = tensor.get("producer_tensor") or tensor["name"]
                earlier = [b for b in boxes.values() if b.name == tensor.get("producer")]
                label = f"{name} {wording.shape(tensor['shape'])}"
                box.feeds.setdefault(earlier[-1] if earlier else request, []).append(label)
            boxes[position] = box
        boxes[position].calls.append(call)
    return [request, *boxes.values()]


def _place(boxes: list[_Box]) -> None:
    taken: dict[int, set[int]] = defaultdict(set)  # rows, by column
    for box in boxes[1:]:
        box.column = 1 + max((source.column for source in box.feeds), default=0)
    for box in boxes[1:]:
        # An edge that skips a column runs along its source's row, so that row is kept clear.
        crossing = {s.row for b in boxes for s in b.feeds if s.column < box.column < b.column}
        box.row = min(set(range(2 * len(boxes))) - taken[box.column] - crossing)
        taken[box.column].add(box.row)


def _edge(source: _Box, target: _Box) -> Element:
    x1, y1 = source.corner[0] + _BOX_WIDTH, source.corner[1] + _BOX_HEIGHT // 2
    x2, y2 = target.corner[0], target.corner[1] + _BOX_HEIGHT // 2
    turn, middle = x2 - _COLUMN_GAP, x2 - _COLUMN_GAP // 2
    tensors = target.feeds[source]
    label = _cut(tensors[0] if len(tensors) == 1 else f"{len(tensors)} tensors", _LABEL_CHARS)
    return element(
        "g.edge",
        element("title", ", ".join(tensors)),
        element("path", d=f"M{x1},{y1} H{turn} C{middle},{y1} {middle},{y2} {x2 - 6},{y2}"),
        element("polygon", points=f"{x2},{y2} {x2 - 7},{y2 - 4} {x2 - 7},{y2 + 4}"),
        element("text", label, x=middle, y=(y1 + y2) // 2 - 6),
    )


def _draw_box(box: _Box, ensemble: Node) -> Element:
    x, y = box.corner
    tones = Counter(map(tone_of, box.calls))
    tone = next((tone for tone in _TONES_WORST_FIRST if tones[tone]), "plain")
    return element(
        f"g.box.{tone}",
        element("title", box.name),
        element("rect", x=x, y=y, width=_BOX_WIDTH, height=_BOX_HEIGHT, rx=6),
        element("text.name", _cut(box.name, _NAME_CHARS), x=x + _BOX_WIDTH // 2, y=y + 20),
        element("text", _caption(box, ensemble), x=x + _BOX_WIDTH // 2, y=y + 36),
    )


def _caption(box: _Box, ensemble: Node) -> str:
    if not box.calls:
        return wording.size(input_bytes(ensemble.get("inputs", ())))
    if error := next((call.error for call in box.calls if call.error), ""):
        return _cut(error, _LABEL_CHARS + 3)
    position = box.calls[0].get("step.position")
    folded = sum(f["count"] for f in ensemble.get("folded", ()) if f["position"] == position)
    count = len(box.calls) + folded
    return f"{count:,} calls" if count > 1 else wording.duration(box.calls[0].duration_ns)


def _cut(text: str, chars: int) -> str:
    return text if len(text) <= chars else f"{text[: chars - 1]}…"
