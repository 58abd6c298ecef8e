"""`clearspan capture [ID]`: lists captured requests, or shows or saves the tensors of one."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from . import options
from .output import CommandError, remark, show, show_json

if TYPE_CHECKING:
    from ..replay.capture_source import CaptureSource
    from ..storage.captures import CapturedCall


def capture(
    id: Annotated[
        str | None, typer.Argument(metavar="[ID]", help=options.ID_HELP, show_default=False)
    ] = None,
    step: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Show this model's call. [default: the client's]"),
    ] = None,
    npz: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the tensors, for `numpy.load`.")
    ] = None,
    model: options.Model = "",
    limit: options.Limit = 20,
    url: options.Url = None,
    token: options.Token = None,
    state_dir: options.StateDir = None,
    as_json: options.AsJson = False,
) -> None:
    """Show or save a captured request's tensors, or list the captures."""
    from ..render.terminal.captures import PREVIEW_VALUES, render_capture
    from ..replay.capture_document import capture_document
    from ..replay.lookup import find_capture
    from .open_reader import open_captures

    if id is None and (step or npz):
        raise typer.BadParameter("--step and --npz need an ID. Without them, IDs are listed.")
    with open_captures(url, token, state_dir) as (reader, source):
        if id is None:
            _list(source, model, limit, reader.flags, as_json=as_json)
            return
        found = find_capture(reader, source, id)
        call = found.call_of(step or model or found.capture.request.model)
        keys = _save(npz, call) if npz else []
    if as_json:
        saved = {"npz": str(npz), "npz_keys": keys} if npz else {}
        show_json(capture_document(found.capture, call, None) | saved)
    elif not npz:
        show(render_capture(capture_document(found.capture, call, PREVIEW_VALUES), reader.flags))
    else:
        from clearspan_engines.findings.finding import name_list

        from ..render.terminal.page import styled

        show(styled(f"Saved {name_list(keys)} to {npz}."))


def _list(source: "CaptureSource", model: str, limit: int, flags: str, *, as_json: bool) -> None:
    from msgspec import to_builtins

    from ..render.terminal.captures import render_capture_list
    from ..render.terminal.page import styled
    from ..replay.capture_source import explain_no_captures, list_captures
    from ..tracing.schema import SCHEMA

    summaries, mode = list_captures(source, model, limit)
    captures = to_builtins(summaries)
    if as_json:
        show_json({"schema": SCHEMA, "mode": mode or None, "captures": captures})
    elif captures:
        show(render_capture_list(captures[::-1], flags))
    else:
        show(styled(explain_no_captures(source, model, mode)))


def _save(file: Path, call: "CapturedCall") -> list[str]:
    from ..replay.capture_document import keyed_tensors
    from ..replay.npz import write_npz

    try:
        keys = write_npz(file, keyed_tensors(call))
    except OSError as error:
        raise CommandError(f"Cannot write {file}: {error.strerror or error}.") from None
    if call.answers.count and (reason := call.why_no_outputs()):
        remark(f"note: only its inputs are saved: {reason}")
    return keys
