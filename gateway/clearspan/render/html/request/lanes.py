"""Rows of bars on one axis of time, as the waterfall and the futures have."""

import math
from collections.abc import Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

from .... import wording
from ..elements import Content, element
from .parts import percentage

_MAX_TICKS = 5
# A tick's label beyond these would run off the end of a wide axis, and of a narrow one.
_LAST_TICK_SHARE, _LAST_NARROW_TICK_SHARE = 0.94, 0.86
_TRACK_HEIGHT, _BAR_HEIGHT = 22, 14
_MIN_BAR_SHARE = 0.0005
_MAX_INDENT = 8
_SECOND_NS = 10**9
_ROUND_SECONDS = (30, 60, 120, 300, 600, 1800, 3600)


class TimeAxis(NamedTuple):
    """A stretch of time that is drawn across the whole width of a lane."""

    start_ns: int
    end_ns: int

    def share(self, at_ns: int) -> float:
        return min(1, max(0, (at_ns - self.start_ns) / max(1, self.end_ns - self.start_ns)))

    def ticks(self) -> range:
        """List round times since the start."""
        total_ns = self.end_ns - self.start_ns
        least_ns = max(10_000, total_ns / _MAX_TICKS)
        decade_ns = 10 ** math.floor(math.log10(least_ns))
        steps = [factor * decade_ns for factor in (1, 2, 5, 10)]
        if 20 < least_ns / _SECOND_NS <= _ROUND_SECONDS[-1]:
            steps = [seconds * _SECOND_NS for seconds in _ROUND_SECONDS]
        return range(0, max(1, total_ns), next(step for step in steps if step >= least_ns))

    def bar(self, kind: str, start_ns: int, end_ns: int, height: int = _BAR_HEIGHT) -> Element:
        left = self.share(start_ns)
        # A browser draws nothing, not even an outline, for a rectangle of no width.
        width = max(_MIN_BAR_SHARE, self.share(end_ns) - left)
        y = (_TRACK_HEIGHT - height) / 2
        return element(
            f"rect.{kind}", x=percentage(left), y=y, width=percentage(width), height=height
        )

    def line(self, kind: str, at_ns: int, length: int | str = "100%") -> Element:
        x = percentage(self.share(at_ns))
        return element(f"line.{kind}", x1=x, x2=x, y1=0, y2=length)


def lanes(axis: TimeAxis, rows: Sequence[Content], *, has_long_names: bool = False) -> Element:
    """Put rows under a ruler, and over its grid."""
    ruler = element("svg.ruler", aria_hidden="true")
    for ns in axis.ticks():
        if (share := axis.share(axis.start_ns + ns)) < _LAST_TICK_SHARE:
            text = wording.duration(ns) if ns else "0"
            label = element("text", text, x=percentage(share), dx=4, y=13)
            tag = "g" if share < _LAST_NARROW_TICK_SHARE else "g.wide-only"
            ruler.append(element(tag, axis.line("rule", axis.start_ns + ns), label))
    return element("div.lanes.long-names" if has_long_names else "div.lanes", ruler, *rows)


def lane(
    tag: str, name: Sequence[Content], took: str, marks: Sequence[Content], depth: int = 0
) -> Element:
    """Make a row: a name, a time, and the marks that an axis made."""
    guides = (element("i.guide") for _ in range(min(depth, _MAX_INDENT)))
    return element(
        f"{tag}.lane",
        element("span.lane-title", *guides, element("span.lane-name", *name)),
        element("span.lane-time", took),
        element("svg.track", *marks, height=_TRACK_HEIGHT, aria_hidden="true"),
    )
