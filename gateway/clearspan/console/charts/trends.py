"""Small charts of a figure over time. Each starts at zero, so that noise looks small."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from xml.etree.ElementTree import Element

from ... import wording
from ...render.html.elements import element
from ...tracing.occurrences import Burst
from ...tracing.schema import Document

_WIDTH, _HEIGHT = 100, 24
_BURST_BINS = 40


def count_trend(trend: Sequence[Document], name: str, tone: str) -> Element | None:
    """Draw the `count` or the `errors` of a group's trend as bars."""
    values = [stretch[name] for stretch in trend]
    return _bars(values, tone, f"Over time: {', '.join(map(str, values))}") if any(values) else None


def latency_trend(trend: Sequence[Document]) -> Element:
    """Draw the 99th percentile as a line, which is broken where there was no request."""
    values = [stretch["p99_ns"] for stretch in trend]
    step, scale = _WIDTH / len(values), (_HEIGHT - 4) / max([1, *values])
    lines = []
    for has_requests, run in groupby(enumerate(values), lambda pair: bool(pair[1])):
        corners = (
            f"{(index + side) * step:.1f},{_HEIGHT - 2 - ns * scale:.1f}"
            for index, ns in run
            for side in (0.2, 0.8)
        )
        lines += [element("polyline", points=" ".join(corners))] if has_requests else []
    known = list(filter(None, values)) or [0]
    summary = f"p99 went from {wording.duration(known[0])} to {wording.duration(known[-1])}"
    return _chart("info", summary, lines)


def burst_trend(bursts: Iterable[Burst], since_ns: int, until_ns: int, tone: str) -> Element:
    """Draw how often something happened. A long burst is spread over the bars that it overlaps."""
    values = [0.0] * _BURST_BINS
    for burst in bursts:
        first, last = (
            min(_BURST_BINS - 1, max(0, (ns - since_ns) * _BURST_BINS // (until_ns - since_ns + 1)))
            for ns in (burst.first_ns, burst.last_ns)
        )
        for index in range(first, last + 1):
            values[index] += burst.times / (last + 1 - first)
    return _bars(
        values, tone, f"Counts from {wording.clock(since_ns)} to {wording.clock(until_ns)}"
    )


def _bars(values: Sequence[float], tone: str, summary: str) -> Element:
    step, scale = _WIDTH / len(values), (_HEIGHT - 1) / (max(values) or 1)
    # One path holds all the bars, since a page may have hundreds of these charts.
    width = min(0.75 * step, 12)
    bars = (
        f"M{index * step:.1f} {_HEIGHT}v-{max(2, value * scale):.1f}h{width:.1f}V{_HEIGHT}z"
        for index, value in enumerate(values)
        if value
    )
    return _chart(tone, summary, [element("path", d="".join(bars))])


def _chart(tone: str, summary: str, marks: Iterable[Element]) -> Element:
    return element(
        f"svg.spark.{tone}",
        element("title", summary),
        *marks,
        viewBox=f"0 0 {_WIDTH} {_HEIGHT}",
        preserveAspectRatio="none",
        role="img",
    )
