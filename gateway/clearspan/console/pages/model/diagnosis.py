"""What `clearspan why --model` says: the causes, and where the time goes."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

from .... import wording
from ....analysis.service.diagnosis import MIN_REQUESTS
from ....render.history_wording import cause_extent
from ....render.html.components import (
    TableColumn,
    badge,
    card,
    config_diff,
    link,
    notice,
    prose,
    sentence,
    share_with_meter,
    table,
)
from ....render.html.elements import Content, element
from ....tracing.schema import Document
from ...deferred import empty_section
from ...parts import request_link, stage_cell, what_to_do
from ...visit import Visit
from .values import jumps_notice, ranges_table

_MIN_SHARE = 0.02
_MAX_STAGES = 4


def diagnosis_card(visit: Visit, diagnosis: Document) -> Element:
    # The top of the page explains the model's own failed load, and in full.
    own_load = "load_failed", diagnosis["model"]
    shown = [cause for cause in diagnosis["causes"] if (cause["kind"], cause["model"]) != own_load]
    if not (shown or diagnosis.get("warnings") or diagnosis["requests"]["count"]):
        return empty_section("diagnosis")
    causes = [_cause(visit, cause) for cause in shown]
    if not diagnosis["causes"]:
        causes.append(_no_cause(visit, diagnosis))
    elif not shown:
        causes.append(notice("plain", "Nothing but the failed load was found"))
    if diagnosis["ended"]:
        causes.append(element("h3.later", "Earlier in the range, and over now"))
        causes += [_cause(visit, cause) for cause in diagnosis["ended"]]
    # An older server gives neither warnings nor values.
    causes += [_warning(visit, warning) for warning in diagnosis.get("warnings", ())]
    verdict = element("div.stack", *causes, jumps_notice(diagnosis.get("value_jumps", ())))
    content = element("div.pair", verdict, _time_table(diagnosis["time"]))
    return card("Diagnosis", content, ranges_table(diagnosis.get("values", ())), id="diagnosis")


def _no_cause(visit: Visit, diagnosis: Document) -> Element:
    """Say that no cause was found. A model with failures or restarts is not called healthy."""
    errors = diagnosis["requests"]["errors"]
    restarts = [change for change in diagnosis["changes"] if change["kind"] == "restart"]
    is_judged = diagnosis["verdict"] == "healthy"
    title = "No lasting cause was found" if is_judged else "It has had too few requests to judge"
    if errors or restarts:
        counts = {"failure": errors, "restart": len(restarts)}
        had = " and ".join(wording.counted(count, noun) for noun, count in counts.items() if count)
        findings = link(visit.url("/findings", model=diagnosis["model"]), "Its findings say why")
        return notice("warning", title, element("p", f"But it has had {had}. ", findings, "."))
    if is_judged and diagnosis.get("warnings"):
        return notice("plain", title, "It is not slow or failing, but it has these warnings.")
    if is_judged:
        return notice("ok", "It looks healthy", "No cause of slowness or failure was found.")
    advice = f"A diagnosis needs about {MIN_REQUESTS}. Choose a longer range, or come back later."
    return notice("plain", title, advice)


def _cause(visit: Visit, cause: Document) -> Element:
    is_over = "until_ns" in cause
    tone = "warning" if is_over else "error"
    notes = (element("li", *sentence(note)) for note in (cause_extent(cause), *cause["evidence"]))
    diff = cause["context"].get("config_diff")
    return element(
        f"article.notice.cause.{tone}",
        element("h3", badge(tone, cause["kind"]), " ", *sentence(cause["message"])),
        element("ul", *notes),
        config_diff(diff) if diff else None,
        None if is_over else what_to_do(cause["hint"]),
        _examples(visit, "Examples", cause["example_ids"]),
        _examples(visit, "Requests that waited", cause["context"].get("waiting_ids", ())),
    )


def _warning(visit: Visit, warning: Document) -> Element:
    code = link(visit.finding_url(warning["code"]), warning["code"])
    return element(
        "article.notice.warning",
        element("p", code, ": ", *prose(warning["message"])),
        what_to_do(warning["hint"]),
    )


def _examples(visit: Visit, title: str, span_ids: Sequence[str]) -> Element | None:
    links = (request_link(visit, span_id) for span_id in span_ids)
    return element("p.named", element("span.faint", f"{title}:"), *links) if span_ids else None


def _time_table(parts: Sequence[Document]) -> Element | None:
    shown = [part for part in parts[:_MAX_STAGES] if part["share"] >= _MIN_SHARE]
    groups: list[tuple[Content, Sequence[Document]]] = [
        (stage_cell(part), [part]) for part in shown
    ]
    groups += [("All else", parts[len(shown) :])] if parts[len(shown) :] else []
    rows: list[list[Content]] = [
        [
            name,
            wording.duration(sum(part["ns"] for part in members)),
            share_with_meter(sum(part["share"] for part in members)),
        ]
        for name, members in groups
    ]
    columns = [
        TableColumn("Where the time goes, over the range"),
        TableColumn("Mean", "number"),
        TableColumn("Share", "tight"),
    ]
    return table(columns, rows) if rows else None
