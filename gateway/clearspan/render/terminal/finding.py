"""A finding as a terminal shows it. Users' text is never markup, and never moves the cursor."""

import re

from rich.cells import cell_len
from rich.text import Text

from clearspan_engines.findings.finding import Finding

from ...text import printable
from ..outline import finding_notes
from .page import SEVERITY_STYLES, Piece, TextPage, styled

_MARGIN_STYLE = "bold blue"
_EXCERPT_CHARS = 110


def render_finding(finding: Finding) -> Text:
    """Render the headline, the place with its excerpt, notes and help, with no final newline."""
    page = TextPage()
    add_finding(page, finding)
    return page.unwrapped()


def add_finding(page: TextPage, finding: Finding) -> None:
    add_headline(page, finding)
    where = str(finding.context.get("where", ""))
    numbered = re.search(r":(\d+)$", where)
    number = numbered[1] if numbered and finding.source else ""
    margin = " " * max(len(number), 2)
    column = finding.context.get("column")
    column = column if isinstance(column, int) and column > 0 else None
    if where:
        place = f"{where}:{column}" if numbered and column else where
        page.paragraph(place, lead=(f"{margin}--> ", _MARGIN_STYLE))
    if finding.source:
        excerpt, offset = _excerpt(finding.source, column)
        bar = (f"{margin} | ", _MARGIN_STYLE)
        page.paragraph(excerpt, lead=(f"{number:>{len(margin)}} | ", _MARGIN_STYLE), hang=bar)
        if offset is not None:
            page.row(bar, " " * offset, ("^", SEVERITY_STYLES.get(finding.severity, "bold")))
    for note in finding_notes(finding):
        add_remark(page, "note", note, margin)
    if finding.hint:
        add_remark(page, "help", finding.hint, margin)


def code_label(severity: str, code: str) -> Piece:
    """Make a label such as `error[shape_mismatch]`, in its severity's colour."""
    return f"{severity}[{code}]", SEVERITY_STYLES.get(severity, "bold")


def add_headline(page: TextPage, finding: Finding) -> None:
    label = code_label(finding.severity, finding.code)
    page.paragraph(label, (f": {finding.message}", "bold"), hang="  ")


def add_remark(page: TextPage, label: str, remark: str, margin: str = "  ") -> None:
    """Add a line such as `= note: ...` or `= help: ...`."""
    page.paragraph(remark, lead=styled((f"{margin} = ", _MARGIN_STYLE), (f"{label}: ", "bold")))


def _excerpt(source: str, column: int | None) -> tuple[str, int | None]:
    """Return the part of a line around `column`, and how many cells come before that column."""
    line = source.replace("\t", " ").rstrip()
    if column is None or column > len(line) + 1:
        line, column = line.lstrip(), None
    at = column - 1 if column else 0
    before, after = line[:at].lstrip(), line[at:]
    if len(before) + len(after) > _EXCERPT_CHARS:
        if len(before) > _EXCERPT_CHARS // 2:
            before = "..." + before[-(_EXCERPT_CHARS // 2) :]
        if len(after) > (room := _EXCERPT_CHARS - len(before)):
            after = after[:room] + "..."
    before = printable(before)
    return before + printable(after), cell_len(before) if column else None
