"""Each stream's responses in order: the size of each, and the gap before it.

A long stream keeps only its first, last and unusual responses. On an axis of time those would be
squeezed into its two ends, so each gets a column instead, and each run that was not kept gets a
band at the height of its mean.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

from .... import wording
from ....analysis.tree import SpanNode
from ....tracing.schema import Document
from ..components import badge, card, figures
from ..elements import element
from .facts import RequestReport
from .parts import left_out, legend, percentage, step_figure

_MAX_STREAMS = 8
_LONGEST_RUN_SHARE = 0.3  # This leaves room for the band's label on a phone.
_MAX_PITCH, _BAR_SHARE = 0.1, 0.72
_MIN_HEIGHT = 0.03


class _StreamColumn(NamedTuple):
    """A bar of the charts: one response, or the mean of `unkept` responses that were dropped."""

    size: float
    gap_ns: float | None
    title: str
    tone: str = ""  # This is set for a response with a finding.
    unkept: int = 0


def streams_section(report: RequestReport) -> Element | None:
    streams = [step for step in report.root.steps() if len(step.events("response")) > 1]
    if not streams:
        return None
    shown = sorted(streams, key=lambda step: not step.events("finding"))[:_MAX_STREAMS]
    has_unkept = any(s.get("responses.count", 0) > len(s.events("response")) for s in shown)
    keys = {"work": "response"} | ({"unkept": "mean of those not kept"} if has_unkept else {})
    errors = {each["code"] for each in report.trace["findings"] if each["severity"] == "error"}
    return card(
        "Streams",
        *(_stream(step, errors) for step in streams if step in shown),
        left_out(len(streams) - len(shown), "more stream"),
        id="streams",
        note="Responses in the order in which they were sent. A step's row in the waterfall "
        "lists them.",
        aside=legend(**keys),
    )


def _stream(step: SpanNode, errors: set[str]) -> Element:
    """Draw one stream. `errors` has the codes that are errors, and not warnings."""
    responses = step.events("response")
    first, last = responses[0], responses[-1]
    columns = list(_columns(step, responses, errors))
    mean_gap_ns = (last["time_ns"] - first["time_ns"]) / max(1, _index(last) - _index(first))
    totals = {
        "Responses": f"{step.get('responses.count', 0):,}",
        "Total size": wording.size(step.get("responses.bytes", 0)),
        "First after": wording.duration(step.get("responses.first_ns", 0)),
        "Mean gap": wording.duration(mean_gap_ns),
        "Longest gap": wording.duration(step.get("responses.longest_gap_ns", 0)),
    }
    ends = [f"#{_index(event):,}" for event in (first, last)]
    charts = (
        _chart("Size", columns, [column.size for column in columns], wording.size, ends),
        _chart("Gap before it", columns, [c.gap_ns for c in columns], wording.duration, ends),
    )
    return step_figure(
        step, "", figures(totals), element("div.columns", *charts), _flags(responses, errors)
    )


def _index(response: Document) -> int:
    return int(response["attributes"]["index"])


def _tone(codes: list[str], errors: set[str]) -> str:
    return "error" if errors.intersection(codes) else "warning" if codes else ""


def _columns(
    step: SpanNode, responses: list[Document], errors: set[str]
) -> Iterator[_StreamColumn]:
    unkept_bytes = step.get("responses.bytes", 0) - sum(e["attributes"]["bytes"] for e in responses)
    mean_size = unkept_bytes / max(1, step.get("responses.count", 0) - len(responses))
    for before, event in zip([None, *responses], responses, strict=False):
        facts = event["attributes"]
        gap_ns = event["time_ns"] - before["time_ns"] if before else None
        if before and (missing := _index(event) - _index(before) - 1) > 0:
            mean_ns = (event["time_ns"] - before["time_ns"]) / (missing + 1)
            title = f"{missing:,} not kept, on average {wording.duration(mean_ns)} apart"
            yield _StreamColumn(mean_size, mean_ns, title, unkept=missing)
            gap_ns = None
        after = "" if gap_ns is None else f" after {wording.duration(gap_ns)}"
        said = [f"#{facts['index']:,}{after}", wording.tensors(facts["outputs"]), *facts["codes"]]
        title = " · ".join(filter(None, said))
        yield _StreamColumn(facts["bytes"], gap_ns, title, _tone(facts["codes"], errors))


def _chart(
    name: str,
    columns: list[_StreamColumn],
    values: Sequence[float | None],
    spell: Callable[[float], str],
    ends: list[str],
) -> Element:
    top = max(value or 0 for value in values)
    longest = max(columns, key=lambda column: column.unkept)
    band = _LONGEST_RUN_SHARE if longest.unkept else 0
    pitch = min(_MAX_PITCH, (1 - band) / (len(columns) - bool(band)))
    plot = element("svg.plot", role="img", aria_label=f"{name}, up to {spell(top)}")
    left = 0.0
    for column, value in zip(columns, values, strict=True):
        room = band if band and column is longest else pitch
        height = 0 if value is None else max(_MIN_HEIGHT, value / (top or 1))
        plot.append(_mark(column, left, room, height))
        if band and column is longest:
            middle = percentage(left + room / 2)
            plot.append(element("text", f"{column.unkept:,} more", x=middle, y="100%", dy=15))
        left += room
    plot.append(element("text.first", ends[0], x=0, y="100%", dy=15))
    plot.append(element("text.last", ends[1], x=percentage(left), y="100%", dy=15))
    heading = element("p.note", element("b", name), element("span", f"up to {spell(top)}"))
    return element("div.stream-chart", heading, plot)


def _mark(column: _StreamColumn, left: float, room: float, height: float) -> Element:
    width = room if column.unkept else _BAR_SHARE * room
    kind = "unkept" if column.unkept else f"mark.{column.tone or 'info'}"
    x, y = percentage(left + (room - width) / 2), percentage(1 - height)
    flag = element("circle", cx=percentage(left + room / 2), cy=-6, r=3)
    return element(
        f"g.{kind}",
        element("title", column.title),
        # This gives the whole column a tooltip, however low its bar is.
        element("rect.column", x=percentage(left), width=percentage(room), height="100%"),
        element("rect.value", x=x, y=y, width=percentage(width), height=percentage(height)),
        flag if column.tone else None,
    )


def _flags(responses: list[Document], errors: set[str]) -> Element | None:
    """Name the findings that the dots above the columns stand for."""
    indexes: dict[str, list[str]] = {}
    for event in responses:
        for code in event["attributes"]["codes"]:
            indexes.setdefault(code, []).append(f"#{_index(event):,}")
    flags = (
        element("p", badge(_tone([code], errors), code), f" at {', '.join(at)}")
        for code, at in indexes.items()
    )
    return element("div.stack", *flags) if indexes else None
