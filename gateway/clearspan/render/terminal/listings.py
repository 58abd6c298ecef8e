"""The lists that `clearspan traces` and `clearspan findings` print."""

from collections.abc import Sequence

from rich.cells import cell_len

from clearspan_engines.findings.finding import clip

from ... import wording
from ...analysis.finding_groups import finding_groups
from ...tracing.schema import Document
from ..history_wording import period
from .finding import code_label
from .name_column import NameColumn
from .page import ID_STYLE, STATUS_STYLES, Piece, TextPage, cell, styled

_MIN_WIDTH_FOR_FULL_IDS = 100
_SPAN_ID_CHARS = 16
_STATUS_COLUMNS = len("cancelled")
_TOOK_COLUMNS = 7
_MIN_MODEL_COLUMNS = 12
_CODE_COLUMNS = 22
_MAX_LISTED_CHARS = 600  # `why` and --json have the whole of a longer message.
_MAX_LISTED_SERVERS = 4
_ENTRY_INDENT = wording.SHORT_ID_CHARS + 4
_KINDS = {"grpc_stream": "stream", "internal": "call"}


class TraceTable:
    """A table of requests. Its columns are set once, so that `--follow` keeps them aligned."""

    def __init__(self, traces: Sequence[Document], width: int | None, shared: bool = False) -> None:
        """Size the columns for `traces`. With no width, as in a pipe, nothing is cut short.

        The servers are shown if there are several, or if the traces are from a `shared` store.
        """
        self._shared = shared
        self._servers = _names(traces, "server")
        has_servers = shared or len(self._servers) > 1
        self._server_column = NameColumn(self._servers if has_servers else (), width)
        self._client_column = NameColumn(_names(traces, "client"), width)
        self._truncates = width is not None
        self._time_columns = max((len(wording.clock(t["start_ns"])) for t in traces), default=8)
        names_room = self._server_column.room + self._client_column.room
        is_narrow = width and width - names_room < _MIN_WIDTH_FOR_FULL_IDS
        self._id_columns = wording.SHORT_ID_CHARS if is_narrow else _SPAN_ID_CHARS
        fixed = self._id_columns + self._time_columns + _STATUS_COLUMNS + _TOOK_COLUMNS + 10
        longest = max((cell_len(trace["model"]) for trace in traces), default=0)
        room = (width - names_room if width else 120) - fixed
        self._model_columns = max(_MIN_MODEL_COLUMNS, min(longest, room - _CODE_COLUMNS))
        self._note_columns = max(8, room - self._model_columns)

    def has_columns_for(self, traces: Sequence[Document]) -> bool:
        """Say whether these later rows can be shown without hiding a server or a client."""
        servers = self._servers | _names(traces, "server")
        hides_server = not self._server_column.room and len(servers) > (0 if self._shared else 1)
        hides_client = not self._client_column.room and _names(traces, "client")
        return not (hides_server or hides_client)

    def render(self, traces: Sequence[Document], *, heading: bool = True) -> TextPage:
        page = TextPage()
        if heading:
            titles = ("ID", "TIME", "STATUS", "TOOK", "SERVER", "CLIENT", "MODEL", "WHAT")
            self._add_row(page, *((title, "dim") for title in titles))
        for trace in traces:
            self._add_row(
                page,
                (trace["span_id"][: self._id_columns], ID_STYLE),
                wording.clock(trace["start_ns"]),
                (trace["status"], STATUS_STYLES[trace["status"]]),
                wording.duration(trace["duration_ns"]),
                trace.get("server") or "-",
                trace.get("client") or "-",
                trace["model"] or "-",
                _what_cell(trace),
            )
        return page

    def _add_row(self, page: TextPage, *cells: Piece) -> None:
        id, time, status, took, server, client, model, what = cells
        whole = 0 if self._truncates else styled(model).cell_len
        row = [
            cell(id, self._id_columns),
            cell(time, max(self._time_columns, styled(time).cell_len)),
            cell(status, _STATUS_COLUMNS),
            cell(took, _TOOK_COLUMNS, right=True),
            *self._server_column.cells(server),
            *self._client_column.cells(client),
            cell(model, max(whole, self._model_columns)),
            cell(what, self._note_columns) if self._truncates else styled(what),
        ]
        page.row(styled("  ").join(row))


def _names(traces: Sequence[Document], field: str) -> set[str]:
    """Collect a field's values. The summaries of an earlier release lack some fields."""
    return {trace[field] for trace in traces if trace.get(field)}


def _what_cell(trace: Document) -> Piece:
    codes = dict.fromkeys(filter(None, [trace["code"], *trace["codes"]]))
    if codes and trace["status"] != "ok":
        text = ("load: " if trace["kind"] == "load" else "") + ", ".join(codes)
        return (text, STATUS_STYLES[trace["status"]])
    facts = [_KINDS.get(trace["kind"], trace["kind"])]
    if caller := trace.get("caller"):
        facts.append(f"from {caller}")
    if trace["responses"] > 1:
        facts.append(wording.counted(trace["responses"], "response"))
    return (", ".join(filter(None, [*facts, trace["request_id"]])), "dim")


def render_findings(
    findings: Sequence[Document], flags: str = "", servers: Sequence[Document] = ()
) -> TextPage:
    """List findings grouped by code: errors first, and then the most frequent.

    If they come from several `servers`, each says which have it.
    """
    gone = {server["server"] for server in servers if not server["answered"]}
    page = TextPage()
    for group in finding_groups(findings):
        page.blank_line()
        label = code_label(group.severity, group.code)
        page.paragraph(label, f" {wording.how_often(group.total)}")
        for finding in group.entries:
            _add_entry(page, finding)
            if len(servers) > 1:
                page.faint(_servers_line(finding, gone), lead=" " * _ENTRY_INDENT)
    page.blank_line()
    page.row(("For the cause of one: ", "dim"), f"clearspan why ID{flags}")
    return page


def _add_entry(page: TextPage, finding: Document) -> None:
    id = cell((wording.short_id(finding["span_id"]) or "-", ID_STYLE), wording.SHORT_ID_CHARS)
    lead = styled("  ", id, "  ")
    page.paragraph(clip(finding["message"], _MAX_LISTED_CHARS), lead=lead)
    when = period(finding["first_ns"], finding["last_ns"])
    facts = [
        f"{wording.how_often(finding['count'])} {when}",
        str(finding["context"].get("where", "")),
        "muted" if finding["context"].get("muted") else "",
    ]
    page.faint(" · ".join(filter(None, facts)), lead=" " * _ENTRY_INDENT)


def _servers_line(finding: Document, gone: set[str]) -> str:
    def listed(servers: Sequence[Document]) -> str:
        names = []
        for server in servers[:_MAX_LISTED_SERVERS]:
            notes = [wording.how_often(server["count"])] if len(servers) > 1 else []
            notes += ["gone"] if server["server"] in gone else []
            names.append(server["server"] + (f" ({', '.join(notes)})" if notes else ""))
        more = len(servers) - len(names)
        return ", ".join(names) + (f" and {more} more" if more else "")

    relays = finding["relayed_by"]
    return f"on {listed(finding['servers'])}" + (
        f" · relayed by {listed(relays)}" if relays else ""
    )
