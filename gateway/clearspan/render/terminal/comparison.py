"""The page that `clearspan replay` prints: a replay beside its original."""

from collections.abc import Iterator

from clearspan_engines.findings.finding import name_list

from ... import wording
from ...tracing.schema import Document
from .finding import add_remark
from .page import TextPage, cell

_FAILED = ("error", "flagged")


def render_comparison(document: Document, flags: str = "") -> TextPage:
    sides = [_column(name, document[name]) for name in ("original", "replay")]
    width = max(map(len, sides[0])) + 2
    page = TextPage()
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
