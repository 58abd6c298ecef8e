"""Draws a directed graph as SVG: boxes, with labelled arrows between them.

A graph flows from left to right, unless it is a long one that would fit the page better from top to
bottom. It is never scaled, so one that is too wide scrolls. graph_layout.py has the geometry.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import ceil, copysign
from typing import NamedTuple
from xml.etree.ElementTree import Element

from .elements import element
from .graph_layout import EdgeRoute, Extent, GraphLayout, LayerSlot, LayoutEdge, lay_out
from .svg_text import text_width, wrap

_PAGE_WIDTH = 1230
_MAX_SHORT_CHAIN = 4
_NAME_COLUMNS, _LINE_COLUMNS, _LABEL_COLUMNS = 24, 32, 24
_UPRIGHT_NAME_COLUMNS = 36
_MAX_LABELS = 4
# These font sizes are the ones in styles/graph.css.
_NAME_PX, _LINE_PX, _LABEL_PX = 13, 12, 11.5
_LINE_HEIGHT, _LABEL_HEIGHT = 17, 15
_PADDING_X, _PADDING_Y, _LABEL_OFFSET = 12, 8, 5
_MIN_BOX_WIDTH = 88
_ARROW = 7


@dataclass(frozen=True)
class GraphNode:
    """A box. Its `tag` is a short word, such as "bottleneck", that says what its tone means."""

    key: str
    name: str
    lines: Sequence[str] = ()
    tone: str = "plain"
    href: str = ""
    tag: str = ""


@dataclass(frozen=True)
class GraphEdge:
    """An arrow between the nodes with these keys."""

    source: str
    target: str
    labels: Sequence[str] = ()


class _BoxText(NamedTuple):
    name: list[str]
    lines: list[str]
    width: float
    height: float


def draw_graph(nodes: Sequence[GraphNode], edges: Sequence[GraphEdge], description: str) -> Element:
    """Draw a graph. An edge whose end is not among the nodes is left out."""
    frame = element("div.graph", tabindex=0, role="group", aria_label=description)
    if not nodes:
        return frame
    index = {node.key: position for position, node in enumerate(nodes)}
    edges = [edge for edge in edges if edge.source in index and edge.target in index]
    texts = [_box_text(node, _NAME_COLUMNS) for node in nodes]
    labels = [_label_lines(edge) for edge in edges]
    ends = [(index[edge.source], index[edge.target]) for edge in edges]

    layout, is_upright = _layout(texts, ends, labels, is_upright=False), False
    is_deep = len({box.layer for box in layout.boxes}) > _MAX_SHORT_CHAIN
    if is_deep and layout.size.along > _PAGE_WIDTH:
        # Wider boxes make a shorter column, so they are tried first.
        for columns in (_UPRIGHT_NAME_COLUMNS, _NAME_COLUMNS):
            wrapped = [_box_text(node, columns) for node in nodes]
            upright = _layout(wrapped, ends, labels, is_upright=True)
            if upright.size.across <= _PAGE_WIDTH:
                break
        if upright.size.across < layout.size.along:
            layout, texts, is_upright = upright, wrapped, True

    drawing = element("svg")
    for edge, (source, target), lines, route in zip(
        edges, ends, labels, layout.routes, strict=True
    ):
        title = f"{nodes[source].name} to {nodes[target].name}"
        title += f": {', '.join(edge.labels)}" if edge.labels else ""
        drawing.append(_edge(title, lines, route, is_upright))
    # The keyboard visits the boxes in the order of the flow.
    boxes = zip(nodes, texts, layout.boxes, strict=True)
    for node, text, slot in sorted(boxes, key=lambda box: (box[2].layer, box[2].axis)):
        drawing.append(_box(node, text, slot, is_upright))
    width, height = _turned(*layout.size, is_upright)
    drawing.attrib |= {"width": str(ceil(width)), "height": str(ceil(height))}
    frame.append(drawing)
    return frame


def _turned(one: float, other: float, is_upright: bool) -> tuple[float, float]:
    """Convert (along, across) to (x, y), or back."""
    one, other = round(one, 1), round(other, 1)
    return (other, one) if is_upright else (one, other)


def _box_text(node: GraphNode, name_columns: int) -> _BoxText:
    name = wrap(node.name, name_columns)
    lines = [part for line in node.lines for part in wrap(line, _LINE_COLUMNS)]
    widest = max(
        *(text_width(part, _NAME_PX, monospace=True) for part in name),
        *(text_width(part, _LINE_PX) for part in (*lines, node.tag.upper())),
    )
    height = _LINE_HEIGHT * (len(name) + len(lines) + bool(node.tag)) + 2 * _PADDING_Y
    return _BoxText(name, lines, max(_MIN_BOX_WIDTH, ceil(widest) + 2 * _PADDING_X), height)


def _label_lines(edge: GraphEdge) -> list[str]:
    labels = list(edge.labels)
    if len(labels) > _MAX_LABELS:
        labels[_MAX_LABELS - 1 :] = [f"and {len(labels) - _MAX_LABELS + 1:,} more"]
    return [part for label in labels for part in wrap(label, _LABEL_COLUMNS)]


def _layout(
    texts: list[_BoxText], ends: list[tuple[int, int]], labels: list[list[str]], *, is_upright: bool
) -> GraphLayout:
    def label_extent(lines: list[str]) -> Extent:
        width = max((text_width(line, _LABEL_PX, monospace=True) for line in lines), default=0)
        along, across = _turned(width, _LABEL_HEIGHT * len(lines), is_upright)
        return Extent(along, across + _LABEL_OFFSET if lines else 0)

    sizes = [Extent(*_turned(text.width, text.height, is_upright)) for text in texts]
    edges = [LayoutEdge(*end, label_extent(lines)) for end, lines in zip(ends, labels, strict=True)]
    return lay_out(sizes, edges, labels_before=not is_upright)


def _box(node: GraphNode, text: _BoxText, slot: LayerSlot, is_upright: bool) -> Element:
    x, y = _turned(slot.start, slot.axis - slot.before, is_upright)
    width, height = _turned(slot.length, slot.before + slot.after, is_upright)
    rows = [("node-name", part) for part in text.name] + [("", line) for line in text.lines]
    rows += [("node-tag", node.tag)] if node.tag else []
    baseline = y + (height - text.height) / 2 + _PADDING_Y + _NAME_PX
    return element(
        f"{'a' if node.href else 'g'}.node.{node.tone}",
        element("title", node.name),
        element("rect", x=x, y=y, width=width, height=height, rx=7),
        *(
            element(f"text.{kind}", row, x=x + _PADDING_X, y=round(baseline + n * _LINE_HEIGHT))
            for n, (kind, row) in enumerate(rows)
        ),
        href=node.href or None,
    )


def _edge(title: str, lines: list[str], route: EdgeRoute, is_upright: bool) -> Element:
    def point(along: float, across: float) -> str:
        return "{},{}".format(*_turned(along, across, is_upright))

    *points, (tip, axis) = route.points
    base = tip - copysign(_ARROW, tip - points[-1][0])
    path = [f"M{point(*points[0])}"]
    turn = points.pop()[0] + _ARROW if len(points) == 2 else None
    for (along, across), end in pairwise([*points, (base, axis)]):
        middle = turn or (along + end[0]) / 2
        path.append(f"C{point(middle, across)} {point(middle, end[1])} {point(*end)}")
    arrow = (point(tip, axis), point(base, axis - _ARROW / 2), point(base, axis + _ARROW / 2))

    slot, height = route.label, _LABEL_HEIGHT * len(lines)
    if is_upright:
        x, top = slot.axis + _LABEL_OFFSET, slot.start + (slot.length - height) / 2
    else:
        x, top = slot.start + slot.length / 2, slot.axis - slot.before + _LABEL_OFFSET / 2
    return element(
        "g.edge",
        element("title", title),
        element("path", d=" ".join(path)),
        element("polygon", points=" ".join(arrow)),
        *(
            element("text", line, x=round(x), y=round(top + _LABEL_PX + n * _LABEL_HEIGHT))
            for n, line in enumerate(lines)
        ),
        text_anchor="start" if is_upright else "middle",
    )
