"""The page that `clearspan trace` prints: a bar for each span, with what it did below it."""

from collections.abc import Iterator

from rich.text import Text

from ... import wording
from ...analysis.tree import SpanNode, tree_of
from ...tracing.schema import Document
from ..details import details_of, notable_rows
from ..outline import finding_of, outcome_of, queue_of, rows_below, title_of
from .finding import add_headline
from .headers import add_header
from .page import STATUS_STYLES, TextPage, cell, styled

_TONE_STYLES = {"error": "red", "warning": "yellow", "faint": "dim", "": ""}
_TIME_COLUMNS = 8
_LABEL_COLUMNS = 8
_MAX_BAR_COLUMNS = 60
_MAX_GUIDE_CHARS = 24
_Row = SpanNode | str  # A row is a span, or a line that says which spans are left out.


def render_trace(
    trace: Document, width: int, *, everything: bool = False, flags: str = ""
) -> TextPage:
    """Render a trace. `everything` is --all, and `flags` goes on the suggested command."""
    page = TextPage()
    add_header(page, trace)
    page.blank_line()
    _Waterfall(page, tree_of(trace), width, everything).draw()
    for finding in trace["findings"]:
        page.blank_line()
        add_headline(page, finding_of(finding))
    if trace["findings"]:
        page.blank_line()
        id = wording.short_id(trace["span_id"])
        page.row(("For the cause: ", "dim"), f"clearspan why {id}{flags}")
    return page


class _Waterfall:
    """Lays out a span tree as rows, sizes the columns to them, and draws them on a page."""

    def __init__(self, page: TextPage, root: SpanNode, width: int, everything: bool) -> None:
        self._page, self._root, self._everything = page, root, everything
        self._total_ns = max(1, max(node.end_ns for node in root.walk()) - root.start_ns)
        self._rows = list(self._lay_out(root, "", ""))
        longest = max(
            len(branch) + styled(*title_of(row)).cell_len
            for row, branch, _ in self._rows
            if isinstance(row, SpanNode)
        )
        self._name_columns = max(12, min(longest + 1, width // 2))
        room = width - self._name_columns - _TIME_COLUMNS - 2
        self._bar_columns = max(10, min(_MAX_BAR_COLUMNS, room))

    def draw(self) -> None:
        end = cell((wording.duration(self._total_ns), "dim"), self._bar_columns - 1, right=True)
        self._page.row(" " * (self._name_columns + _TIME_COLUMNS + 2), ("0", "dim"), end)
        for row, branch, guide in self._rows:
            if isinstance(row, SpanNode):
                self._draw_span(row, branch, guide)
            else:
                self._page.paragraph((row, "dim"), lead=(branch, "dim"), hang=(guide, "dim"))

    def _lay_out(self, node: _Row, branch: str, guide: str) -> Iterator[tuple[_Row, str, str]]:
        """Yield each row, with the tree lines that lead to it and those that pass below it."""
        yield node, branch, guide
        rows = self._shown_below(node) if isinstance(node, SpanNode) else []
        guide = guide[: _MAX_GUIDE_CHARS - 2]
        for row in rows:
            fork, trunk = ("└ ", "  ") if row is rows[-1] else ("├ ", "│ ")
            yield from self._lay_out(row, guide + fork, guide + trunk)

    def _shown_below(self, node: SpanNode) -> list[_Row]:
        """Pick the rows to show, and count the rest in a last one."""
        rows = rows_below(node)
        if self._everything:
            return list(rows)
        kept = notable_rows(rows)
        shown: list[_Row] = [row for row in rows if row in kept]
        if hidden := [row.name for row in rows if row not in kept]:
            names = ", ".join(dict.fromkeys(hidden))
            shown.append(f"… {len(hidden):,} more of {names}; --all shows them")
        return shown

    def _draw_span(self, node: SpanNode, branch: str, guide: str) -> None:
        name, suffix = title_of(node)
        outcome = outcome_of(node)
        style = "" if outcome == "ok" else STATUS_STYLES[outcome]
        weight = "bold " if node.kind == "model" else ""
        title = styled((branch, "dim"), (name, (weight + style).strip()), (suffix, "dim"))
        self._page.row(
            cell(title, self._name_columns),
            cell(wording.duration(node.duration_ns), _TIME_COLUMNS, right=True),
            "  ",
            self._bar(node, STATUS_STYLES[outcome]),
        )
        margin = (guide + ("│ " if rows_below(node) else "  "), "dim")
        previous = None
        whole_name = [("name", name + suffix, "")] if title.cell_len > self._name_columns else []
        for label, text, tone in (*whole_name, *self._details(node)):
            heading = cell(("" if label == previous else label, "dim"), _LABEL_COLUMNS)
            hang = styled(margin, " " * (_LABEL_COLUMNS + 2))
            self._page.paragraph(
                (text, _TONE_STYLES[tone]), lead=styled(margin, heading), hang=hang
            )
            previous = label

    def _details(self, node: SpanNode) -> Iterator[tuple[str, str, str]]:
        yield from details_of(node, self._root.start_ns, everything=self._everything)
        # The outcome is given in words too, since colour may be off.
        if node.is_running:
            yield "state", "running", ""
        elif node.error and not any(row.error == node.error for row in rows_below(node)):
            codes = [event["attributes"]["code"] for event in node.events("finding")]
            if node.error not in codes:
                yield "ended", node.error, "error" if outcome_of(node) == "error" else ""

    def _bar(self, node: SpanNode, style: str) -> Text:
        def column(at_ns: int) -> int:
            share = (at_ns - self._root.start_ns) / self._total_ns
            return max(0, min(self._bar_columns, round(share * self._bar_columns)))

        start, end = column(node.start_ns), column(node.end_ns)
        if start == end:
            return styled(" " * min(start, self._bar_columns - 1), ("▏", style))
        queue = queue_of(node)
        begun = min(end, max(start, column(queue.end_ns))) if queue else start
        return styled(" " * start, ("░" * (begun - start), style), ("█" * (end - begun), style))
