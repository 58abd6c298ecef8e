"""The waterfall: a bar for each span, with the critical path drawn through them."""

from collections import defaultdict
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from .... import wording
from ....analysis.critical_path import critical_intervals
from ....analysis.tree import SpanNode
from ...details import details_of, notable_rows
from ...outline import outcome_of, queue_of, rows_below, title_of
from ..components import badge, card, link
from ..elements import Content, element
from .facts import RequestReport
from .lanes import TimeAxis, lane, lanes
from .parts import labelled, legend, step_name

_MIN_FOLDED_ROWS = 6
_LONG_NAME_CHARS = 28
_CRITICAL_HEIGHT, _RESPONSE_HEIGHT = 3, 7
_IN_OTHER_SECTIONS = ("log", "future", "profile")


def waterfall_section(report: RequestReport) -> Element | None:
    if report.trace["kind"] == "event" and not report.root.children:
        return None
    drawing = _WaterfallDrawing(report)
    keys = {"work": "working", "queue": "in the queue", "critical": "critical path"}
    if any(map(_stream_of, report.root.steps())):
        keys["response"] = "response"
    has_long_names = any(len(step.name) > _LONG_NAME_CHARS for step in report.root.steps())
    return card(
        "Waterfall",
        lanes(drawing.axis, list(drawing.rows(report.root, 0)), has_long_names=has_long_names),
        id="waterfall",
        note="The critical path is what the request was waiting for at each moment. "
        "Open a row to see what it did.",
        aside=legend(**keys),
    )


class _WaterfallDrawing:
    """Draws spans on one axis, each with its part of the critical path."""

    def __init__(self, report: RequestReport) -> None:
        self._report = report
        self.axis = TimeAxis(report.root.start_ns, max(node.end_ns for node in report.root.walk()))
        self._critical: dict[SpanNode, list[tuple[int, int]]] = defaultdict(list)
        for node, start_ns, end_ns in critical_intervals(report.request):
            is_stage = node.kind in ("queue", "execute")
            row = node.parent if is_stage and node.parent and node.parent.kind == "model" else node
            turns = self._critical[row]
            if turns and turns[-1][1] == start_ns:
                start_ns = turns.pop()[0]
            turns.append((start_ns, end_ns))

    def rows(self, node: SpanNode, depth: int) -> Iterator[Element]:
        """Yield a span's row and those below it. Unremarkable repeats share a row that opens."""
        yield self._row(node, depth)
        below = rows_below(node)
        notable = notable_rows(below)
        repeats = [child for child in below if child not in notable]
        for child in below:
            if child in notable or len(repeats) < _MIN_FOLDED_ROWS:
                yield from self.rows(child, depth + 1)
            elif child is repeats[0]:
                yield self._repeats(repeats, depth + 1)

    def _row(self, node: SpanNode, depth: int) -> Element:
        outcome = outcome_of(node)
        name = [element("span.span-name", *step_name(node))]
        name += [badge(outcome)] if outcome != "ok" else []
        marks = [*self._bars(node), *self._critical_marks(node)]
        is_open = (
            node.kind == "model"
            and node.get("responses.count", 0) <= 1
            and any(event["attributes"]["severity"] != "info" for event in node.events("finding"))
        )
        return element(
            f"details.span-row.{outcome}",
            lane("summary", name, wording.duration(node.duration_ns), marks, depth),
            labelled("span-details", self._details(node)),
            open=is_open,
        )

    def _repeats(self, repeats: list[SpanNode], depth: int) -> Element:
        names = ", ".join(dict.fromkeys(title_of(node)[0] for node in repeats))
        marks = [bar for node in repeats for bar in self._bars(node)]
        marks += (
            m for node in repeats for below in node.walk() for m in self._critical_marks(below)
        )
        return element(
            "details.repeats.ok",
            lane("summary", [f"{len(repeats):,} more of {names}"], "", marks, depth),
            *(row for node in repeats for row in self.rows(node, depth)),
        )

    def _bars(self, node: SpanNode) -> Iterator[Element]:
        begun_ns = node.start_ns
        if queue := queue_of(node):
            begun_ns = queue.end_ns
            yield self.axis.bar("queue", node.start_ns, begun_ns)
        if not queue or begun_ns < node.end_ns:
            yield self.axis.bar("work", begun_ns, node.end_ns)
        yield from (self.axis.line("response", ns, _RESPONSE_HEIGHT) for ns in _stream_of(node))

    def _critical_marks(self, node: SpanNode) -> list[Element]:
        return [
            self.axis.bar("critical", *turn, _CRITICAL_HEIGHT)
            for turn in self._critical.get(node, ())
        ]

    def _details(self, node: SpanNode) -> Iterator[tuple[str, list[Content]]]:
        report = self._report
        if node.kind == "model":
            digest = f" · hash {digest}" if (digest := node.get("model.hash")) else ""
            yield "model", [link(report.links.model(node.name), node.name), digest]
        elif node.kind == "request":
            yield "route", [node.name]
            if server := node.get("server"):
                yield "server", [server]
        start = f"starts at +{wording.duration(max(0, node.start_ns - self.axis.start_ns))}"
        if critical_ns := sum(end - begin for begin, end in self._critical.get(node, ())):
            start += f" · {wording.duration(critical_ns)} on the critical path"
        yield "span", [start]
        for label, text, tone in details_of(node, self.axis.start_ns, everything=True):
            if label not in _IN_OTHER_SECTIONS:
                yield label, [element(f"span.toned.{tone}" if tone else "span", text)]
        if node.error and not node.events("finding"):
            yield "ended", [node.error]


def _stream_of(node: SpanNode) -> list[int]:
    """List the times of a stream's responses, unless missing ones would look like a silence."""
    times = [event["time_ns"] for event in node.events("response")]
    return times if len(times) >= max(2, node.get("responses.count", 0)) else []
