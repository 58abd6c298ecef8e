"""Draws a heat map of latency over time. `static/heat-map.js` lets people select a region of it."""

import json
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from datetime import datetime
from xml.etree.ElementTree import Element

from ... import wording
from ...analysis.service.selection import Region
from ...render.html.elements import element
from ...tracing.schema import Document
from ..visit import duration_parameter, time_parameter

_SECOND_NS = 10**9
_TICK_SECS = (5, 10, 15, 30, *(60 * m for m in (1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720)))
_DAY_SECS = 86_400
_MAX_TICKS = 8
_TICK_MARGIN = 0.08  # A label that is nearer to an end than this would stick out.
_MAX_LATENCY_LABELS = 8
# The faintest cell must still show, since it may be the one outlier that someone is looking for.
_LEAST_OPACITY = 0.36


class HeatMap:
    """The drawing of one document of /debug/heatmap."""

    def __init__(self, document: Document) -> None:
        self._times: list[int] = document["time_edges_ns"]
        self._latencies: list[int] = document["latency_edges_ns"]
        self._counts: list[list[float]] = document["counts"]
        self._errors: list[float] = document["errors"]
        self._most = max(map(max, self._counts))

    def across(self, wall_ns: int) -> float:
        """Return how far across the map a time is, as a share of its width."""
        return (wall_ns - self._times[0]) / (self._times[-1] - self._times[0])

    def draw(self, marker_times_ns: Sequence[int], region: Region | None, url: str) -> Element:
        """Draw the map. A new selection leads to `url`, with the region's parameters added."""
        markers = [f"{self.across(ns):.2%}" for ns in marker_times_ns]
        plot = element(
            "svg.heat-plot",
            *(element("line.grid", x2="100%", y1=y, y2=y) for y, _ in self._latency_ticks()),
            element("g.cells", *self._cells()),
            *(element("line.marker", x1=x, x2=x, y2="100%") for x in markers),
            self._outline(region) if region else None,
            element("rect.heat-cursor", visibility="hidden"),
            tabindex=0,
            role="application",
            aria_label="Latency over time. Arrows move, Shift with arrows selects, Enter compares.",
            data_grid=json.dumps(self._for_script(url), separators=(",", ":")),
        )
        flags = (
            element("svg", element("circle", cy=10, r=9), element("text", str(number), y=14), x=x)
            for number, x in enumerate(markers, 1)
        )
        labels = (
            element("text", text, x="100%", dx=-8, y=y, dy=4) for y, text in self._latency_ticks()
        )
        has_errors = any(self._errors)
        return element(
            "div.heat",
            element("svg.heat-flags", *flags, aria_hidden="true") if markers else None,
            element("svg.heat-latencies", *labels, aria_hidden="true"),
            plot,
            element("span.heat-errors-label", "failed") if has_errors else None,
            element("svg.heat-errors", *self._error_bars(), aria_hidden="true")
            if has_errors
            else None,
            element("svg.heat-times", *self._time_labels(), aria_hidden="true"),
        )

    def legend(self) -> Element | None:
        if self._most <= 1:
            return None
        swatches = (
            element(
                "rect",
                x=f"{step * 20}%",
                width="20%",
                height="100%",
                fill_opacity=self._opacity(self._most ** (step / 4)),
            )
            for step in range(5)
        )
        scale = element("svg.cells", *swatches, aria_hidden="true")
        return element(
            "span.heat-legend", "1", scale, wording.counted(math.ceil(self._most), "request")
        )

    def _opacity(self, count: float) -> str:
        share = math.log(max(1, count)) / math.log(max(2, self._most))
        return f"{_LEAST_OPACITY + (1 - _LEAST_OPACITY) * share:.2f}"

    def _cells(self) -> Iterator[Element]:
        width, height = 1 / len(self._counts), 1 / len(self._counts[0])
        size = {"width": f"{width:.3%}", "height": f"{height:.3%}"}
        for column, counts in enumerate(self._counts):
            for row, count in enumerate(counts):
                if count:
                    x, y = f"{column * width:.3%}", f"{1 - (row + 1) * height:.3%}"
                    yield element("rect", x=x, y=y, **size, fill_opacity=self._opacity(count))

    def _error_bars(self) -> Iterator[Element]:
        width, most = 1 / len(self._errors), max(self._errors)
        for column, count in enumerate(self._errors):
            if count:
                height = max(0.2, count / most)
                x, y = f"{column * width:.3%}", f"{1 - height:.1%}"
                yield element("rect", x=x, y=y, width=f"{width:.3%}", height=f"{height:.1%}")

    def _down(self, duration_ns: int) -> float:
        """Return how far down the map a latency is, as a share of its height."""
        edges = self._latencies
        row = min(len(edges) - 2, max(0, bisect_right(edges, duration_ns) - 1))
        within = (duration_ns - edges[row]) / (edges[row + 1] - edges[row])
        return 1 - (row + within) / (len(edges) - 1)

    def _outline(self, region: Region) -> Element:
        left, right, top, bottom = (
            min(1, max(0, share))
            for share in (
                self.across(region.from_ns or self._times[0]),
                self.across(region.to_ns or self._times[-1]),
                self._down(region.max_duration_ns or self._latencies[-1]),
                self._down(region.min_duration_ns or self._latencies[0]),
            )
        )
        size = {"width": f"{max(0, right - left):.2%}", "height": f"{max(0, bottom - top):.2%}"}
        return element("rect.heat-selected", x=f"{left:.2%}", y=f"{top:.2%}", **size)

    def _latency_ticks(self) -> list[tuple[str, str]]:
        """Return the height and the label of some round latencies."""
        for digits in (("1", "2", "5"), ("1",)):
            ticks = [ns for ns in self._latencies if str(ns).rstrip("0") in digits]
            if len(ticks) <= _MAX_LATENCY_LABELS:
                break
        return [(f"{self._down(ns):.2%}", latency_label(ns)) for ns in ticks]

    def _time_labels(self) -> Iterator[Element]:
        first, last = self._times[0] // _SECOND_NS, self._times[-1] // _SECOND_NS
        least = (last - first) / _MAX_TICKS
        step = next((s for s in _TICK_SECS if s >= least), math.ceil(least / _DAY_SECS) * _DAY_SECS)
        offset = datetime.fromtimestamp(last).astimezone().utcoffset()
        # The ticks fall on round times of the local zone.
        start = first - (first + int(offset.total_seconds() if offset else 0)) % step
        for index, at in enumerate(range(start, last, step)):
            moment, across = datetime.fromtimestamp(at), self.across(at * _SECOND_NS)
            if _TICK_MARGIN < across < 1 - _TICK_MARGIN:
                time = f"{moment:%H:%M}" if step >= 60 else f"{moment:%H:%M:%S}"
                label = f"{moment:%b %d}" if time == "00:00" else time
                yield element("text.minor" if index % 2 else "text", label, x=f"{across:.2%}", y=16)

    def _for_script(self, url: str) -> Document:
        return {
            "url": url,
            "times": [[time_parameter(ns), wording.clock(ns)] for ns in self._times],
            "latencies": [[duration_parameter(ns), latency_label(ns)] for ns in self._latencies],
            "counts": [
                [round(count, 1) if count % 1 else int(count) for count in column]
                for column in self._counts
            ],
        }


def latency_label(ns: int) -> str:
    """Format an edge of the map. `wording.duration` would round neighbouring ones to the same."""
    return f"{ns / 1e6:g} ms" if ns < _SECOND_NS else f"{ns / 1e9:g} s"
