"""`clearspan why [ID]`: why a request failed or was slow."""

from typing import TYPE_CHECKING, Annotated

import typer

from . import options
from .output import show, show_json

if TYPE_CHECKING:
    from .reader import Reader


def why(
    id: Annotated[
        str | None,
        typer.Argument(metavar="[ID]", help=f"{options.ID_HELP} [default: the latest failure]"),
    ] = None,
    url: options.Url = None,
    token: options.Token = None,
    state_dir: options.StateDir = None,
    as_json: options.AsJson = False,
) -> None:
    """Say why a request failed, or why it was slow."""
    from ..analysis.verdict import verdict_document
    from ..render.terminal.why import render_why
    from ..tracing.schema import SCHEMA
    from .open_reader import open_reader

    with open_reader(url, token, state_dir) as reader:
        id = _latest_failure(reader) if id is None else id
        if id is None:
            if as_json:
                show_json({"schema": SCHEMA, "verdict": None, "cause": None, "findings": []})
            else:
                show("No recorded request has failed. `clearspan traces` lists the latest.")
            return
        trace = reader.trace(id)
        baseline = reader.get(f"surroundings/{trace['span_id']}", start_ns=trace["start_ns"])
    if as_json:
        show_json(verdict_document(trace, baseline))
    else:
        show(render_why(trace, baseline, reader.flags))


def _latest_failure(reader: "Reader") -> str | None:
    for status in ("error", "flagged"):
        if found := reader.get("traces", status=status, limit=1)["traces"]:
            return str(found[0]["span_id"])
    return None
