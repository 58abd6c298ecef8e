"""`clearspan verify`: whether a candidate answers captured requests as the present models do."""

import math
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..readers.base import ReadError
from . import options
from .output import CommandError, remark, show, show_json

if TYPE_CHECKING:
    from ..readers.server import ServerReader
    from ..replay.errors import ReplayError

_EXIT_DIFFERENT, _EXIT_NOT_COMPARED = 1, 2
_TARGETS = (
    "a repository's or a model's folder, a version (2, or STEP=2), or a KServe v2 server's URL"
)


def verify(
    model: Annotated[
        str,
        typer.Option(metavar="NAME", help="Whose captured requests to send.", show_default=False),
    ],
    candidate: Annotated[
        str, typer.Option(metavar="WHAT", help=f"What to check: {_TARGETS}.", show_default=False)
    ],
    baseline: Annotated[
        str | None,
        typer.Option(
            metavar="WHAT",
            help="What to compare it with, in the same forms. [default: the present models]",
        ),
    ] = None,
    rtol: Annotated[
        float | None,
        typer.Option(metavar="R", min=0, help="The relative tolerance. [default: float rounding]"),
    ] = None,
    atol: Annotated[
        float | None,
        typer.Option(metavar="A", min=0, help="The absolute tolerance. [default: float rounding]"),
    ] = None,
    limit: Annotated[
        int,
        typer.Option(
            "--limit", "-n", metavar="N", min=1, max=100_000, help="How many of the latest to send."
        ),
    ] = 1000,
    concurrency: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=256,
            help="How many to send at once. [default: the largest captured batch, up to 8]",
        ),
    ] = None,
    timeout: Annotated[
        float, typer.Option(metavar="SECS", min=0.001, max=1e6, help="How long to wait for each.")
    ] = 60,
    server_flag: Annotated[
        list[str] | None,
        typer.Option(metavar="FLAG", help="A flag of `serve` for the private servers. Repeatable."),
    ] = None,
    api_key: Annotated[
        str,
        typer.Option(
            metavar="KEY",
            help="The API key of a candidate or baseline at a URL.",
            show_default=False,
        ),
    ] = "",
    url: options.Url = None,
    token: options.Token = None,
    state_dir: options.StateDir = None,
    as_json: options.AsJson = False,
) -> None:
    """Check that a change gives the same answers to captured requests.

    Exits with 1 if any differ, and with 2 if they could not be compared.
    """
    from ..readers.server import ServerReader
    from ..render.terminal.verification import render_verification
    from ..replay.differences import Tolerance
    from ..replay.errors import ReplayError
    from ..replay.traffic import fetch_traffic
    from ..verify.sides import SendOptions
    from ..verify.targets import parse_target
    from ..verify.verification import Verification, usual_concurrency
    from .progress import progress_display, stopping_cleanly

    with stopping_cleanly():
        try:
            _check_flags(url, state_dir, api_key, (rtol, atol))
            new = parse_target(candidate, model)
            old = None if baseline is None else parse_target(baseline, model)
            source = state_dir or ServerReader(url, token)
            with progress_display() as progress:
                traffic = fetch_traffic(
                    source, model, limit, lambda *count: progress("Reading the captures", *count)
                )
                served = {} if isinstance(source, Path) else _served_versions(source)
                clients = concurrency or usual_concurrency(traffic)
                sending = SendOptions(api_key, timeout, clients, server_flag or ())
                tolerance = Tolerance(rtol, atol)
                document = Verification(
                    traffic, served, old, new, tolerance, sending, progress
                ).run()
        except (CommandError, ReadError, ReplayError) as error:
            _explain(error)
            raise typer.Exit(_EXIT_NOT_COMPARED) from None
    if as_json:
        show_json(document)
    else:
        flags = (
            f" --state-dir {shlex.quote(str(source))}" if isinstance(source, Path) else source.flags
        )
        show(render_verification(document, flags))
    raise typer.Exit(_EXIT_DIFFERENT if document["different"] else 0)


def _check_flags(
    url: str | None, state_dir: Path | None, api_key: str, tolerances: tuple[float | None, ...]
) -> None:
    from .open_reader import check_api_key, check_one_source

    check_one_source(url, state_dir)
    check_api_key(api_key)
    if not all(math.isfinite(each or 0) for each in tolerances):
        raise CommandError("--rtol and --atol must be finite numbers.")


def _served_versions(server: "ServerReader") -> dict[str, list[int]]:
    served: dict[str, list[int]] = {}
    for model in server.get("running")["models"]:
        served.setdefault(model["model"], []).append(int(model["version"]))
    return served


def _explain(error: "CommandError | ReadError | ReplayError") -> None:
    from ..render.terminal.finding import render_finding
    from ..replay.errors import ModelsFailedError

    context = getattr(error, "__notes__", [])
    if not isinstance(error, ModelsFailedError):
        remark(" ".join(["error:", *context, str(error)]))
        return
    remark(" ".join(["error:", *context]))
    for finding in error.findings:
        for line in render_finding(finding).plain.splitlines():
            remark(line)
