"""The page that `clearspan verify` prints: the verdict, where it begins, and the figures."""

from collections.abc import Iterator

from rich.text import Text

from ... import wording
from ...tracing.schema import Document
from .finding import add_remark
from .page import Piece, TextPage, cell

_MAX_LISTED = 5
_FIGURE_COLUMNS = 11


def render_verification(document: Document, flags: str = "") -> TextPage:
    page = TextPage()
    page.paragraph(_verdict(document))
    for number, step in enumerate(document["divergences"][:_MAX_LISTED]):
        _add_step(page, step, document, "It also differs at" if number else "It begins at")
    if document["different"] and document["first_divergence"]["model"] != document["model"]:
        _add_outputs(page, f"What clients of `{document['model']}` would see", document["outputs"])
    elif len(document["outputs"]) > 1:
        _add_outputs(page, "All differences", document["outputs"])
    if document["new_warnings"]:
        page.heading("Warnings that only the candidate has")
    for warning in document["new_warnings"][:_MAX_LISTED]:
        where = f" [{warning['where']}]" if warning["where"] else ""
        _add_item(page, f"{warning['code']}: {warning['message']}{where}")
    if document["shared"]:
        page.heading("What the differing requests share")
    for trait in document["shared"]:
        ours, theirs = (wording.percent(trait[key]) for key in ("selected_share", "other_share"))
        _add_item(page, f"{trait['summary']}: in {ours} of them, and {theirs} of the others")
    noise = [each for each in document["noise"] if each["beyond_tolerance"]]
    _add_outputs(page, "The baseline also differs from itself", noise)
    _add_sides(page, document)
    for label, remark in _remarks(document, flags):
        add_remark(page, label, remark)
    return page


def _verdict(document: Document) -> tuple[str, str]:
    requests = f"{wording.counted(document['compared'], 'request')} to `{document['model']}`"
    if document["different"]:
        return f"Different: {document['different']:,} of {requests}.", "bold red"
    if document["within_noise"]:
        return f"The same, as far as the baseline's noise lets one tell: {requests}.", "bold yellow"
    return f"The same: {requests}.", "bold green"


def _add_step(page: TextPage, step: Document, document: Document, lead: str) -> None:
    page.heading(f"{lead} `{step['model']}`")
    _add_item(page, step["summary"])
    if len(document["divergences"]) > 1 or step["model"] != document["model"]:
        examined = wording.counted(step["examined"], "examined request")
        _add_item(page, f"seen in {step['requests']:,} of {examined}")


def _add_outputs(page: TextPage, title: str, outputs: list[Document]) -> None:
    if outputs:
        page.heading(title)
    for output in outputs[:_MAX_LISTED]:
        _add_item(page, f"{wording.counted(output['requests'], 'request')}: {output['summary']}")


def _add_item(page: TextPage, text: str) -> None:
    page.paragraph(text, lead="  ", hang="    ")


def _add_sides(page: TextPage, document: Document) -> None:
    page.blank_line()
    titles = ("version", "errors", "p50", "p90", "p99")
    page.row(cell("", _FIGURE_COLUMNS), *(_figure((title, "dim")) for title in titles))
    for role in ("baseline", "candidate"):
        side = document[role]
        times = (side[key] for key in ("p50_ns", "p90_ns", "p99_ns"))
        figures = [side["version"] or "-", f"{side['errors']:,}"]
        figures += ["-" if ns is None else wording.duration(ns) for ns in times]
        name = side["name"] + (f" ({side['server']})" if side["server"] else "")
        page.row(cell(f"  {role}", _FIGURE_COLUMNS), *map(_figure, figures), "  ", (name, "dim"))
    page.blank_line()


def _figure(piece: Piece) -> Text:
    return cell(piece, 9, right=True)


def _remarks(document: Document, flags: str) -> Iterator[tuple[str, str]]:
    if count := document["within_noise"]:
        yield "note", f"in {wording.counted(count, 'request')}, a difference is within that noise"
    if count := document["intermittent"]:
        yield "note", f"in {wording.counted(count, 'request')}, it differed only some of the time"
    for output in document["within_tolerance"][:1]:
        yield "note", f"in {wording.counted(output['requests'], 'request')}, {output['summary']}"
    if document["concurrency"] > 1:
        yield "note", f"{document['concurrency']} requests were sent at a time"
    yield from (("note", note) for note in document["notes"])
    if step := document["first_divergence"]:
        yield "help", f"see one's inputs with: clearspan capture {step['example_ids'][0]}{flags}"
