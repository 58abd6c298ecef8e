"""The page of one request. render/html/request draws it, and this adds a comparison."""

from functools import partial
from statistics import median_low
from xml.etree.ElementTree import Element

from ...readers.base import Reader, ReadError
from ...render.html.components import card, link, notice
from ...render.html.elements import Content, element
from ...render.html.request.comparison import comparison
from ...render.html.request.facts import ReportLinks, RequestReport
from ...render.html.request.page import request_content, request_title
from ...render.outline import NON_REQUEST_KINDS
from ...tracing.schema import Document
from ..deferred import placeholder, secs_left, section_if_in_time
from ..layout import field, hidden_fields, refreshing
from ..recent_answers import RecentAnswers
from ..visit import RANGE_PARAMETERS, View, Visit

# The verdict is what people come for, so the page waits longer for it than for other sections.
_BASELINE_SECS = 1.05
_CANDIDATES = 40


def request_page(visit: Visit, id: str, baselines: RecentAnswers) -> View:
    trace = visit.reader.trace(id)
    # A baseline that was made while the request ran must not be shown once it has ended.
    subject, route = f"{trace['span_id']} {trace['status']}", f"surroundings/{trace['span_id']}"
    asked = baselines.latest(visit, subject, route, start_ns=trace["start_ns"])
    links = ReportLinks(visit.model_url, visit.request_url, visit.finding_url, visit.reader.flags)
    try:
        report = RequestReport(trace, asked.result(secs_left(visit, _BASELINE_SECS)), "", links)
    except ReadError as error:
        report = RequestReport(trace, None, str(error), links)
    except TimeoutError:
        if visit.part == "comparison":
            return View("Comparison", [placeholder(visit, "comparison", "Comparison")])
        return _before_baseline(visit, RequestReport(trace, None, "", links))
    compare = partial(_comparison_section, visit, report)
    content = request_content(
        report, section_if_in_time(visit, "comparison", "Comparison", compare)
    )
    return View(request_title(report), [element("div.sections", *content, id="request")])


def _before_baseline(visit: Visit, report: RequestReport) -> View:
    """Show what the trace alone tells. A failure has its cause, but slowness cannot be judged."""
    waiting = card("Why", element("p.busy", "Comparing it with the usual…"), id="why")
    content = request_content(report)
    if report.trace["status"] == "error":
        content.append(element("p.busy", "Looking at the other requests…"))
    else:
        content = [
            waiting if isinstance(c, Element) and c.get("id") == "why" else c for c in content
        ]
    region = element("div.sections", *content, id="request")
    return View(request_title(report), [refreshing(region, visit.here(part="request"), 0)])


def _comparison_section(visit: Visit, report: RequestReport) -> Element | None:
    chosen_id = visit.text("compare")
    try:
        if not (other_id := chosen_id or _typical_id(visit.reader, report)):
            return None
        other = visit.reader.trace(other_id)
    except ReadError as error:
        content = [notice("plain", "The request to compare with could not be read", str(error))]
    else:
        content = list(comparison(report, other, "other" if chosen_id else "typical"))
    note = "A typical request is one that succeeded in about the usual time."
    form = _compare_form(visit, report.trace["span_id"], chosen_id)
    return card("Comparison", *content, form, id="comparison", note="" if chosen_id else note)


def _typical_id(reader: Reader, report: RequestReport) -> str:
    """Choose a success from the baseline's time, whose duration is nearest to the usual."""
    trace, usual, change = report.trace, report.verdict["usual"], report.verdict["change"]
    if not trace["model"] or trace["kind"] in NON_REQUEST_KINDS or trace["status"] == "running":
        return ""
    if change:
        # A later success would share the slowdown that the comparison is meant to show.
        peers = _successes(reader, trace, change["at_ns"] - 1)
    else:
        peers = _successes(reader, trace, trace["start_ns"]) or _successes(reader, trace, None)
    if not peers:
        return (change and change["example_id"]) or ""
    usual_ns = usual["median_ns"] if usual else median_low(peer["duration_ns"] for peer in peers)
    return str(min(peers, key=lambda peer: abs(peer["duration_ns"] - usual_ns))["span_id"])


def _successes(reader: Reader, trace: Document, until_ns: int | None) -> list[Document]:
    query = {"model": trace["model"], "status": "ok", "until_ns": until_ns, "limit": _CANDIDATES}
    # The list also has the model's loads, and the requests in which it was only a step.
    return [
        other
        for other in reader.get("traces", **query)["traces"]
        if other["model"] == trace["model"]
        and other["kind"] not in NON_REQUEST_KINDS
        and other["span_id"] != trace["span_id"]
    ]


def _compare_form(visit: Visit, span_id: str, chosen_id: str) -> Element:
    typical: Content = None
    if chosen_id:
        typical = link(f"{visit.here(compare=None)}#comparison", "Use a typical request")
    return element(
        "form.compare-form",
        field("Compare with another request", "compare", chosen_id, placeholder="Any ID"),
        *hidden_fields(visit, RANGE_PARAMETERS),
        element("button", "Compare"),
        typical,
        action=f"/traces/{span_id}#comparison",
    )
