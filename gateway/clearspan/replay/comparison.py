"""Sets a replay beside its original."""

from collections.abc import Iterator

from clearspan_engines.findings.finding import name_list

from ..render import wording
from ..render.terminal.finding import add_remark
from ..render.terminal.page import Page, cell
from ..storage.captures import Answers
from ..tracing.schema import SCHEMA, Document

_FAILED = ("error", "flagged")


def differing_outputs(before: Answers, after: Answers) -> list[str]:
    names = before.checksums | after.checksums
    return [name for name in names if before.checksums.get(name) != after.checksums.get(name)]


def compare(
    original: Document, before: Answers, replay: Document, after: Answers, notes: list[str]
) -> Document:
    """Both are trace documents, each with a summary of the responses that its request got."""
    sides = _side(original, before), _side(replay, after)
    same_outcome = all(sides[0][key] == sides[1][key] for key in ("status", "code", "codes"))
    same_outcome &= _exception(original) == _exception(replay)
    differing = differing_outputs(before, after)
    if any(span["attributes"].get("clearspan.cache") == "hit" for span in replay["spans"]):
        notes.append("the response cache answered in place of a model; --step runs the model")
    hashes = _hashes(original), _hashes(replay)
    return {
        "schema": SCHEMA,
        "same": same_outcome and not differing,
        "same_outcome": same_outcome,
        "differing_outputs": differing,
        "changed_models": [m for m, hash in hashes[0].items() if hashes[1].get(m, hash) != hash],
        "original": sides[0],
        "replay": sides[1],
        "notes": notes,
    }


def _side(trace: Document, answers: Answers) -> Document:
    sizes = (span["attributes"].get("clearspan.batch.size", 0) for span in trace["spans"])
    return {
        "span_id": trace["span_id"],
        "trace_id": trace["trace_id"],
        "status": trace["status"],
        "code": trace["code"],
        "codes": sorted(trace["codes"]),
        "message": trace["findings"][0]["message"] if trace["findings"] else None,
        "responses": answers.count,
        "batch_size": max(sizes),
        "duration_ns": trace["duration_ns"],
    }


def _exception(trace: Document) -> str | None:
    return trace["findings"][0]["context"].get("exception") if trace["findings"] else None


def _hashes(trace: Document) -> dict[str, str]:
    attributes = (span["attributes"] for span in trace["spans"])
    return {
        each["clearspan.model"]: each.get("clearspan.model.hash", "")
        for each in attributes
        if "clearspan.model" in each
    }


def render_comparison(document: Document, flags: str = "") -> Page:
    sides = [_column(name, document[name]) for name in ("original", "replay")]
    width = max(map(len, sides[0])) + 2
    page = Page()
    page.heading(_headline(document))
    labels = ("", "id", "status", "findings", "responses", "batch size", "time")
    for label, before, after in zip(labels, *sides, strict=True):
        page.row((f"  {label:<12}", "dim"), cell(before, width), after)
    for label, remark in _remarks(document, flags):
        add_remark(page, label, remark)
    return page


def _column(name: str, side: Document) -> list[str]:
    return [
        name,
        side["span_id"],
        side["status"],
        ", ".join(side["codes"]) or "none",
        str(side["responses"]),
        str(side["batch_size"]),
        wording.duration(side["duration_ns"]),
    ]


def _headline(document: Document) -> str:
    before, after = document["original"]["status"], document["replay"]["status"]
    if document["same_outcome"] and before in _FAILED:
        return "Reproduced: the replay has the same fault."
    if document["same"]:
        return "The same: the replay's outputs are identical."
    if document["same_outcome"]:
        return "Different: the replay ended as before, but with other outputs."
    if before in _FAILED and after == "ok":
        return "Not reproduced: the replay succeeded."
    return "Different: the replay ended in another way."


def _remarks(document: Document, flags: str) -> Iterator[tuple[str, str]]:
    before, after = document["original"], document["replay"]
    if after["message"]:
        yield "note", after["message"]
    if document["differing_outputs"] and before["responses"] and after["responses"]:
        yield "note", f"these outputs differ: {name_list(document['differing_outputs'])}"
    if document["changed_models"]:
        yield "note", f"config or code has changed since: {name_list(document['changed_models'])}"
    yield from (("note", note) for note in document["notes"])
    if document["same_outcome"] and after["status"] in _FAILED:
        yield "help", f"clearspan why {after['span_id']}{flags}"
    elif not document["same"]:
        yield "help", f"clearspan diff {before['span_id']} {after['span_id']}{flags}"
