"""`clearspan ps`: the running requests, once or live."""

import time
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from . import options
from .output import show, show_json, table_width, terminal

if TYPE_CHECKING:
    from rich.console import Console

    from ..readers.base import Reader
    from ..render.terminal.page import TextPage
    from ..tracing.schema import Document

_WATCH_SECS = 1.0
_READINGS_PER_RATE = 6


def ps(
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Keep it live, with each model's rates.")
    ] = False,
    limit: options.Limit = 20,
    local: options.Local = False,
    url: options.Url = None,
    token: options.Token = None,
    as_json: options.AsJson = False,
) -> None:
    """Show the running requests, and the line that each is on.

    The oldest come first. SENT counts a step's responses, and SILENT is the time since its last.
    If servers share a Redis, this covers all of them.
    With --watch, --json prints a line each second.
    """
    from ..render.terminal.activity import add_running
    from ..render.terminal.page import TextPage
    from .open_reader import open_reader

    query = {"limit": limit, "local": local or None}
    with open_reader(url, token) as reader:
        if watch:
            _show_live(_readings(reader, query), terminal(), as_json)
        running = reader.get("running", **query)
    if as_json:
        show_json(running)
    else:
        page = TextPage()
        add_running(page, running, table_width(terminal()))
        show(page)


def _readings(reader: "Reader", query: dict[str, Any]) -> Iterator["Document | None"]:
    """Poll /debug/running forever, adding recent `rates`. Yield None while the server is down."""
    from ..analysis.running import rates_between

    asked_at = time.monotonic()
    recent = deque([reader.get("running", **query)], maxlen=_READINGS_PER_RATE)
    while True:
        yield recent[-1] | {"rates": rates_between(recent[0], recent[-1])} if recent else None
        # A fleet takes a moment to answer, which counts towards the interval.
        time.sleep(max(0, asked_at + _WATCH_SECS - time.monotonic()))
        asked_at = time.monotonic()
        if running := reader.poll("running", **query):
            recent.append(running)
        else:
            recent.clear()


def _show_live(readings: Iterator["Document | None"], console: "Console", as_json: bool) -> None:
    from rich.live import Live

    if as_json:
        for running in filter(None, readings):
            show_json(running, one_line=True)
    elif console.is_terminal and not console.is_dumb_terminal:
        # This comes before the live screen, which would erase an error's message.
        first = _frame(next(readings), console)
        with Live(first, console=console, screen=True, auto_refresh=False) as live:
            for reading in readings:
                live.update(_frame(reading, console), refresh=True)
    else:
        for reading in readings:
            show(_frame(reading, console))
            show("")


def _frame(running: "Document | None", console: "Console") -> "TextPage":
    from ..render.terminal.activity import add_rates, add_running
    from ..render.terminal.page import TextPage

    page = TextPage()
    secs = (_READINGS_PER_RATE - 1) * _WATCH_SECS
    legend = f"  Rates and mean times over the last {secs:.0f} s. Ctrl-C stops."
    page.paragraph((time.strftime("%H:%M:%S"), "bold"), (legend, "dim"))
    page.blank_line()
    if running is None:
        page.paragraph(("The server has stopped answering. Waiting for it.", "yellow"))
        return page
    rows = console.height // 2 if console.is_terminal else len(running["rates"])
    add_rates(page, running["rates"], table_width(console), rows)
    page.blank_line()
    add_running(page, running, table_width(console))
    return page
