"""The life of each future: the tasks, threads, calls and senders that a model made."""

from xml.etree.ElementTree import Element

from .... import wording
from ....analysis.tree import SpanNode
from ....tracing.schema import Document
from ...details import abridged
from ...outline import title_of
from ..components import badge, card, prose
from ..elements import element
from .facts import RequestReport
from .lanes import TimeAxis, lane, lanes
from .parts import legend

_TONES = {"done": "ok", "failed": "error", "leaked": "error", "cancelled": "cancelled"}
_SHOWN_AT_EACH_END = 3


def futures_section(report: RequestReport) -> Element | None:
    futures = [(node, future) for node in report.root.walk() for future in node.futures()]
    if not futures:
        return None
    futures.sort(key=lambda pair: pair[1]["start_ns"])
    # A future can outlive its request.
    last_ns = max(future["end_ns"] or future["start_ns"] for _, future in futures)
    axis = TimeAxis(report.root.start_ns, max(report.root.end_ns, last_ns))
    rows: list[Element] = []
    remaining = iter(futures)
    for item in abridged(futures, lambda pair: pair[1]["state"] != "done", _SHOWN_AT_EACH_END):
        if isinstance(item, int):
            rows.append(_fold([next(remaining) for _ in range(item)], axis))
        else:
            rows.append(_row(*next(remaining), axis))
    return card(
        "Futures",
        lanes(axis, rows),
        id="futures",
        note="The tasks, threads, model calls and response senders that the models made.",
        aside=legend(work="open", queue="waiting to start"),
    )


def _fold(futures: list[tuple[SpanNode, Document]], axis: TimeAxis) -> Element:
    bars = [axis.bar("work", future["start_ns"], future["end_ns"]) for _, future in futures]
    return element(
        "details.repeats.ok",
        lane("summary", [f"{len(futures):,} more, all done"], "", bars),
        *(_row(step, future, axis) for step, future in futures),
    )


def _row(step: SpanNode, future: Document, axis: TimeAxis) -> Element:
    tone = _TONES.get(future["state"], "running")
    start_ns, end_ns = future["start_ns"], future["end_ns"] or axis.end_ns
    running = (
        event["time_ns"]
        for event in step.events("future")
        if (event["attributes"]["id"], event["attributes"]["state"]) == (future["id"], "running")
    )
    begun_ns = next(running, start_ns)
    wait = axis.bar("queue", start_ns, begun_ns) if begun_ns > start_ns else None
    bars = [wait, axis.bar("work", begun_ns, end_ns)]
    name = [
        element("span", *prose(wording.future(future))),
        badge(tone, future["state"] if future["end_ns"] else "still open"),
    ]
    origin = f"in {''.join(title_of(step))}"
    origin += f", made at {future['where']}" if "where" in future else ""
    origin += ", shared with its batch" if future.get("shared") else ""
    return element(
        f"div.future.{tone}",
        lane("div", name, wording.duration(end_ns - start_ns), bars),
        element("p.note", element("span", origin)),
        element("p.note.toned", element("span", future["detail"])) if "detail" in future else None,
    )
