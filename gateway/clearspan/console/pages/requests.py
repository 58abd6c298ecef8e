"""The list of requests, with its filters and its live tail."""

import math
from collections.abc import Sequence
from typing import get_args
from xml.etree.ElementTree import Element

from clearspan_engines.findings.catalogue import CATALOGUE

from ... import wording
from ...render.html.components import TableColumn, badge, card, empty, link, meter, moment, table
from ...render.html.elements import Content, element
from ...render.outline import PROTOCOL_NAMES
from ...tracing.records import Outcome
from ...tracing.schema import Document
from ..layout import field, hidden_fields
from ..parts import gap_notices, live, live_switch, no_traffic, page_title, request_link
from ..visit import RANGE_PARAMETERS, ParameterError, View, Visit

_PAGE_ROWS = 50
# The console applies `max` and `before` itself, to this many requests. The server has no index for
# a maximum duration, and it filters by start time, whereas paging goes by end time.
_SEARCHED_ROWS = 500
_TEXT_FILTERS = ("model", "status", "client", "code")
_DURATION_FIELD = {
    "placeholder": "such as 250ms",
    "pattern": r"\s*(\d+(\.\d+)? ?(us|ms|s|m|h|d|w))+\s*",
    "title": "A number with its unit, such as 250ms or 2s",
}
_KINDS = PROTOCOL_NAMES | {"internal": "call"}


def requests_page(visit: Visit) -> View:
    if visit.text("status") not in ("", *get_args(Outcome)):
        raise ParameterError(f"expected one of {', '.join(get_args(Outcome))}", "status")
    before_ns = _before_ns(visit)
    query = visit.range_query | {name: visit.text(name) for name in _TEXT_FILTERS}
    query["min_duration_ns"], max_ns = visit.duration_ns("min"), visit.duration_ns("max")
    if before_ns:
        query["until_ns"] = min(before_ns, visit.window.until_ns)
    limit = _SEARCHED_ROWS if before_ns or max_ns is not None else _PAGE_ROWS + 1
    document = visit.reader.get("traces", **query, limit=limit)
    searched = [t for t in document["traces"] if not before_ns or _end_ns(t) < before_ns]
    found = [trace for trace in searched if max_ns is None or trace["duration_ns"] <= max_ns]
    # The next page begins after the last request that this one has shown or passed over.
    last = searched[-1] if searched and len(document["traces"]) == limit else None
    last = found[_PAGE_ROWS - 1] if len(found) > _PAGE_ROWS else last
    content: list[Content] = list(gap_notices(document))
    if found:
        content.append(request_table(visit, found[:_PAGE_ROWS]))
    elif last:
        content.append(
            empty(f"None of these {len(searched):,} requests is that quick. Older ones may be.")
        )
    elif any(map(visit.text, (*_TEXT_FILTERS, "min", "max", "before"))):
        cleared = link(visit.url("/traces"), "Clear the filters")
        content.append(empty("No recorded request in this time range matches. ", cleared))
    else:
        content.append(no_traffic(visit))
    content.append(_paging(visit, last))
    can_follow = visit.reader.is_live and not visit.text("until")
    is_live = can_follow and visit.text("live") == "1"
    switch = live_switch(visit, is_on=is_live, before=None) if can_follow else None
    listing = card("Older requests" if before_ns else "Latest requests", *content, id="requests")
    filters = None if visit.part else _filter_form(visit)
    return View(
        "Requests",
        [page_title("Requests", switch), filters, live(visit, listing, 1, is_on=is_live)],
    )


def request_table(visit: Visit, traces: Sequence[Document]) -> Element:
    """List summaries of requests. Clients and servers get columns only if they tell rows apart."""
    longest_ns = max(1, *(trace["duration_ns"] for trace in traces))
    extras = ["client"] if any(trace.get("client") for trace in traces) else []
    extras += ["server"] if len({trace.get("server") for trace in traces}) > 1 else []
    columns = [
        TableColumn("Model"),
        TableColumn("Request", "tight"),
        TableColumn("Started", "tight"),
        TableColumn("Status", "tight"),
        TableColumn("Took", "tight"),
        *(TableColumn(name.capitalize()) for name in extras),
        TableColumn("Details"),
    ]
    rows = (
        [
            element(
                "a.name", trace["model"] or trace["route"], href=visit.request_url(trace["span_id"])
            ),
            request_link(visit, trace["span_id"]),
            moment(trace["start_ns"]),
            badge(trace["status"]),
            element(
                "span.share.took",
                # On a linear scale, one stream would leave all the other bars empty.
                meter(math.sqrt(max(0, trace["duration_ns"]) / longest_ns)),
                element("span", wording.duration(trace["duration_ns"])),
            ),
            *(trace.get(name) for name in extras),
            _details(trace),
        ]
        for trace in traces
    )
    return table(columns, rows)


def _details(trace: Document) -> Element:
    facts = [_KINDS.get(trace["kind"], trace["kind"]), trace["request_id"]]
    facts += [wording.counted(trace["responses"], "response")] if trace["responses"] > 1 else []
    codes = (element("code", code) for code in trace["codes"])
    return element("span.named", *codes, element("small", " · ".join(filter(None, facts))))


def _filter_form(visit: Visit) -> Element:
    models = [model["model"] for model in visit.reader.get("models")["models"]]
    statuses = (
        element("option", status or "any", value=status, selected=status == visit.text("status"))
        for status in ("", *get_args(Outcome))
    )
    return element(
        "form.card.filters",
        field("Model", "model", visit.text("model"), list="model-names", placeholder="any"),
        element("label.field", "Status", element("select", *statuses, name="status")),
        field("Client", "client", visit.text("client"), placeholder="any"),
        field("Finding", "code", visit.text("code"), list="codes", placeholder="any"),
        field("Took at least", "min", visit.text("min"), **_DURATION_FIELD),
        field("Took at most", "max", visit.text("max"), **_DURATION_FIELD),
        element("button.primary", "Filter"),
        *hidden_fields(visit, (*RANGE_PARAMETERS, "live")),
        element("datalist", *(element("option", value=name) for name in models), id="model-names"),
        element(
            "datalist", *(element("option", value=code) for code in sorted(CATALOGUE)), id="codes"
        ),
        aria_label="Filters",
    )


def _paging(visit: Visit, last: Document | None) -> Element | None:
    buttons = []
    if visit.text("before"):
        buttons.append(element("a.button", "Latest", href=visit.here(before=None)))
    if last:
        older = visit.here(before=_end_ns(last), live=None)
        buttons.append(element("a.button", "Older", href=older))
    return element("div.buttons", *buttons) if buttons else None


def _before_ns(visit: Visit) -> int:
    text = visit.text("before")
    if text and not (text.isascii() and text.isdigit() and len(text) < 20):
        raise ParameterError("expected the number that the Older button gives", "before")
    return int(text or 0)


def _end_ns(trace: Document) -> int:
    return int(trace["start_ns"] + trace["duration_ns"])
