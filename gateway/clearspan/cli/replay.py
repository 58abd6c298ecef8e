"""`clearspan replay ID`: its flags. The work is done in replaying.py."""

import math
from pathlib import Path
from typing import Annotated

import typer

from . import options


def replay(
    id: options.Id,
    with_batch: Annotated[
        bool, typer.Option("--with-batch", help="Also send the requests that shared its batch.")
    ] = False,
    step: Annotated[
        str | None,
        typer.Option("--step", metavar="NAME", help="Run only this Python model, in this process."),
    ] = None,
    pdb: Annotated[
        bool,
        typer.Option("--pdb", help="Run that step under the debugger. [default step: the faulty]"),
    ] = False,
    model_repository: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            parser=options.parse_folder,
            help="Where the step's code is. [default: as on the server]",
        ),
    ] = None,
    rtol: Annotated[
        float | None,
        typer.Option(metavar="X", min=0, help="Relative tolerance. [default: float rounding]"),
    ] = None,
    atol: Annotated[
        float | None,
        typer.Option(metavar="X", min=0, help="Absolute tolerance. [default: float rounding]"),
    ] = None,
    exit_code: Annotated[
        bool,
        typer.Option("--exit-code", help="Exit with 1 if it differs by more than the tolerance."),
    ] = False,
    url: options.Url = None,
    token: options.Token = None,
    state_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Read the capture from DIR, and not from the server."),
    ] = None,
    grpc_url: Annotated[
        str | None,
        typer.Option(metavar="URL", help="For streams. [default: the server's gRPC port]"),
    ] = None,
    api_key: Annotated[
        str, typer.Option(metavar="KEY", envvar="CLEARSPAN_API_KEY", help="The server's API key.")
    ] = "",
    timeout: Annotated[
        float, typer.Option(metavar="SECS", min=0.001, max=1e6, help="How long to wait.")
    ] = 120,
    as_json: options.AsJson = False,
) -> None:
    """Send a captured request again, and compare the outcome."""
    from ..readers.server import ServerReader
    from ..replay.differences import Tolerance
    from ..replay.lookup import find_capture
    from .open_reader import open_captures
    from .replaying import Replayer

    if any(map(math.isnan, (rtol or 0, atol or 0))):
        raise typer.BadParameter("--rtol and --atol take numbers, and not NaN.")
    with open_captures(None if state_dir else url, token, state_dir) as (reader, source):
        original, server = find_capture(reader, source, id), ServerReader(url, token)
        replayer = Replayer(original, source, server, Tolerance(rtol, atol), with_batch, as_json)
        sender = replayer.sender(grpc_url, api_key, timeout)
        if step or pdb:
            from ..replay.debugger import exit_process

            is_same = replayer.run_step(step, model_repository, sender, pdb=pdb)
            exit_process(int(exit_code and not is_same))
        if not replayer.resend(sender) and exit_code:
            raise typer.Exit(1)
