"""Prints the timing section of `why`: a headline, notes, and a table of the critical path."""

from ... import wording
from ...tracing.schema import Document
from ..explanation.timing import baseline_note, main_stages, timing_headline, timing_remarks
from ..explanation.tokens import token_facts
from ..stage_wording import stage_label
from .finding import add_remark
from .page import TextPage, cell

_MODEL_COLUMNS = 22
_STAGE_COLUMNS = 16
_TIME_COLUMNS = 9
_BAR_COLUMNS = 16


def add_timing(page: TextPage, verdict: Document) -> None:
    headline = timing_headline(verdict)
    page.blank_line()
    if verdict["slow"]:
        page.paragraph(("slow", "bold yellow"), (headline.removeprefix("slow"), "bold"), hang="  ")
    else:
        page.paragraph(headline)
    for label, remark in timing_remarks(verdict):
        add_remark(page, label, remark)
    page.blank_line()
    _add_critical_path(page, verdict)
    if facts := token_facts(verdict):
        page.labelled_facts(f"Tokens of {verdict['tokens']['model']}", facts)


def _add_critical_path(page: TextPage, verdict: Document) -> None:
    """Add a table of where the time went. The smallest stages are summed in one row."""
    shown, rest_ns = main_stages(verdict)
    total_ns = rest_ns + sum(part["ns"] for part in shown)
    names = [part["model"] or "(request)" for part in shown]
    name_columns = min(_MODEL_COLUMNS, max(map(len, [*names, "CRITICAL PATH"])))

    def add_row(name: str, stage: str, took: str, usual: str, style: str, ns: int = 0) -> None:
        page.row(
            "  ",
            cell((name, style), name_columns),
            "  ",
            cell((stage, style), _STAGE_COLUMNS),
            cell((took, style), _TIME_COLUMNS, right=True),
            cell((usual if verdict["usual"] else "", "dim"), _TIME_COLUMNS, right=True),
            "  ",
            ("█" * round(_BAR_COLUMNS * ns / total_ns), "yellow" if style == "bold" else "blue"),
        )

    add_row("CRITICAL PATH", "", "TOOK", "USUAL", "dim")
    for name, part in zip(names, shown, strict=True):
        usual = "-" if part["usual_ns"] is None else wording.duration(part["usual_ns"])
        style = "bold" if part == verdict["bottleneck"] else ""
        took = wording.duration(part["ns"])
        add_row(name, stage_label(part["stage"]), took, usual, style, part["ns"])
    if rest_ns:
        add_row("all else", "", wording.duration(rest_ns), "", "dim", rest_ns)
    if verdict["usual"]:
        page.faint(baseline_note(verdict), lead="  ")
