"""`clearspan traces`: lists the latest requests, and can follow new ones."""

import time
from collections.abc import Iterator
from enum import StrEnum
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any

import typer

from . import options
from .output import remark, show, show_json, table_width, terminal

if TYPE_CHECKING:
    from ..readers.base import Reader
    from ..tracing.schema import Document

_POLL_SECS = 0.5
_MAX_PER_POLL = 1000
# Records reach a store a little after they end, and not in order if several servers share it.
_LATE_NS = 2 * 10**9


StatusFilter = StrEnum("StatusFilter", ["ok", "flagged", "error", "cancelled", "running"])


def traces(
    model: options.Model = "",
    status: Annotated[
        StatusFilter | None, typer.Option(help="Only those with this outcome.")
    ] = None,
    code: options.Code = "",
    client: Annotated[
        str, typer.Option(metavar="NAME", help="Only from this client.", show_default=False)
    ] = "",
    min_duration: Annotated[
        int | None,
        typer.Option(
            metavar="TIME", parser=options.parse_duration, help="Only this slow: 250ms, 2s."
        ),
    ] = None,
    since: options.Since = None,
    until: Annotated[
        int | None, typer.Option(metavar="WHEN", parser=options.parse_time, help="Only up to then.")
    ] = None,
    limit: options.Limit = 20,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on listing requests as they end.")
    ] = False,
    url: options.Url = None,
    token: options.Token = None,
    state_dir: options.StateDir = None,
    as_json: options.AsJson = False,
) -> None:
    """List the latest requests, the newest last.

    A request that went through a remote model is listed once.
    With --follow, --json prints one request on each line.
    """
    from ..render.terminal.listings import TraceTable
    from .open_reader import open_reader

    query = {
        "model": model,
        "status": status and status.value,
        "code": code,
        "client": client,
        "min_duration_ns": min_duration,
        "since_ns": since,
        "until_ns": until,
    }
    width = table_width(terminal())
    with open_reader(url, token, state_dir) as reader:
        if follow:
            first = reader.get("traces", **query, limit=max(limit, _MAX_PER_POLL))
            table = None
            sized_for: list[Document] = []
            for fresh in _follow(reader, query, first["traces"], limit):
                if as_json:
                    for trace in fresh:
                        show_json(trace, one_line=True)
                elif table is not None and table.has_columns_for(fresh):
                    show(table.render(fresh, heading=False))
                else:
                    sized_for += fresh
                    table = TraceTable(sized_for, width, "shared" in first)
                    show(table.render(fresh))
        document = reader.get("traces", **query, limit=limit)
    for gap in document.get("incomplete", ()):
        remark(f"This list may be incomplete, because {gap}.")
    if as_json:
        show_json(document)
    elif listed := document["traces"][::-1]:
        show(TraceTable(listed, width, "shared" in document).render(listed))
    elif "incomplete" not in document:
        show("No recorded request matches." if any(query.values()) else "Nothing is recorded yet.")


def _follow(
    reader: "Reader", query: dict[str, Any], found: list["Document"], limit: int
) -> Iterator[list["Document"]]:
    """Yield the latest `limit` of `found`, and then each poll's new ones, oldest first.

    It goes on through a restart of the server.
    """

    def is_listable(trace: "Document") -> bool:
        return bool(query["status"] == "running" or trace["status"] != "running")

    found = list(filter(is_listable, _drop_before_clock_step(found)))
    yield found[:limit][::-1]
    seen = {trace["span_id"]: _end_ns(trace) for trace in found}
    # Requests that ended before this time are never listed, even if they have not been seen.
    floor_ns = min(seen.values(), default=0)
    is_down = False
    held: set[str] = set()
    while True:
        time.sleep(_POLL_SECS)
        floor_ns = max(floor_ns, max(seen.values(), default=0) - _LATE_NS, query["since_ns"] or 0)
        seen = {id: at_ns for id, at_ns in seen.items() if at_ns >= floor_ns}
        answer = reader.poll("traces", **query | {"since_ns": floor_ns}, limit=_MAX_PER_POLL)
        if answer is None and not is_down:
            remark("The server has stopped answering. Waiting for it.")
        is_down = answer is None
        found = _drop_before_clock_step(answer["traces"]) if answer else []
        listable = list(filter(is_listable, found))
        unseen = [trace for trace in listable if trace["span_id"] not in seen]
        # A node's part can reach the store just before its caller, which then replaces it in the
        # list. So a part is shown only if it is still listed at the next poll.
        held = {trace["span_id"] for trace in unseen if trace.get("caller")} - held
        fresh = [trace for trace in unseen if trace["span_id"] not in held]
        seen |= {trace["span_id"]: _end_ns(trace) for trace in fresh}
        if len(found) == _MAX_PER_POLL and len(unseen) == len(listable):
            remark("Requests are ending faster than they can be listed, so some are left out.")
        if fresh:
            yield fresh[::-1]
        elif answer and (latest := reader.poll("traces", **query, limit=limit)):
            newest = next(filter(is_listable, latest["traces"]), None)
            if newest and _end_ns(newest) < floor_ns:  # The server's clock has stepped back.
                seen, floor_ns = {}, _end_ns(newest) - _LATE_NS


def _drop_before_clock_step(traces: list["Document"]) -> list["Document"]:
    """Leave out what was recorded before the clock stepped back, which a listing has last."""
    for position, (newer, older) in enumerate(pairwise(traces), 1):
        if _end_ns(older) > _end_ns(newer) + _LATE_NS:
            return traces[:position]
    return traces


def _end_ns(trace: "Document") -> int:
    return int(trace["start_ns"] + trace["duration_ns"])
