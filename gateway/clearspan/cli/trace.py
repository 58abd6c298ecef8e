"""`clearspan trace ID`."""

from typing import Annotated

import typer

from . import options


def trace(
    id: options.Id,
    everything: Annotated[
        bool, typer.Option("--all", help="Show every repeat, response, future and log line kept.")
    ] = False,
    url: options.Url = None,
    token: options.Token = None,
    state_dir: options.StateDir = None,
    as_json: options.AsJson = False,
) -> None:
    """Show one request step by step, as a waterfall."""
    from ..diagnosis.waterfall import render_trace
    from .output import show, show_json, terminal
    from .reader import reading

    with reading(url, token, state_dir) as reader:
        document = reader.trace(id)
    if as_json:
        show_json(document)
    else:
        show(render_trace(document, terminal().width, everything=everything, flags=reader.flags))
