"""The pages that `clearspan replay` prints: a replay beside its original."""

from collections.abc import Iterator, Sequence

from clearspan_engines.findings.finding import Finding, name_list

from ... import wording
from ...tracing.schema import Document
from .finding import add_finding, add_remark
from .page import TextPage, cell

_FAILED = ("error", "flagged")


def render_comparison(document: Document, differences: Sequence[str], flags: str = "") -> TextPage:
    """Show a whole request's replay. `differences` are those of the document, in words."""
    sides = [_column(name, document[name]) for name in ("original", "replay")]
    width = max(map(len, sides[0])) + 2
    page = TextPage()
    page.heading(_headline(document))
    labels = ("", "id", "version", "status", "findings", "responses", "batch size", "time")
    for label, before, after in zip(labels, *sides, strict=True):
        page.row((f"  {label:<12}", "dim"), cell(before, width), after)
    for label, remark in _remarks(document, differences, flags):
        add_remark(page, label, remark)
    return page


def render_step(
    document: Document, differences: Sequence[str], findings: Sequence[Finding]
) -> TextPage:
    """Show the replay of one step."""
    summary = f"`{document['step']}` sent {wording.counted(document['responses'], 'response')}"
    if document["outputs"] and document["original_responses"]:
        likeness = "within the tolerance of" if document["within_tolerance"] else "unlike"
        summary += f", {likeness if document['differing_outputs'] else 'identical to'}"
        summary += " the original's"
    if document["outputs"]:
        summary += f": {wording.tensors(document['outputs'])}"
    page = TextPage()
    if gone := _fault_gone(document):
        page.heading(gone)
        add_remark(page, "note", summary)
    else:
        page.heading(summary)
    now, then = document["version"], document["original_version"]
    how = "as in the original" if now == then else f"and version {then} in the original"
    add_remark(page, "note", f"version {now} ran, {how}")
    if document["outputs"] and document["original_responses"]:
        for note in _output_notes(document, differences):
            add_remark(page, "note", note)
    for finding in findings:
        add_finding(page, finding)
    if gone:
        advice = "only this step ran; to check the whole request, replay it without --step"
        add_remark(page, "help", advice)
    return page


def _fault_gone(document: Document) -> str:
    """Say that a step no longer has the original's fault, or return "" if it may have."""
    step, before, after = document["step"], document["original_status"], document["status"]
    if before == "error" and after != "error":
        code = f" with `{document['original_code']}`" if document["original_code"] else ""
        return f"Not reproduced: `{step}` succeeded, and the original failed{code}."
    # Only a server sees some faults, such as an output that the next step cannot take. So one is
    # not called gone while the outputs are as they were.
    if before == "flagged" and after == "ok" and not document["within_tolerance"]:
        return f"Not reproduced: `{step}` has no finding, and the original had one."
    return ""


def _column(name: str, side: Document) -> list[str]:
    return [
        name,
        side["span_id"],
        side["version"] or "-",
        side["status"],
        ", ".join(side["codes"]) or "none",
        str(side["responses"]),
        "-" if side["batch_size"] is None else str(side["batch_size"]),
        "-" if side["duration_ns"] is None else wording.duration(side["duration_ns"]),
    ]


def _headline(document: Document) -> str:
    before, after = document["original"]["status"], document["replay"]["status"]
    if document["same_outcome"] and before in _FAILED:
        return "Reproduced: the replay has the same fault."
    if document["same"]:
        return "The same: the replay's outputs are identical."
    if document["same_outcome"] and document["within_tolerance"]:
        return "Nearly the same: the replay's outputs are within the tolerance."
    if document["same_outcome"]:
        return "Different: the replay ended as before, but with other outputs."
    if before in _FAILED and after == "ok":
        return "Not reproduced: the replay succeeded."
    return "Different: the replay ended in another way."


def _output_notes(document: Document, differences: Sequence[str]) -> Iterator[str]:
    yield from differences
    if reason := document["why_no_differences"]:
        yield f"these outputs differ: {name_list(document['differing_outputs'])}"
        yield f"by how much is unknown: {reason}"


def _remarks(
    document: Document, differences: Sequence[str], flags: str
) -> Iterator[tuple[str, str]]:
    before, after = document["original"], document["replay"]
    if after["message"]:
        yield "note", after["message"]
    if before["responses"] and after["responses"]:
        yield from (("note", note) for note in _output_notes(document, differences))
    for model, then in before["versions"].items():
        if model != document["model"] and (now := after["versions"].get(model, then)) != then:
            yield "note", f"`{model}` ran version {now}, and version {then} in the original"
    if document["changed_models"]:
        yield "note", f"config or code has changed since: {name_list(document['changed_models'])}"
    yield from (("note", note) for note in document["notes"])
    if document["same_outcome"] and after["status"] in _FAILED:
        yield "help", f"clearspan why {after['span_id']}{flags}"
    elif not document["same"] and before["duration_ns"] is not None:
        yield "help", f"clearspan diff {before['span_id']} {after['span_id']}{flags}"
