"""A request's page: its heading, and then each section that has something to show."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from ...outline import header_facts, more_matches_note, outcome_words, subject_words
from ..components import badge, link
from ..elements import Content, element
from .ensembles import graph_section
from .facts import RequestReport
from .flame import profile_section
from .futures import futures_section
from .logs import logs_section
from .neighbours import neighbours_section
from .parts import breakable, request_link
from .streams import streams_section
from .waterfall import waterfall_section
from .why import why_section

_SECTIONS = (
    why_section,
    waterfall_section,
    graph_section,
    streams_section,
    futures_section,
    logs_section,
    profile_section,
    neighbours_section,
)
_MIN_LISTED_SECTIONS = 4


def request_title(report: RequestReport) -> str:
    return f"{report.trace['model'] or report.trace['route']} {report.trace['span_id']}"


def request_content(report: RequestReport, last: Element | None = None) -> list[Content]:
    """Draw the whole page. `last` is a further section of the caller's own."""
    drawn = (*(draw(report) for draw in _SECTIONS), last)
    sections = [section for section in drawn if section is not None]
    links = (
        link(f"#{each.get('id')}", each.findtext("header/h2")) for each in sections if len(each)
    )
    contents = element("nav.contents", *links, aria_label="On this page")
    return [
        _heading(report),
        contents if len(sections) >= _MIN_LISTED_SECTIONS else None,
        *sections,
    ]


def _heading(report: RequestReport) -> Element:
    trace = report.trace
    noun, preposition = subject_words(trace)
    words: list[Content] = [noun]
    if model := trace["model"]:
        words += [f" {preposition} ", link(report.links.model(model), *breakable(model))]
    is_event = trace["kind"] == "event"
    words += [" was part of no request" if is_event else f" {' '.join(outcome_words(trace))}"]
    is_slow = report.verdict["slow"]
    facts = (element("div", element("dt", name), element("dd", v)) for name, v in _facts(report))
    return element(
        "header.title",
        element("h1", *words),
        None if is_slow and trace["status"] == "ok" else badge(trace["status"]),
        badge("warning", "slow") if is_slow else None,
        element("p", " · ".join([report.clock(trace["start_ns"]), *header_facts(trace)])),
        element("dl.identity", *facts),
        *_cautions(report),
    )


def _facts(report: RequestReport) -> Iterator[tuple[str, Content]]:
    trace = report.trace
    for name, key in (("Client", "client"), ("Server", "server"), ("Through", "caller")):
        if value := trace.get(key):
            yield name, value
    if report.request is not report.root:
        yield "Part of", request_link(report, report.root.span["span_id"])
    yield "Span ID", element("span.mono", trace["span_id"])
    yield "Trace ID", element("span.mono", trace["trace_id"])


def _cautions(report: RequestReport) -> Iterator[Element]:
    trace = report.trace
    if trace["more_matches"]:
        yield element("p", more_matches_note(trace))
    if trace["status"] == "running":
        again = report.links.request(trace["span_id"])
        reload = link(again, "Reload") if again else None
        yield element("p", "This page shows what it had done by then. ", reload)
