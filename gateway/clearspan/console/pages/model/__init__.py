"""The page of one model. Its heat map comes at once, and the other sections may follow."""

from collections.abc import Callable
from concurrent.futures import Future
from xml.etree.ElementTree import Element

from .... import wording
from ....readers.base import ReadError
from ....render.html.components import card, figures, notice, sentence
from ....render.html.elements import Content, element, preformatted
from ....tracing.schema import Document
from ...deferred import placeholder, secs_left, section_if_in_time
from ...parts import (
    failed_share,
    gap_notices,
    no_traffic,
    page_title,
    state_badge,
    state_of,
    what_to_do,
)
from ...recent_answers import RecentAnswers
from ...visit import View, Visit
from .config import changes_card, config_card
from .diagnosis import diagnosis_card
from .latency import latency_card, region_of
from .selection import selection_card
from .steps import steps_card
from .tokens import tokens_card
from .usage import batches_card, clients_card, workers_card


def model_page(visit: Visit, model: str, diagnoses: RecentAnswers) -> View:
    # Only another server of the fleet may have the model, and then there is no entry.
    inventory = visit.reader.get("models", model=model)
    entry = next(iter(inventory["models"]), None)

    def stats(field: str) -> Document:
        return visit.reader.get("stats", model=model, by=field, **visit.range_query)

    builders: dict[str, Callable[[], Element | None]] = {
        "tokens": lambda: tokens_card(visit, model, stats("model"), stats("client")),
        "steps": lambda: steps_card(visit, model, entry, stats("step")),
        "clients": lambda: clients_card(visit, model, stats("client")),
        "batches": lambda: batches_card(stats("batch_size")),
        "workers": lambda: workers_card(entry, inventory["server"], stats("instance")),
    }

    def section(id: str) -> Element:
        return section_if_in_time(visit, id, id.capitalize(), builders[id])

    if visit.part == "diagnosis":
        return View(model, [_diagnosis(visit, diagnoses.of_model(visit, "diagnosis", model))])
    if visit.part in builders:
        return View(model, [section(visit.part)])
    heat_map = visit.reader.get("heatmap", model=model, **visit.range_query)
    has_traffic = bool(heat_map["requests"]["count"])
    region = region_of(visit) if has_traffic else None
    content = [
        *gap_notices(heat_map),
        _failure(entry) if entry and entry["failure"] else None,
        latency_card(visit, heat_map, _figures(heat_map["requests"]))
        if has_traffic
        else no_traffic(visit, model),
        selection_card(visit, model, region) if region else None,
        _diagnosis(visit, diagnoses.of_model(visit, "diagnosis", model)),
        section("tokens") if "tokens" in heat_map["requests"] else None,
        section("steps"),
        element("div.columns", section("clients"), section("batches")) if has_traffic else None,
        section("workers"),
        element("div.columns", config_card(entry), changes_card(visit, heat_map["changes"])),
    ]
    diagnosis = diagnoses.known(visit).get(model)
    has_problem = isinstance(diagnosis, dict) and bool(diagnosis["causes"])
    return View(model, [_title(visit, model, entry, has_problem), *content])


def _diagnosis(visit: Visit, asked: Future[Document]) -> Element:
    try:
        return diagnosis_card(visit, asked.result(secs_left(visit)))
    except ReadError as error:
        return card(
            "Diagnosis", notice("warning", "It could not be made", str(error)), id="diagnosis"
        )
    except TimeoutError:
        return placeholder(visit, "diagnosis", "Diagnosis")


def _title(visit: Visit, model: str, entry: Document | None, has_problem: bool) -> Element:
    facts = []
    if entry:
        facts = [
            entry["engine"],
            *(f"version {v['version']} (hash {v['hash']})" for v in entry["versions"]),
        ]
    links = (
        element("a.button", name, href=visit.url(path, model=model))
        for name, path in (("Its requests", "/traces"), ("Its findings", "/findings"))
    )
    state = state_badge(state_of(visit, entry), has_problem=has_problem)
    below = " · ".join(filter(None, facts))
    return page_title(model, state, element("span.buttons.switch", *links), below=below)


def _failure(entry: Document) -> Element:
    failure = entry["failure"]
    where = failure["context"].get("where")
    return notice(
        "error",
        "Its last load failed" + (", so the one before still serves" if entry["versions"] else ""),
        element("p", *sentence(failure["message"])),
        element("p.mono.faint", str(where)) if where else None,
        preformatted(failure["source"].strip()) if failure.get("source") else None,
        what_to_do(failure["hint"]) if failure["hint"] else None,
    )


def _figures(requests: Document) -> Element:
    values: dict[str, Content] = {
        "Requests": f"{requests['count']:,}",
        "Per second": wording.rate(requests["rate"]),
        "Failed": failed_share(requests),
    }
    if requests["cancelled"]:
        values["Cancelled"] = wording.percent(requests["cancelled"] / requests["count"])
    return figures(values | {f"p{n}": wording.duration(requests[f"p{n}_ns"]) for n in (50, 90, 99)})
