"""What `clearspan ps --watch` shows: the running requests, and each model's present rates."""

from collections import deque
from collections.abc import Iterator, Sequence
from time import monotonic
from xml.etree.ElementTree import Element

from ... import wording
from ...analysis.running import busiest_first, rates_between, servers_of, state_without_steps
from ...render.html.components import TableColumn, badge, card, empty, link, table
from ...render.html.elements import Content, element
from ...tracing.schema import Document
from ..parts import gap_notices, live, live_switch, page_title, request_link
from ..visit import View, Visit

KEPT_READINGS = 32
_RATE_SECS = 6
_MAX_REQUESTS = 100
_MAX_MODELS = 40
_STATE_TONES = {"queued": "warning", "paused": "warning"}
# A reading is the time of a visit, and the document that /debug/running gave then.
Readings = deque[tuple[float, Document]]


def running_page(visit: Visit, readings: Readings) -> View:
    running = visit.reader.get("running", limit=_MAX_REQUESTS)
    readings.append((monotonic(), running))
    recent = (reading for at, reading in readings.copy() if monotonic() - at < _RATE_SECS)
    is_fleet = len(servers_of(running)) > 1
    region = element(
        "div.sections",
        *gap_notices(running),
        _requests_card(visit, running, is_fleet),
        _rates_card(visit, rates_between(next(recent, running), running), is_fleet),
        id="running",
    )
    is_live = visit.text("live") != "0"
    title = page_title("Running", live_switch(visit, is_on=is_live))
    return View("Running", [title, live(visit, region, 1, is_on=is_live)])


def _requests_card(visit: Visit, running: Document, is_fleet: bool) -> Element:
    columns = [
        TableColumn("Step"),
        TableColumn("Request", "tight"),
        TableColumn("State", "tight"),
        *(TableColumn(title, "number") for title in ("Age", "Sent", "Silent", "Futures")),
        TableColumn("Where"),
    ]
    rows = [row for request in running["requests"] for row in _rows(visit, request, is_fleet)]
    more = running["more_requests"]
    return card(
        "Requests in progress",
        table(columns, rows)
        if rows
        else empty("Nothing is running. A request shows here until it ends."),
        element("p.faint", f"And {wording.counted(more, 'newer request')}.") if more else None,
        id="in-progress",
        note="Oldest first. Sent counts a step's responses, and Silent is the time since its last.",
    )


def _rows(visit: Visit, request: Document, is_fleet: bool) -> Iterator[list[Content]]:
    for step in request["steps"] or [None]:
        model = step["model"] if step else request["model"]
        facts = [f"in {request['model']}"] if model != request["model"] else []
        facts += [f"for {request['client']}"] if request.get("client") else []
        facts += [f"on {request['server']}"] if is_fleet else []
        facts += (
            [f"and {wording.counted(n, 'more step')}"]
            if (n := request["more_steps"]) and step is request["steps"][-1]
            else []
        )
        state = step["state"] if step else state_without_steps(request)
        codes = (badge("warning", code) for code in request["codes"])
        where = step["where"] if step else request["where"]
        yield [
            element(
                "span.named",
                link(visit.model_url(model), model),
                element("small", " ".join(facts)),
                *codes,
            ),
            request_link(visit, request["span_id"]),
            badge(_STATE_TONES.get(state, "running"), state),
            wording.duration(request["duration_ns"]),
            step and f"{step['responses']:,}",
            step and wording.duration(step["silent_ns"]),
            step and f"{step['open_futures']:,}",
            element("span.mono", where) if where else None,
        ]


def _rates_card(visit: Visit, rates: Sequence[Document], is_fleet: bool) -> Element:
    active = busiest_first(rate for rate in rates if rate["running"] or rate["requests_per_s"])
    titles = ("In progress", "Of those, queued", "Per second", "Failures", "Mean time", "Mean wait")
    columns = [TableColumn("Model"), *(TableColumn(title, "number") for title in titles)]
    rows = (
        [
            element(
                "span.named",
                link(visit.model_url(rate["model"]), rate["model"]),
                element(
                    "small", f"v{rate['version']}" + (f" on {rate['server']}" if is_fleet else "")
                ),
            ),
            f"{rate['running']:,}",
            f"{rate['queued']:,}",
            *(
                None if rate[key] is None else wording.rate(rate[key])
                for key in ("requests_per_s", "failures_per_s")
            ),
            *(
                wording.duration(rate[key]) if rate[key] else None
                for key in ("mean_ns", "mean_queue_ns")
            ),
        ]
        for rate in sorted(active[:_MAX_MODELS], key=lambda rate: (rate["model"], rate["server"]))
    )
    is_measured = any(rate["requests_per_s"] is not None for rate in rates)
    idle = empty(
        "No model has had a call in the last few seconds."
        if is_measured
        else "Measuring the rates…"
    )
    note = "Rates and mean times are over the last few seconds."
    if len(active) > _MAX_MODELS:
        note += f" These are the busiest {_MAX_MODELS} of {len(active):,} models in use."
    return card("Models in use", table(columns, rows) if active else idle, id="rates", note=note)
