"""`clearspan trace ID`: one request as a waterfall, a web page, JSON or OTLP."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from . import options
from .output import CommandError, remark, show, show_json, terminal

if TYPE_CHECKING:
    from ..readers.base import Reader
    from ..tracing.schema import Document


def trace(
    id: options.Id,
    everything: Annotated[
        bool, typer.Option("--all", help="Show every repeat, response, future and log line kept.")
    ] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a self-contained web page to FILE.")
    ] = None,
    otlp: Annotated[bool, typer.Option("--otlp", help="Print the spans as OTLP JSON.")] = False,
    logs: Annotated[
        bool, typer.Option("--logs", help="With --otlp, include what models logged, and profiles.")
    ] = False,
    url: options.Url = None,
    token: options.Token = None,
    state_dir: options.StateDir = None,
    as_json: options.AsJson = False,
) -> None:
    """Show one request step by step, as a waterfall."""
    from ..render.terminal.waterfall import render_trace
    from .open_reader import open_reader

    with open_reader(url, token, state_dir) as reader:
        if otlp and as_json:
            raise CommandError("Give --json or --otlp, not both.")
        document = reader.trace(id)
        if html is not None:
            _write_page(reader, document, html)
    if otlp:
        from importlib.metadata import version

        from ..otlp.json_format import otlp_document

        show_json(otlp_document(document, version("clearspan"), logs=logs), one_line=True)
    elif as_json:
        show_json(document)
    elif html is None:
        show(render_trace(document, terminal().width, everything=everything, flags=reader.flags))


def _write_page(reader: "Reader", document: "Document", file: Path) -> None:
    from ..readers.base import ReadError
    from ..render.html.report import render_html

    baseline, problem = None, ""
    try:
        baseline = reader.get(f"surroundings/{document['span_id']}", start_ns=document["start_ns"])
    except ReadError as error:
        remark(f"The page has no usual times. {error}")
        # The error may name an address or a folder, and the page is made to be shared.
        problem = "So this page cannot tell whether the request was slow."
    try:
        file.write_text(render_html(document, baseline, problem), encoding="utf-8")
    except OSError as error:
        raise CommandError(f"{file} cannot be written: {error.strerror}.") from None
    private = " It holds any logs, source lines and tracebacks." if document["private"] else ""
    remark(f"Wrote {file}.{private}")
