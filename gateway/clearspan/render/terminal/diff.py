"""The page that `clearspan diff` prints."""

from itertools import groupby

from rich.cells import cell_len

from ... import wording
from ...tracing.schema import Document
from ..stage_wording import stage_label
from .page import ID_STYLE, STATUS_STYLES, TextPage, cell, styled


def render_diff(diff: Document, width: int) -> TextPage:
    page = TextPage()
    for side in "ab":
        _add_request(page, side.upper(), diff[side])
    page.blank_line()
    if diff["first"] is None:
        page.paragraph("No step differs in shapes, version, code hash, batch, outcome or time.")
        page.faint("A trace holds no tensor values, so those were not compared.")
        return page
    label, one, other = _describe(diff["first"])
    place = f"`{path[-1]}`" if (path := diff["first"]["call_path"]) else "the request"
    page.paragraph(
        ("first difference", "bold yellow"),
        (f": at {place}, {label}: {one} in A, {other} in B", "bold"),
        hang="  ",
    )
    if diff["first"]["minor"]:
        page.faint("Only sizes differ, and by little. Versions, code and config are the same.")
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
    labels, ours, _ = zip(*map(_describe, differences), strict=True)
    columns = [min(width // 3, max(map(cell_len, texts))) for texts in (labels, ours)]
    page.row(" " * (columns[0] + 4), cell(("A", "dim"), columns[1] + 2), ("B", "dim"))
    for path, group in groupby(differences, lambda difference: difference["call_path"]):
        page.paragraph((" > ".join(path) or "the request", "bold"))
        for label, one, other in map(_describe, group):
            # A sentence is used, so that nothing is cut off.
            if cell_len(label) > columns[0] or cell_len(one) > columns[1]:
                page.paragraph(f"{label}: {one} in A, {other} in B", lead="  ", hang="    ")
            else:
                lead = styled("  ", cell(label, columns[0] + 2), cell(one, columns[1] + 2))
                page.paragraph(other, lead=lead)


def _describe(difference: Document) -> tuple[str, str, str]:
    """Put a difference into words: what differs, its value in A, and its value in B."""
    aspect, subject = difference["aspect"], difference["subject"]

    def side(value: object) -> str:
        if isinstance(value, dict):
            return wording.tensor(value).removeprefix(f"{subject} ")
        if isinstance(value, int) and aspect == "time":
            return wording.duration(value)
        if aspect == "calls" and not value:
            return "never called"
        return "absent" if value is None else str(value)

    label = f"{aspect} {subject}".strip()
    if aspect in ("version", "hash"):
        label = "config or code hash" if aspect == "hash" else aspect
        label += f" of remote `{subject}`" if subject else ""
    elif aspect == "time":
        label = f"time: {stage_label(subject)}"
    return label, side(difference["a"]), side(difference["b"])
