"""The pages that `clearspan ps` prints: the running requests, and each model's rates."""

from collections.abc import Sequence

from rich.cells import cell_len

from ... import wording
from ...analysis.running import busiest_first, servers_of, state_without_steps
from ...tracing.schema import Document
from .name_column import NameColumn
from .page import ID_STYLE, Piece, TextPage, cell, styled

_STATE_STYLES = {"executing": "green", "queued": "yellow", "paused": "magenta"}
_MIN_NAME_COLUMNS = 12
# These are the widths of all columns but the name, with the gaps between them.
_REQUEST_COLUMNS = 54
_RATE_COLUMNS = 54


def add_rates(page: TextPage, rates: Sequence[Document], width: int | None, limit: int) -> None:
    """Add a table of the models' rates. If there are more than `limit`, show the busiest."""
    if len(rates) > limit:
        rates = busiest_first(rates)
    names = [f"{rate['model']} v{rate['version']}" for rate in rates[:limit]]
    servers = {rate["server"] for rate in rates}
    server_column = NameColumn(servers if len(servers) > 1 else (), width)
    columns = _name_columns(names, width and width - _RATE_COLUMNS - server_column.room)

    def add_row(server: Piece, name: Piece, *figures: Piece) -> None:
        left = styled("  ").join([*server_column.cells(server), cell(name, columns)])
        page.row(left, *(cell(figure, 9, right=True) for figure in figures))

    titles = ("SERVER", "MODEL", "REQ/S", "FAIL/S", "LATENCY", "QUEUE", "RUNNING", "QUEUED")
    add_row(*((title, "dim") for title in titles))
    for name, rate in zip(names, rates, strict=False):
        add_row(
            rate["server"],
            name,
            _per_second(rate["requests_per_s"]),
            (_per_second(rate["failures_per_s"]), "red" if rate["failures_per_s"] else ""),
            "-" if rate["mean_ns"] is None else wording.duration(rate["mean_ns"]),
            wording.duration(rate["mean_queue_ns"]) if rate["mean_queue_ns"] else "-",
            str(rate["running"]),
            (str(rate["queued"]), "yellow" if rate["queued"] else ""),
        )
    if len(rates) > limit:
        page.faint(f"… and {wording.counted(len(rates) - limit, 'quieter model')}")


def _per_second(rate: float | None) -> str:
    return "-" if rate is None else f"{rate:.1f}" if 0 < rate < 100 else f"{rate:.0f}"


def add_running(page: TextPage, running: Document, width: int | None) -> None:
    """Add a table of the requests in /debug/running, with a row for each of their steps."""
    for gap in running.get("incomplete", ()):
        page.paragraph((f"This list may be incomplete, because {gap}.", "yellow"))
    requests = running["requests"]
    if not requests:
        page.paragraph("Nothing is running.")
        return
    names = [_step_name(request, step) for request in requests for step in request["steps"] or [{}]]
    is_fleet = len(servers_of(running)) > 1
    server_column = NameColumn([request["server"] for request in requests if is_fleet], width)
    columns = _name_columns(names, width and width - _REQUEST_COLUMNS - server_column.room)

    def add_row(
        id: Piece, age: Piece, server: Piece, name: Piece, state: Piece, *figures: Piece
    ) -> None:
        left = [cell(id, 8), cell(age, 7, right=True), *server_column.cells(server)]
        left += [cell(name, columns), cell(state, 9)]
        right = (cell(f, room, right=True) for f, room in zip(figures, (6, 9, 9), strict=False))
        page.row(styled("  ").join(left), *right)

    titles = ("ID", "AGE", "SERVER", "STEP", "STATE", "SENT", "SILENT", "FUTURES")
    add_row(*((title, "dim") for title in titles))
    for request in requests:
        id: Piece = (wording.short_id(request["span_id"]), ID_STYLE)
        age = wording.duration(request["duration_ns"])
        server = request.get("server", "")
        if not request["steps"]:
            add_row(id, age, server, request["model"] or "-", state_without_steps(request))
            _add_aside(page, request["where"] and f"at {request['where']}")
        for step in request["steps"]:
            add_row(
                id,
                age,
                server,
                _truncate_start(_step_name(request, step), columns),
                (step["state"], _STATE_STYLES.get(step["state"], "")),
                str(step["responses"]),
                wording.duration(step["silent_ns"]),
                str(step["open_futures"]),
            )
            _add_aside(page, step["where"] and f"at {step['where']}")
            id = age = server = ""
        if request["more_steps"]:
            _add_aside(page, f"… and {wording.counted(request['more_steps'], 'more step')}")
        if request["codes"]:
            _add_aside(page, f"findings: {', '.join(request['codes'])}", "yellow")
    if more := running["more_requests"]:
        page.faint(f"… and {wording.counted(more, 'newer request')}")


def _step_name(request: Document, step: Document) -> str:
    asked, running = request["model"], step.get("model", request["model"])
    return str(asked) if running == asked else f"{asked} > {running}"


def _truncate_start(name: str, columns: int) -> str:
    """Cut the start off a long name, since the step matters more than the model above it."""
    return name if len(name) <= columns else f"…{name[1 - columns :]}"


def _name_columns(names: Sequence[str], room: int | None) -> int:
    longest = max(map(cell_len, names), default=0)
    return max(_MIN_NAME_COLUMNS, longest if room is None else min(room, longest))


def _add_aside(page: TextPage, text: str | None, style: str = "dim") -> None:
    if text:
        page.paragraph((text, style), lead=" " * 19)
