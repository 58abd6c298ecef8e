"""`clearspan why`: why a request failed or was slow, or what is wrong with a model's service."""

from typing import TYPE_CHECKING, Annotated

import typer

from ..time_arguments import format_time
from . import options
from .output import CommandError, show, show_json

if TYPE_CHECKING:
    from ..readers.base import Reader


def why(
    id: Annotated[
        str | None,
        typer.Argument(metavar="[ID]", help=f"{options.ID_HELP} [default: the latest failure]"),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Diagnose all the requests to this model, and not one."),
    ] = None,
    since: options.WindowSince = None,
    until: options.WindowUntil = None,
    url: options.Url = None,
    token: options.Token = None,
    state_dir: options.StateDir = None,
    as_json: options.AsJson = False,
) -> None:
    """Say why a request failed or was slow. With --model, say what is wrong with a service."""
    from .open_reader import open_reader

    with open_reader(url, token, state_dir) as reader:
        if model is None and (since or until):
            raise CommandError("--since and --until need --model, since they choose its requests.")
        if model is None:
            _explain_request(reader, id, as_json)
        elif id is not None:
            raise CommandError("Give an ID or --model, not both.")
        elif not model:
            raise CommandError("The model's name is empty. `clearspan stats` lists those in use.")
        else:
            _diagnose(reader, model, since, until, as_json)


def _diagnose(
    reader: "Reader", model: str, since: int | None, until: int | None, as_json: bool
) -> None:
    from ..render.terminal.diagnosis import render_diagnosis

    diagnosis = reader.get("diagnosis", model=model, since_ns=since, until_ns=until)
    if as_json:
        show_json(diagnosis)
    else:
        ends = {"--since": since, "--until": until}
        window = "".join(f" {flag} {format_time(ns)}" for flag, ns in ends.items() if ns)
        show(render_diagnosis(diagnosis, reader.flags, window))


def _explain_request(reader: "Reader", id: str | None, as_json: bool) -> None:
    from ..analysis.verdict import verdict_document
    from ..render.terminal.why import render_why
    from ..tracing.schema import SCHEMA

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
