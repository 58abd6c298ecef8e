"""The table of a critical path's stages."""

from ... import wording
from ...tracing.schema import Document
from ..stage_wording import stage_label
from .page import TextPage, cell

_MODEL_COLUMNS = 22
_STAGE_COLUMNS = 16
_TIME_COLUMNS = 9
_BAR_COLUMNS = 16
_MIN_SHARE = 0.02


def add_critical_path(page: TextPage, verdict: Document) -> None:
    """Add a table of where the time went. The smallest stages are summed in one row."""
    path = verdict["critical_path"]
    total_ns = sum(part["ns"] for part in path)
    shown = [part for part in path if part["ns"] >= _MIN_SHARE * total_ns]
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
    if rest_ns := total_ns - sum(part["ns"] for part in shown):
        add_row("all else", "", wording.duration(rest_ns), "", "dim", rest_ns)
    if verdict["usual"]:
        page.faint(f"Usual is the median of {_describe_peers(verdict)}.", lead="  ")


def _describe_peers(verdict: Document) -> str:
    usual, change = verdict["usual"], verdict["change"]
    text = f"{wording.counted(usual['requests'], 'request')} to {verdict['model']}"
    if usual["like_size"]:
        text += " of like size"
    if change:
        text += f", from before the {'deploy' if change['kind'] == 'deploy' else 'slowdown'}"
    return text + (", as sampled in the history" if usual["source"] == "history" else "")
