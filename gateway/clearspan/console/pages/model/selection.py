"""The section for a selected region: what its requests share, where their time went, and a list."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

from .... import wording
from ....analysis.service.selection import Region
from ....render.html.components import (
    TableColumn,
    badge,
    card,
    empty,
    link,
    moment,
    prose,
    share_with_meter,
    table,
)
from ....render.html.elements import Content, element
from ....tracing.schema import Document
from ...charts.heat_map import latency_label
from ...parts import NOT_NAMED, gap_notices, request_link, stage_cell
from ...visit import Visit
from .latency import selection_url

# Each of these is followed by a value.
_SUBJECTS = {
    "client": "Client",
    "server": "Server",
    "code": "Error",
    "input": "Input `{name}` is",
    "version": "`{name}` version",
    "instance": "Instance",
    "batch_size": "`{name}` in a batch of",
    "calls": "Calls to `{name}`:",
    "responses": "Responses of `{name}`:",
    "input_tokens": "Input tokens of `{name}`:",
    "output_tokens": "Output tokens of `{name}`:",
}
_MAX_STAGES = 4
_MIN_STAGE_SHARE = 0.03


def selection_card(visit: Visit, model: str, region: Region) -> Element:
    document = visit.reader.get("selection", model=model, **visit.range_query, **region._asdict())
    selected, others = document["selected"], document["others"]
    zoomed = selection_url(visit, {"since": visit.text("from"), "until": visit.text("to")})
    buttons = element(
        "span.buttons",
        element("a.button", "Zoom in", href=zoomed) if region.from_ns and region.to_ns else None,
        element("a.button", "Clear", href=selection_url(visit, {})),
    )
    if not selected["count"]:
        advice = "No sampled or stored request lies in this region. Select a larger one."
        return card(
            "Selection",
            empty(advice),
            id="selection",
            note=f"Requests {_bounds(region)}.",
            aside=buttons,
        )
    count = ("" if document["exact"] else "About ") + wording.counted(selected["count"], "request")
    note = f"{count} {_bounds(region)}."
    if others["count"]:
        medians = (wording.duration(group["p50_ns"]) for group in (selected, others))
        note += " The median is {}, against {} for the others in the time range.".format(*medians)
    comparison = element(
        "div.stack",
        element("h3", "What they share"),
        _shared(document),
        element("h3.later", "Where their time goes"),
        _time_table(selected["time"], others["time"]),
    )
    listing = element(
        "div.stack",
        element("h3", "Examples, from the slowest to the quickest"),
        _requests(visit, document["requests"]),
        _all_link(visit, model, region, document["as_step"]),
    )
    content = element("div.columns.roomy", comparison, listing)
    return card(
        "Selection", *gap_notices(document), content, id="selection", note=note, aside=buttons
    )


def _bounds(region: Region) -> str:
    words = ["that failed"] if region.failed else []
    match region.min_duration_ns, region.max_duration_ns:
        case int(low), int(high):
            words.append(f"of {latency_label(low)} to {latency_label(high)}")
        case int(low), None:
            words.append(f"of {latency_label(low)} or more")
        case None, int(high):
            words.append(f"of under {latency_label(high)}")
    ends = {"from": region.from_ns, "until": region.to_ns}
    return " ".join([*words, *(f"{word} {wording.clock(ns)}" for word, ns in ends.items() if ns)])


def _shared(document: Document) -> Element:
    if not document["others"]["count"]:
        return empty("Every request is selected, so there are no others to compare with.")
    if not document["shared"]:
        return empty(
            "No client, version, instance, input or batch size sets them apart by more than chance."
        )
    columns = [
        TableColumn("Attribute"),
        TableColumn("Selected", "tight"),
        TableColumn("Others", "tight"),
    ]
    rows = (
        [
            element(
                "span",
                *prose(_SUBJECTS.get(each["field"], "{field}").format(**each)),
                " ",
                element("b", each["value"] or NOT_NAMED),
            ),
            share_with_meter(each["selected_share"], "warning"),
            share_with_meter(each["other_share"], "plain"),
        ]
        for each in document["shared"]
    )
    return table(columns, rows)


def _time_table(selected: Sequence[Document], others: Sequence[Document]) -> Element:
    usual_ns = {(part["model"], part["stage"]): part["ns"] for part in others}
    rows = (
        [
            stage_cell(part),
            wording.duration(part["ns"]),
            wording.duration(usual_ns.get((part["model"], part["stage"]), 0)) if others else None,
        ]
        for part in selected[:_MAX_STAGES]
        if part["share"] >= _MIN_STAGE_SHARE
    )
    columns = [
        TableColumn("Mean time"),
        TableColumn("Selected", "number"),
        TableColumn("Others", "number"),
    ]
    return table(columns, rows)


def _requests(visit: Visit, requests: Sequence[Document]) -> Element:
    has_clients = any(request["client"] for request in requests)
    columns = [
        TableColumn("Request"),
        TableColumn("Started", "tight"),
        TableColumn("Took", "number"),
        TableColumn("Input", "number"),
    ]
    rows: list[list[Content]] = [
        [
            element(
                "span.named",
                request_link(visit, request["span_id"]),
                request["code"] and badge("error", request["code"]),
            ),
            moment(request["start_ns"]),
            wording.duration(request["duration_ns"]),
            wording.size(request["input_bytes"]),
            *([request["client"]] if has_clients else []),
        ]
        for request in requests
    ]
    return table([*columns, *([TableColumn("Client")] if has_clients else [])], rows)


def _all_link(visit: Visit, model: str, region: Region, as_step: bool) -> Element:
    # The list filters by the time of a whole request, which says little of one step's.
    filters = {} if as_step else {name: visit.text(name) for name in ("min", "max")}
    for name, parameter in (("since", "from"), ("until", "to")):
        filters[name] = visit.text(parameter) or visit.text(name)
    url = visit.url("/traces", model=model, status="error" if region.failed else None, **filters)
    which = "that called it in this period" if as_step else "in this region"
    return element("p", link(url, f"List all the stored requests {which}"))
