"""`clearspan demo`: serves the bundled models, and runs the tour against them."""

from pathlib import Path
from typing import Annotated, Any

import typer

from .serve import run_server

_INTERRUPTED_STATUS = 130


def _port_option(default: int) -> Any:
    description = f"Default: {default}, or a free port if that is taken."
    return typer.Option(min=0, max=65535, metavar="PORT", help=description)


def demo(
    once: Annotated[
        bool, typer.Option("--once", help="Exit after the tour, and start no console.")
    ] = False,
    http_port: Annotated[int | None, _port_option(8000)] = None,
    grpc_port: Annotated[int | None, _port_option(8001)] = None,
    metrics_port: Annotated[int | None, _port_option(8002)] = None,
    ui_port: Annotated[int | None, _port_option(8003)] = None,
    deploy_after: Annotated[
        int,
        typer.Option(
            min=0,
            metavar="SECONDS",
            help="How long `search` is healthy before its bad deploy. --once does not wait.",
        ),
    ] = 10,
    state_dir: Annotated[
        Path,
        typer.Option(
            metavar="DIR", envvar="CLEARSPAN_STATE_DIR", help="Where traces and the log are kept."
        ),
    ] = Path(".clearspan"),
) -> None:
    """Serve bundled models on loopback, tour six faults, and start the console.

    Light traffic then goes on until Ctrl-C, with a bad deploy and a heavy client to discover.
    With --once, exits with 1 if a step of the tour did not go as it should.
    """
    from rich.console import Console

    from ..demo.deploys import deployable_repository
    from ..demo.server_settings import demo_settings
    from ..demo.tour import WIDTH, Tour

    console = Console(markup=False, highlight=False, emoji=False)
    console.width = min(console.width, WIDTH)
    console.print("Loading the demo's models. Some are faulty on purpose.")
    tour = Tour(console, once, 0 if once else deploy_after)
    with deployable_repository() as deployable:
        ports = (http_port, grpc_port, metrics_port, ui_port)
        settings = demo_settings(deployable, state_dir, *ports, ui=not once)
        run_server(settings, companion=tour.run)
    if once and not tour.finished:
        raise typer.Exit(_INTERRUPTED_STATUS)
    if once and tour.failures:
        raise typer.Exit(1)
