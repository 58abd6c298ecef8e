"""Draws a stream: a mark for each response, placed by its time and as tall as its size."""

from itertools import pairwise
from xml.etree.ElementTree import Element

from ... import wording
from ...analysis.tree import SpanNode
from ...tracing.schema import Document
from .elements import element

_WIDTH, _HEIGHT = 1000, 74
_LEFT, _RIGHT, _TOP, _BASE = 64, 990, 10, 54


def draw_timeline(step: SpanNode, root: SpanNode) -> Element:
    responses = step.events("response")
    largest = max(1, *(event["attributes"]["bytes"] for event in responses))

    def x(event: Document) -> float:
        share: float = (event["time_ns"] - root.start_ns) / max(1, root.duration_ns)
        return round(_LEFT + min(1, max(0, share)) * (_RIGHT - _LEFT), 1)

    parts = [
        element("line.axis", x1=_LEFT, x2=_RIGHT, y1=_BASE, y2=_BASE),
        element("text.end", wording.size(largest), x=_LEFT - 10, y=_TOP + 4),
        element("text", "0", x=_LEFT, y=_HEIGHT - 4),
        element("text.end", wording.duration(root.duration_ns), x=_RIGHT, y=_HEIGHT - 4),
    ]
    for before, after in pairwise(responses):
        if (missing := after["attributes"]["index"] - before["attributes"]["index"] - 1) > 0:
            parts.append(_dropped_responses(missing, x(before), x(after)))
    for event in responses:
        facts = event["attributes"]
        y = round(_BASE - (_BASE - _TOP) * facts["bytes"] / largest, 1)
        at = wording.duration(event["time_ns"] - root.start_ns)
        title = [f"#{facts['index']} at {at}", wording.tensors(facts["outputs"]), *facts["codes"]]
        parts.append(
            element(
                f"g.mark.{'error' if facts['codes'] else 'ok'}",
                element("title", " · ".join(filter(None, title))),
                element("line", x1=x(event), x2=x(event), y1=_BASE, y2=y),
                element("circle", cx=x(event), cy=y, r=2.5),
            )
        )
    return element("svg.timeline", *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img")


def _dropped_responses(count: int, left: float, right: float) -> Element:
    label = f"{count:,} more, not kept"
    has_room = right - left > 7 * len(label)
    caption = element("text", label, x=(left + right) / 2, y=(_TOP + _BASE) // 2 + 4)
    return element(
        "g.unkept",
        element("title", label),
        element("rect", x=left, y=_TOP, width=round(right - left, 1), height=_BASE - _TOP),
        caption if has_room else None,
    )
