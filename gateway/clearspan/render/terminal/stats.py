"""The table that `clearspan stats` prints."""

from collections.abc import Sequence

from rich.cells import cell_len

from clearspan_engines.findings.finding import name_list

from ... import wording
from ...text import printable
from ...tracing.schema import Document
from ..history_wording import period
from ..token_wording import PERCENTILES, cached_share, token_time
from .history import add_changes, add_gaps
from .page import Piece, TextPage, cell, styled

_BARS = "▁▂▃▄▅▆▇█"
_MIN_KEY_COLUMNS = 12
_MIN_TREND_COLUMNS = 5
_GAP = "  "


def render_stats(document: Document, width: int | None) -> TextPage:
    """Lay the groups out in `width` columns. With no width, as in a pipe, nothing is cut short."""
    page = TextPage()
    add_gaps(page, document)
    subject = f" to `{document['model']}`" if document["model"] else ""
    if document["groups"]:
        page.faint(f"Requests{subject} {period(document['first_ns'], document['last_ns'])}")
        _add_table(page, document, width)
        _add_token_table(page, document, width)
    elif document["first_ns"]:
        page.paragraph(f"No request{subject} in the window has the field `{document['by']}`.")
        if document["by"].startswith("input:") and document["inputs"]:
            page.paragraph(f"Their inputs are {name_list(document['inputs'])}.")
    else:
        since = wording.clock(document["since_ns"])
        page.paragraph(f"There is no request{subject} since {since}. --since looks further back.")
    add_changes(page, document["changes"])
    return page


def sparkline(trend: Sequence[Document], columns: int) -> str:
    """Draw the 90th percentile over time, from zero up. A stretch with no request is blank."""
    stride = -(-len(trend) // columns)
    stretches = (trend[start : start + stride] for start in range(0, len(trend), stride))
    values = [max(each["p90_ns"] for each in stretch) for stretch in stretches]
    highest = max([1, *values])
    return "".join(_BARS[round((len(_BARS) - 1) * ns / highest)] if ns else " " for ns in values)


def _add_table(page: TextPage, document: Document, width: int | None) -> None:
    groups = document["groups"]
    keys = [printable(group["key"]) or "-" for group in groups]
    title = _key_title(document)
    figures = [_figures(group) for group in groups]
    widths = {name: max(len(name), *(len(row[name]) for row in figures)) for name in figures[0]}
    room = (width or 1000) - sum(len(_GAP) + columns for columns in widths.values()) - len(_GAP)
    longest = max(map(cell_len, [title, *keys]))
    key_columns = min(longest, max(_MIN_KEY_COLUMNS, room - _MIN_TREND_COLUMNS))
    trend_columns = max(_MIN_TREND_COLUMNS, room - key_columns)

    def add_row(key: Piece, cells: dict[str, Piece], trend: Piece) -> None:
        aligned = (cell(cells[name], columns, right=True) for name, columns in widths.items())
        page.row(styled(_GAP).join([cell(key, key_columns), *aligned, styled(trend)]))

    trend_title = "P90 TREND" if trend_columns >= len("P90 TREND") else "TREND"
    add_row((title, "dim"), {name: (name, "dim") for name in widths}, (trend_title, "dim"))
    for key, group, row in zip(keys, groups, figures, strict=True):
        errors = (row["ERRORS"], "red" if group["errors"] else "")
        trend = (sparkline(group["trend"], trend_columns), "blue")
        add_row(_without_middle(key, key_columns), {**row, "ERRORS": errors}, trend)
    if "critical_path_share" in groups[0]:
        page.faint("PATH is its share of the critical path. BUSY is that of its instances' time.")


def _add_token_table(page: TextPage, document: Document, width: int | None) -> None:
    groups = [group for group in document["groups"] if "tokens" in group]
    if not groups:
        return
    keys = [_key_title(document), *(printable(group["key"]) or "-" for group in groups)]
    figures = [_token_figures(group["tokens"]) for group in groups]
    rows = [{name: name for name in figures[0]}, *figures]
    widths = {name: max(len(row[name]) for row in rows) for name in figures[0]}
    room = (width or 1000) - sum(len(_GAP) + columns for columns in widths.values())
    key_columns = min(max(map(cell_len, keys)), max(_MIN_KEY_COLUMNS, room))
    page.heading("Tokens")
    for key, row in zip(keys, rows, strict=True):
        style = "dim" if row is rows[0] else ""
        aligned = (cell((row[name], style), widths[name], right=True) for name in widths)
        name_cell = cell((_without_middle(key, key_columns), style), key_columns)
        page.row(styled(_GAP).join([name_cell, *aligned]))
    page.faint(
        "TTFT is the time to the first token, with the queue. TPOT is the time for each later "
        "one. CACHED is the share of the input that the prefix cache supplied."
    )


def _key_title(document: Document) -> str:
    return str(document["by"] if ":" in document["by"] else document["by"].upper())


def _token_figures(tokens: Document) -> dict[str, str]:
    return {
        "INPUT": f"{tokens['input']:,}",
        "CACHED": cached_share(tokens),
        "OUTPUT": f"{tokens['output']:,}",
        **{
            f"{title} P{percentile}": token_time(tokens[name], percentile)
            for title, name in (("TTFT", "first_token"), ("TPOT", "per_token"))
            for percentile in PERCENTILES
        },
    }


def _figures(group: Document) -> dict[str, str]:
    figures = {
        "COUNT": f"{group['count']:,}",
        "PER S": wording.rate(group["rate"]),
        "ERRORS": wording.percent(group["errors"] / group["count"]) if group["errors"] else "0",
        **{f"P{share}": wording.duration(group[f"p{share}_ns"]) for share in (50, 90, 99)},
    }
    for title, name in (("PATH", "critical_path_share"), ("BUSY", "busy")):
        if name in group:
            figures[title] = "-" if group[name] is None else wording.percent(group[name])
    return figures


def _without_middle(key: str, columns: int) -> str:
    """Shorten a key in its middle, since names often differ only at one end."""
    if len(key) <= columns:
        return key
    return f"{key[: (columns - 1) // 2]}…{key[-(columns // 2) :]}"
