"""The findings, grouped by code, with their counts over time."""

from collections.abc import Iterator, Sequence
from time import time_ns
from xml.etree.ElementTree import Element

from clearspan_engines.findings.catalogue import CATALOGUE
from clearspan_engines.findings.finding import clip

from ... import wording
from ...analysis.finding_groups import FindingGroup, finding_groups, findings_between, models_of
from ...analysis.service.window import Window
from ...render.history_wording import period
from ...render.html.components import (
    TableColumn,
    badge,
    card,
    figures,
    link,
    moment,
    notice,
    prose,
    sentence,
    table,
)
from ...render.html.elements import Content, element, preformatted
from ...tracing.schema import Document
from ..charts.trends import burst_trend, count_trend
from ..deferred import empty_section
from ..layout import refreshing
from ..parts import gap_notices, page_title, request_link, what_to_do
from ..visit import View, Visit, time_parameter
from .requests import request_table

_CAUSES_IN_LIST = 3
_MAX_CAUSES = 100
_LISTED_CHARS = 400
_EXAMPLES = 10
_LEAST_SPAN_NS = 60 * 10**9


def findings_page(visit: Visit) -> View:
    document = visit.reader.get("findings", bursts=True)
    code, model = visit.text("code"), visit.text("model")
    matching = [
        entry
        for entry in document["findings"]
        if code in ("", entry["code"]) and model in ("", *models_of(entry))
    ]
    entries = findings_between(matching, *visit.window)
    content: list[Content] = [_title(visit, code, model), *gap_notices(document)]
    span = _span_of(visit, entries)
    content += (_group_card(visit, group, span) for group in finding_groups(entries))
    if not entries:
        content.append(_nothing(visit, code))
    if earlier := len(matching) - len(entries):
        count = wording.counted(earlier, "other cause")
        oldest = time_parameter(min(entry["first_ns"] for entry in matching))
        wider = link(visit.here(since=oldest, until=None), "Widen the range")
        content.append(element("p.faint", f"Outside this time range: {count}. ", wider))
    if code:
        content.append(_examples(visit, code, model))
    elif visit.reader.is_live and not model:
        # Few servers have any of these, and finding out is slow, so the browser asks afterwards.
        listed = {entry["code"] for entry in entries}
        waiting = refreshing(empty_section("earlier"), visit.here(part="earlier"), 0)
        content.append(_from_history(visit, listed) if visit.part else waiting)
    return View(code or "Findings", content)


def _title(visit: Visit, code: str, model: str) -> Element:
    if not (code or model):
        return page_title(
            "Findings", below="Every fault, grouped by its code and then by its cause."
        )
    only = " and ".join(
        filter(None, [code and f"the code `{code}`", model and f"the model `{model}`"])
    )
    everything = link(visit.url("/findings"), "Show all findings")
    return page_title("Findings", below=element("span", *prose(f"Only for {only}. "), everything))


def _nothing(visit: Visit, code: str) -> Element:
    if code and code not in CATALOGUE:
        return notice("plain", "No finding has that code", "`clearspan explain` lists the codes.")
    meaning = CATALOGUE[code].explanation if code else "A fault appears here as soon as it occurs."
    since = " since the server started" if visit.reader.is_live else ""
    return notice("plain", f"There is no finding in this time range{since}", meaning)


def _span_of(visit: Visit, entries: Sequence[Document]) -> Window:
    """Choose the one time axis that all the charts share."""
    bursts = [burst for entry in entries for burst in entry["bursts"]]
    # On a running server it reaches the present, which shows whether a fault has stopped.
    end_ns = time_ns() if visit.reader.is_live else max((b.last_ns for b in bursts), default=0)
    last_ns = min(visit.window.until_ns, end_ns)
    first_ns = max(visit.window.since_ns, min((burst.first_ns for burst in bursts), default=0))
    return Window(min(first_ns, last_ns - _LEAST_SPAN_NS), last_ns)


def _group_card(visit: Visit, group: FindingGroup, span: Window) -> Element:
    is_whole = bool(visit.text("code"))
    known = CATALOGUE.get(group.code)  # A newer server may have codes that this console lacks.
    url = visit.here(code=group.code)
    shown = group.entries[: _MAX_CAUSES if is_whole else _CAUSES_IN_LIST]
    bursts = (burst for entry in group.entries for burst in entry["bursts"])
    ends = (element("span", wording.clock(ns)) for ns in span)
    seen: dict[str, Content] = {
        "In the range": f"{_about(group.entries)}{group.total:,}",
        "First seen": moment(min(entry["first_ns"] for entry in group.entries)),
        "Last seen": moment(max(entry["last_ns"] for entry in group.entries)),
    }
    more = len(group.entries) - len(shown)
    return element(
        "section.card.finding-group",
        element(
            "div.finding-head",
            element(
                "div.stack",
                element("h2", link("" if is_whole else url, group.code), badge(group.severity)),
                element("p", *prose(known.summary)) if known else None,
                element("p.note", *prose(known.explanation)) if known else None,
            ),
            element(
                "div.stack",
                figures(seen),
                element("div.finding-trend", burst_trend(bursts, *span, group.severity), *ends),
            ),
        ),
        element("ul.attention", *(_cause(visit, entry, is_whole) for entry in shown)),
        element("p", link("" if is_whole else url, wording.counted(more, "more cause")))
        if more
        else None,
    )


def _cause(visit: Visit, entry: Document, is_whole: bool) -> Element:
    message = entry["message"] if is_whole else clip(entry["message"], _LISTED_CHARS)
    facts = element("p.note.facts", *(element("span", *fact) for fact in _facts(visit, entry)))
    item = element("li", element("p", *sentence(message)), facts)
    if is_whole and entry.get("source"):
        item.append(preformatted(entry["source"].strip()))
    if entry["hint"]:
        item.append(what_to_do(entry["hint"]))
    if is_whole and entry.get("traceback"):
        item.append(
            element("details", element("summary", "Traceback"), preformatted(entry["traceback"]))
        )
    return item


def _about(entries: Sequence[Document]) -> str:
    return "about " if any(entry["is_estimate"] for entry in entries) else ""


def _facts(visit: Visit, entry: Document) -> Iterator[list[Content]]:
    yield [_about([entry]), wording.how_often(entry["count"])]
    yield ["seen ", period(entry["first_ns"], entry["last_ns"])]
    if entry["context"].get("muted"):
        yield ["muted"]
    if model := entry["context"].get("model"):
        yield ["in ", link(visit.model_url(str(model)), str(model))]
    if where := entry["context"].get("where"):
        yield [element("span.mono", str(where))]
    if len(entry.get("servers", ())) > 1:
        yield [f"on {len(entry['servers'])} servers"]
    if entry["span_id"]:
        yield ["latest example ", request_link(visit, entry["span_id"])]


def _examples(visit: Visit, code: str, model: str) -> Element | None:
    query = {"code": code, "model": model}
    traces = visit.reader.get("traces", **query, **visit.range_query, limit=_EXAMPLES)["traces"]
    everything = link(visit.url("/traces", **query), "All its requests")
    return (
        card("Examples", request_table(visit, traces), id="examples", aside=everything)
        if traces
        else None
    )


def _from_history(visit: Visit, listed: set[str]) -> Element:
    """List the codes that only the history has, since a server forgets its counts when it stops."""
    groups = visit.reader.get("stats", by="code", **visit.range_query)["groups"]
    rows = [
        [
            link(visit.finding_url(group["key"]), group["key"]),
            f"{group['count']:,}",
            count_trend(group["trend"], "count", "plain"),
        ]
        for group in groups
        if group["key"] in CATALOGUE and group["key"] not in listed
    ]
    columns = [TableColumn("Code"), TableColumn("Requests", "number"), TableColumn("Over time")]
    if not rows:
        return empty_section("earlier")
    note = "The history counted these in this range. Each code leads to its stored requests."
    return card("From before a restart", table(columns, rows), id="earlier", note=note)
