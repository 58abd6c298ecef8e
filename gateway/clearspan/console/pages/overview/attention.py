"""The top of the overview: each problem with its cause in a sentence, and the latest faults."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from xml.etree.ElementTree import Element

from clearspan_engines.findings.finding import clip

from .... import wording
from ....analysis.finding_groups import findings_between
from ....analysis.service.diagnosis import MIN_REQUESTS
from ....render.history_wording import cause_extent
from ....render.html.components import badge, card, empty, link, moment, notice, prose, sentence
from ....render.html.elements import Content, element
from ....tracing.schema import Document
from ...visit import Visit
from .diagnoses import DiagnosisRound

_MAX_PROBLEMS = 8
_MAX_FAULTS = 4
_MAX_MESSAGE_CHARS = 240
_MAX_ALSO_NAMED = 3


def attention_card(
    visit: Visit, inventory: Mapping[str, Document], diagnoses: DiagnosisRound
) -> Element:
    problems = [*_down(visit, inventory), *_diagnosed(visit, diagnoses.done)]
    problems += [*_restarted(visit, diagnoses.done), *_failed_loads(visit, inventory)]
    content: list[Content] = []
    if problems:
        shown = problems if visit.text("problems") == "all" else problems[:_MAX_PROBLEMS]
        content.append(element("ul.attention", *shown))
        if len(shown) < len(problems):
            content.append(
                element("p", link(visit.here(problems="all"), f"Show all {len(problems):,}"))
            )
    if diagnoses.failed:
        title = f"{wording.counted(len(diagnoses.failed), 'model')} could not be diagnosed"
        content.append(notice("warning", title, str(next(iter(diagnoses.failed.values())))))
    if diagnoses.remaining:
        progress = f"{diagnoses.total - diagnoses.remaining:,} of {diagnoses.total:,} models"
        content.append(element("p.busy", f"Looking for causes: {progress} are done."))
    elif not content:
        content.append(_all_clear(diagnoses.done))
    return card("Needs attention", *content, id="attention")


def _all_clear(diagnoses: Mapping[str, Document]) -> Element:
    if any(diagnosis["verdict"] == "healthy" for diagnosis in diagnoses.values()):
        return element(
            "p.empty", badge("ok", "all clear"), " No cause of slowness or failure was found."
        )
    return empty(
        f"Nothing so far. A model is judged once it has {MIN_REQUESTS} requests in the range."
    )


def _diagnosed(visit: Visit, diagnoses: Mapping[str, Document]) -> Iterator[Element]:
    """List each cause once, though it shows both in a step and in the services that use it."""
    affected: dict[tuple[str, ...], list[tuple[str, Document]]] = defaultdict(list)
    for model, diagnosis in diagnoses.items():
        # `_failed_loads` lists the failed loads, with their messages.
        for cause in (each for each in diagnosis["causes"] if each["kind"] != "load_failed"):
            affected[cause["kind"], cause["model"], cause["context"].get("code")].append(
                (model, cause)
            )
    for pairs in affected.values():
        pairs.sort(key=lambda pair: (pair[0] == pair[1]["model"], -pair[1]["size_ns"]))
    # Stalls and errors have no size in time, and matter more than any slowness.
    ranked = sorted(affected.values(), key=lambda p: (p[0][1]["size_ns"] > 0, -p[0][1]["share"]))
    for (model, cause), *rest in ranked:
        notes = sentence(cause_extent(cause))
        if others := [f"`{name}`" for name, _ in rest if name != cause["model"]]:
            more = len(others) - _MAX_ALSO_NAMED
            also = ", ".join(others[:_MAX_ALSO_NAMED]) + (f" and {more:,} more" if more > 0 else "")
            notes += prose(f" It also affects {also}.")
        yield _item(
            visit.model_url(model), model, badge("error", cause["kind"]), cause["message"], *notes
        )


def _restarted(visit: Visit, diagnoses: Mapping[str, Document]) -> Iterator[Element]:
    """List the models that lost workers, even if too few requests failed to make that a cause."""
    for model, diagnosis in diagnoses.items():
        restarts = [
            c for c in diagnosis["changes"] if (c["kind"], c["model"]) == ("restart", model)
        ]
        if restarts and not any(cause["kind"] == "restarts" for cause in diagnosis["causes"]):
            message = f"a worker died or hung, and was replaced {wording.how_often(len(restarts))}"
            last = moment(restarts[-1]["time_ns"])
            yield _item(
                visit.model_url(model),
                model,
                badge("warning", "restart"),
                message,
                "Last at ",
                last,
            )


def _down(visit: Visit, inventory: Mapping[str, Document]) -> Iterator[Element]:
    for name, model in inventory.items():
        if model["state"] == "down":
            failure = model["failure"]
            why = failure["message"] if failure else "it has no worker, step or endpoint that is up"
            yield _item(visit.model_url(name), name, badge("error", "down"), why)


def _failed_loads(visit: Visit, inventory: Mapping[str, Document]) -> Iterator[Element]:
    for name, model in inventory.items():
        if model["failure"] and model["state"] in ("ready", "failed"):
            is_serving = model["state"] == "ready"
            label = badge("warning" if is_serving else "error", "failed to load")
            note = "What it had loaded before still serves." if is_serving else None
            yield _item(visit.model_url(name), name, label, model["failure"]["message"], note)


def faults_card(visit: Visit, findings: Document, inventory: Mapping[str, Document]) -> Element:
    recent = [e for e in findings["findings"] if findings_between([e], *visit.window)]
    # A failed load is in the other card, and so are the refusals that follow from it.
    failed = {name for name, model in inventory.items() if model["state"] == "failed"}
    faults = [
        e for e in recent if e["severity"] != "info" and e["context"].get("model") not in failed
    ]
    faults.sort(key=lambda entry: (entry["severity"] == "error", entry["last_ns"]), reverse=True)
    items = (
        _item(
            visit.request_url(entry["span_id"]) or visit.finding_url(entry["code"]),
            entry["code"],
            badge(entry["severity"]),
            entry["message"],
            "Once, at " if entry["count"] == 1 else f"{entry['count']:,} times in all, last at ",
            moment(entry["last_ns"]),
            f", in version {version}" if (version := entry["context"].get("version")) else None,
        )
        for entry in faults[:_MAX_FAULTS]
    )
    since = " since the server started" if visit.reader.is_live else ""
    nothing = empty(f"No {'other ' if failed else ''}fault in this time range{since}.")
    content = element("ul.attention", *items) if faults else nothing
    everything = link(visit.url("/findings"), "All findings")
    return card("Latest faults", content, id="faults", aside=everything)


def _item(url: str, name: str, label: Element, message: str, *notes: Content) -> Element:
    return element(
        "li",
        element("h3", link(url, name), label),
        element("p", *sentence(clip(message, _MAX_MESSAGE_CHARS))),
        element("p.note", *notes) if any(note is not None for note in notes) else None,
    )
