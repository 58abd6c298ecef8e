"""`clearspan replay ID`: its flags. The work is done in replaying.py."""

from pathlib import Path
from typing import Annotated

import typer

from . import options
from .output import CommandError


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
        typer.Option(metavar="DIR", help="Where the step's code is. [default: as on the server]"),
    ] = None,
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
    from ..replay.resend import ReplayError
    from .open_reader import open_reader
    from .replaying import Replayer

    with open_reader(None if state_dir else url, token, state_dir) as reader:
        replayer = Replayer(reader, state_dir, ServerReader(url, token), with_batch, as_json)
        sender = replayer.sender(grpc_url, api_key, timeout)
        try:
            if step or pdb:
                replayer.run_step(id, step, model_repository, sender, pdb=pdb)
            else:
                replayer.resend(id, sender)
        except ReplayError as error:
            raise CommandError(str(error)) from None
