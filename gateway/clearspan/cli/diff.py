"""`clearspan diff A B`: where two requests first differ."""

from typing import Annotated

import typer

from . import options
from .output import show, show_json, terminal


def diff(
    a: Annotated[str, typer.Argument(metavar="A", help="The ID of one request, say a good one.")],
    b: Annotated[str, typer.Argument(metavar="B", help="The ID of another.")],
    url: options.Url = None,
    token: options.Token = None,
    state_dir: options.StateDir = None,
    as_json: options.AsJson = False,
) -> None:
    """Find the first step at which two requests differ.

    Versions, code and config come first, then shapes, batches, outcomes and times. Tensor values
    are not compared.
    """
    from ..analysis.divergence import diff_document
    from ..render.terminal.diff import render_diff
    from .open_reader import open_reader

    with open_reader(url, token, state_dir) as reader:
        document = diff_document(reader.trace(a), reader.trace(b))
    if as_json:
        show_json(document)
    else:
        show(render_diff(document, terminal().width))
