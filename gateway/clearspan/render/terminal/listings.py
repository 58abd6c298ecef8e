"""The lists that `clearspan traces` and `clearspan findings` print."""

from collections.abc import Sequence

from rich.cells import cell_len

from clearspan_engines.findings.finding import clip

from ...tracing.schema import Document
from .. import wording
from .page import ID_STYLE, SEVERITY_STYLES, STATUS_STYLES, Piece, TextPage, cell, styled

_MIN_WIDTH_FOR_FULL_IDS = 100
_SPAN_ID_CHARS = 16
_STATUS_COLUMNS = len("cancelled")
_TOOK_COLUMNS = 7
_MIN_MODEL_COLUMNS = 12
_CODE_COLUMNS = 22
_MAX_LISTED_CHARS = 600  # `why` and --json have the whole of a longer message.
_KINDS = {"grpc_stream": "stream", "internal": "call"}


class TraceTable:
    """A table of requests. Its columns are set once, so that `--follow` keeps them aligned."""

    def __init__(self, traces: Sequence[Document], width: int | None) -> None:
        """Size the columns for `traces`. With no width, as in a pipe, nothing is cut short."""
        self._truncates = width is not None
        self._time_columns = max((len(wording.clock(t["start_ns"])) for t in traces), default=8)
        self._id_columns = (
            wording.SHORT_ID_CHARS if width and width < _MIN_WIDTH_FOR_FULL_IDS else _SPAN_ID_CHARS
        )
        fixed = self._id_columns + self._time_columns + _STATUS_COLUMNS + _TOOK_COLUMNS + 10
        longest = max((cell_len(trace["model"]) for trace in traces), default=0)
        room = (width or 120) - fixed
        self._model_columns = max(_MIN_MODEL_COLUMNS, min(longest, room - _CODE_COLUMNS))
        self._note_columns = max(8, room - self._model_columns)

    def render(self, traces: Sequence[Document], *, heading: bool = True) -> TextPage:
        page = TextPage()
        if heading:
            titles = ("ID", "TIME", "STATUS", "TOOK", "MODEL", "WHAT")
            self._add_row(page, *((title, "dim") for title in titles))
        for trace in traces:
            self._add_row(
                page,
                (trace["span_id"][: self._id_columns], ID_STYLE),
                wording.clock(trace["start_ns"]),
                (trace["status"], STATUS_STYLES[trace["status"]]),
                wording.duration(trace["duration_ns"]),
                trace["model"] or "-",
                _what_cell(trace),
            )
        return page

    def _add_row(self, page: TextPage, *cells: Piece) -> None:
        id, time, status, took, model, what = cells
        whole = 0 if self._truncates else styled(model).cell_len
        row = [
            cell(id, self._id_columns),
            cell(time, max(self._time_columns, styled(time).cell_len)),
            cell(status, _STATUS_COLUMNS),
            cell(took, _TOOK_COLUMNS, right=True),
            cell(model, max(whole, self._model_columns)),
            cell(what, self._note_columns) if self._truncates else styled(what),
        ]
        page.row(styled("  ").join(row))


def _what_cell(trace: Document) -> Piece:
    codes = dict.fromkeys(filter(None, [trace["code"], *trace["codes"]]))
    if codes and trace["status"] != "ok":
        text = ("load: " if trace["kind"] == "load" else "") + ", ".join(codes)
        return (text, STATUS_STYLES[trace["status"]])
    facts = [_KINDS.get(trace["kind"], trace["kind"])]
    if trace["responses"] > 1:
        facts.append(wording.counted(trace["responses"], "response"))
    return (", ".join(filter(None, [*facts, trace["request_id"]])), "dim")


def render_findings(findings: Sequence[Document], flags: str = "") -> TextPage:
    """List findings grouped by code: errors first, and then the most frequent."""
    groups: dict[tuple[str, str], list[Document]] = {}
    for finding in sorted(findings, key=lambda finding: -finding["count"]):
        groups.setdefault((finding["severity"], finding["code"]), []).append(finding)
    totals = {key: sum(finding["count"] for finding in group) for key, group in groups.items()}
    ranks = list(SEVERITY_STYLES)
    page = TextPage()
    for key in sorted(groups, key=lambda key: (ranks.index(key[0]), -totals[key])):
        severity, code = key
        page.blank_line()
        label = (f"{severity}[{code}]", SEVERITY_STYLES[severity])
        page.paragraph(label, f" {_how_often(totals[key])}")
        for finding in groups[key]:
            _add_entry(page, finding)
    page.blank_line()
    page.row(("For the cause of one: ", "dim"), f"clearspan why ID{flags}")
    return page


def _add_entry(page: TextPage, finding: Document) -> None:
    id = cell((wording.short_id(finding["span_id"]) or "-", ID_STYLE), wording.SHORT_ID_CHARS)
    lead = styled("  ", id, "  ")
    page.paragraph(clip(finding["message"], _MAX_LISTED_CHARS), lead=lead)
    first, last = wording.clock(finding["first_ns"]), wording.clock(finding["last_ns"])
    when = f"at {last}" if first == last else f"from {first} to {last}"
    facts = [f"{_how_often(finding['count'])} {when}", str(finding["context"].get("where", ""))]
    page.faint(" · ".join(filter(None, facts)), lead=" " * lead.cell_len)


def _how_often(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"
