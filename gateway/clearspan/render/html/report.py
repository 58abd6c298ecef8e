"""Builds the page of `trace --html`: findings, a waterfall, ensemble graphs and timelines."""

from collections.abc import Iterator
from datetime import UTC, datetime
from xml.etree.ElementTree import Element, tostring

from ... import wording
from ...analysis.tree import SpanNode, tree_of
from ...tracing.schema import Document
from ..details import Detail, details_of, stream_summary
from ..outline import finding_notes, finding_of, header_facts, outcome_of, rows_below, title_of
from .elements import element, preformatted
from .request.ensembles import draw_ensemble, ensemble_steps
from .stylesheet import shared_css
from .timeline import draw_timeline

_CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_MAX_FIGURES = 12
_MAX_INDENT = 12


def render_html(trace: Document) -> str:
    root = tree_of(trace)
    style = element("style")
    style.text = shared_css()
    head = element(
        "head",
        element("meta", charset="utf-8"),
        element("meta", http_equiv="Content-Security-Policy", content=_CONTENT_SECURITY_POLICY),
        element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        element("title", f"{trace['model']} {trace['span_id']} · clearspan"),
        style,
    )
    sections = {
        "findings": [_finding(finding) for finding in trace["findings"]],
        "waterfall": _waterfall(root),
        "ensembles": _graphs(root),
        "streams": _timelines(root),
    }
    body = element(
        "body",
        _header(trace),
        *(
            element("section", element("h2", name.capitalize()), *content, id=name)
            for name, content in sections.items()
            if content
        ),
    )
    page = tostring(element("html", head, body, lang="en"), encoding="unicode", method="html")
    return f"<!doctype html>\n{page}\n"


def _header(trace: Document) -> Element:
    # Whoever opens the page may be in another zone, on another day.
    started = datetime.fromtimestamp(trace["start_ns"] // 10**9, UTC)
    ids = f"span {trace['span_id']} · trace {trace['trace_id']}"
    return element(
        "header",
        element(
            "h1",
            trace["model"] or trace["route"],
            element(f"span.badge.{trace['status']}", trace["status"]),
            element("span.took", wording.duration(trace["duration_ns"])),
        ),
        element("p", " · ".join([f"{started:%Y-%m-%d %H:%M:%S} UTC", *header_facts(trace), ids])),
    )


def _finding(document: Document) -> Element:
    finding = finding_of(document)
    where = str(finding.context.get("where", ""))
    traceback = element("details", element("summary", "Traceback"), preformatted(finding.traceback))
    return element(
        f"article.{finding.severity}",
        element("h3", element("code", f"{finding.severity}[{finding.code}]"), finding.message),
        element("p.where", where) if where else None,
        preformatted(finding.source.strip()) if finding.source else None,
        *(element("p", element("b", "note"), note) for note in finding_notes(finding)),
        element("p", element("b", "help"), finding.hint) if finding.hint else None,
        traceback if finding.traceback else None,
    )


def _waterfall(root: SpanNode) -> list[Element]:
    total_ns = max(1, max(node.end_ns for node in root.walk()) - root.start_ns)
    ticks = (element("span", wording.duration(total_ns * n / 4) if n else "0") for n in range(5))
    legend = "The pale part of a bar is time in the queue. Open a row for what it did."
    return [
        element("div.scale", *ticks),
        *_rows(root, root.start_ns, total_ns, 0),
        element("p.legend", legend),
    ]


def _rows(node: SpanNode, origin_ns: int, total_ns: int, depth: int) -> Iterator[Element]:
    def bar(kind: str, start_ns: int, end_ns: int) -> Element:
        left = 100 * max(0, start_ns - origin_ns) / total_ns
        width = 100 * (end_ns - start_ns) / total_ns
        return element(f"i.{kind}", style=f"left:{left:.2f}%;width:{width:.2f}%")

    queue = node.stage("queue")
    begun_ns = queue.end_ns if queue else node.start_ns
    name, suffix = title_of(node)
    indent = f"padding-left:{min(depth, _MAX_INDENT)}em"
    summary = element(
        "summary",
        element("span.name", name, element("small", suffix), style=indent),
        element("span.time", wording.duration(node.duration_ns)),
        element(
            "span.track",
            bar("queue", node.start_ns, begun_ns) if queue else None,
            bar("work", begun_ns, node.end_ns),
        ),
    )
    details = details_of(node, origin_ns, everything=True) or [Detail("span", node.name)]
    facts = [
        part
        for label, text, tone in details
        for part in (element("dt", label), element(f"dd.{tone}", text))
    ]
    row = element(f"details.row.{outcome_of(node)}", summary, element("dl", *facts))
    if node.events("finding") and node.kind == "model" and node.get("responses.count", 0) <= 1:
        row.set("open", "")
    yield row
    for child in rows_below(node):
        yield from _rows(child, origin_ns, total_ns, depth + 1)


def _graphs(root: SpanNode) -> list[Element]:
    """Draw each ensemble once: a run that failed, if there is one, or else the first."""
    ensembles: dict[str, SpanNode] = {}
    for step in sorted(filter(ensemble_steps, root.steps()), key=lambda step: not step.error):
        ensembles.setdefault(step.name, step)
    return [
        element("figure", element("figcaption", element("b", name)), draw_ensemble(step))
        for name, step in list(ensembles.items())[:_MAX_FIGURES]
    ]


def _timelines(root: SpanNode) -> list[Element]:
    streams = [step for step in root.steps() if len(step.events("response")) > 1]
    return [
        element(
            "figure",
            element("figcaption", element("b", step.name), stream_summary(step)),
            draw_timeline(step, root),
        )
        for step in streams[:_MAX_FIGURES]
    ]
