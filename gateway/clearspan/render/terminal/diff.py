"""The page that `clearspan diff` prints."""

from itertools import groupby

from rich.cells import cell_len

from ... import wording
from ...tracing.schema import Document
from ..explanation.differences import (
    NO_DIFFERENCE,
    ONLY_MINOR,
    VALUES_NOT_COMPARED,
    describe_difference,
    first_difference,
)
from .page import ID_STYLE, STATUS_STYLES, TextPage, cell, styled


def render_diff(diff: Document, width: int) -> TextPage:
    page = TextPage()
    for side in "ab":
        _add_request(page, side.upper(), diff[side])
    page.blank_line()
    if diff["first"] is None:
        page.paragraph(NO_DIFFERENCE)
        page.faint(VALUES_NOT_COMPARED)
        return page
    page.paragraph(
        ("first difference", "bold yellow"),
        (f": {first_difference(diff)}", "bold"),
        hang="  ",
    )
    if diff["first"]["minor"]:
        page.faint(ONLY_MINOR)
    page.blank_line()
    _add_table(page, diff["differences"], width)
    return page


def _add_request(page: TextPage, letter: str, request: Document) -> None:
    page.paragraph(
        (request["span_id"], ID_STYLE),
        f"  {wording.clock(request['start_ns'])}  {request['model']}  ",
        (request["code"] or request["status"], STATUS_STYLES[request["status"]]),
        f"  {wording.duration(request['duration_ns'])}",
        lead=(f"{letter}  ", "bold"),
    )


def _add_table(page: TextPage, differences: list[Document], width: int) -> None:
    labels, ours, _ = zip(*map(describe_difference, differences), strict=True)
    columns = [min(width // 3, max(map(cell_len, texts))) for texts in (labels, ours)]
    page.row(" " * (columns[0] + 4), cell(("A", "dim"), columns[1] + 2), ("B", "dim"))
    for path, group in groupby(differences, lambda difference: difference["call_path"]):
        page.paragraph((" > ".join(path) or "the request", "bold"))
        for label, one, other in map(describe_difference, group):
            # A sentence is used, so that nothing is cut off.
            if cell_len(label) > columns[0] or cell_len(one) > columns[1]:
                page.paragraph(f"{label}: {one} in A, {other} in B", lead="  ", hang="    ")
            else:
                lead = styled("  ", cell(label, columns[0] + 2), cell(one, columns[1] + 2))
                page.paragraph(other, lead=lead)
