"""`clearspan stats`: the rate, errors and percentiles of a service, by any field."""

from typing import Annotated

import typer

from . import options
from .output import show, show_json, table_width, terminal

_BY_HELP = (
    "Group by model, step, version, instance, client, server, status, code, batch_size, stage or "
    "input:NAME."
)


def stats(
    model: Annotated[
        str, typer.Option(metavar="NAME", help="Only the calls to this model.", show_default=False)
    ] = "",
    by: Annotated[str, typer.Option(metavar="FIELD", help=_BY_HELP)] = "model",
    since: options.WindowSince = None,
    until: options.WindowUntil = None,
    url: options.Url = None,
    token: options.Token = None,
    state_dir: options.StateDir = None,
    as_json: options.AsJson = False,
) -> None:
    """Show the rate, errors, percentiles and tokens of requests, and what changed meanwhile."""
    from ..render.terminal.stats import render_stats
    from .open_reader import open_reader

    with open_reader(url, token, state_dir) as reader:
        document = reader.get("stats", model=model, by=by, since_ns=since, until_ns=until)
    if as_json:
        show_json(document)
    else:
        show(render_stats(document, table_width(terminal())))
