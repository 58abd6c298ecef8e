"""`clearspan tune`: its flags and its output. The work is done in the package `tune`."""

import math
import sys
import time
from contextlib import suppress
from typing import Annotated

import typer

from ..tracing.schema import Document
from . import options
from .output import CommandError, errors_as_sentences, show, show_json

_MAX_CAPTURES = 256
_MAX_BUDGET_NS = 86_400 * 10**9
_STARTUP_SECS = 0.3  # Python has run for about this long before the command begins.


def _parse_budget(text: str) -> int:
    with suppress(ValueError):
        text = f"{float(text):f}s"  # A bare number is seconds.
    if not 0 < (budget_ns := options.parse_duration(text)) <= _MAX_BUDGET_NS:
        raise typer.BadParameter("give a time above 0 and up to a day, such as 90s or 5m")
    return budget_ns


def _parse_latency(text: str) -> int:
    if not (latency_ns := options.parse_duration(text)):
        raise typer.BadParameter("give a time above 0, such as 250ms")
    return latency_ns


def _parse_size(text: str) -> int:
    return max(1, options.parse_size(text))


def _check_tolerance(value: float | None) -> float | None:
    if value is not None and not 0 <= value < math.inf:
        raise typer.BadParameter("give a number from 0 up, such as 1e-3")
    return value


def tune(
    model: Annotated[
        str,
        typer.Option(metavar="NAME", help="The model, with all that it calls.", show_default=False),
    ],
    budget: Annotated[
        int, typer.Option(metavar="TIME", parser=_parse_budget, help="For the whole command.")
    ] = "90s",  # type: ignore[assignment]
    max_p99: Annotated[
        int | None,
        typer.Option(
            metavar="TIME", parser=_parse_latency, help="Propose nothing with a longer p99."
        ),
    ] = None,
    max_memory: Annotated[
        int | None,
        typer.Option(
            metavar="SIZE", parser=_parse_size, help="Propose nothing that takes more RAM."
        ),
    ] = None,
    concurrency: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, max=512, help="How many clients. [default: 32, or fewer if slow]"
        ),
    ] = None,
    max_instances: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="For each model. [default: 8, or the cores if more]"),
    ] = None,
    rtol: Annotated[
        float | None,
        typer.Option(metavar="X", callback=_check_tolerance, help="As for `verify`."),
    ] = None,
    atol: Annotated[
        float | None,
        typer.Option(metavar="X", callback=_check_tolerance, help="As for `verify`."),
    ] = None,
    model_repository: options.ModelRepository = None,
    server_flag: Annotated[
        list[str] | None,
        typer.Option(metavar="FLAG", help="A flag of `serve` for the private server. Repeatable."),
    ] = None,
    allow_remote: Annotated[
        bool, typer.Option("--allow-remote", help="Let the load reach remote models' servers.")
    ] = False,
    apply: Annotated[
        bool, typer.Option("--apply", help="Write the proposed change into the configs.")
    ] = False,
    url: options.Url = None,
    token: options.Token = None,
    state_dir: options.StateDir = None,
    as_json: options.AsJson = False,
) -> None:
    """Search for faster instance, batch and thread settings, on captured requests."""
    started = time.monotonic() - _STARTUP_SECS
    from .progress import progress_display, stopping_cleanly

    with stopping_cleanly(), errors_as_sentences():
        from ..readers.server import ServerReader
        from ..replay.differences import Tolerance
        from ..replay.errors import ReplayError
        from ..replay.traffic import fetch_traffic
        from ..tune.config_files import write_configs
        from ..tune.search import TuneLimits
        from ..tune.tuner import TuneOptions, Tuner
        from .open_reader import check_one_source

        check_one_source(url, state_dir)
        if not model:
            raise CommandError("Give a model's name with --model.")
        if any(flag.startswith("--cache-config") for flag in server_flag or ()):
            raise CommandError("Leave out --cache-config: a cache would answer the repeated load.")
        limits = TuneLimits(max_p99, max_memory)
        tune_options = TuneOptions(
            budget_secs=budget / 1e9,
            limits=limits,
            tolerance=Tolerance(rtol, atol),
            repository=model_repository,
            concurrency=concurrency,
            max_instances=max_instances,
            allow_remote=allow_remote,
            server_flags=server_flag or (),
        )
        try:
            with progress_display() as progress:
                progress("Fetching captured requests", 0, 0)
                traffic = fetch_traffic(state_dir or ServerReader(url, token), model, _MAX_CAPTURES)
                result = Tuner(traffic, tune_options, started, progress).run()
            document = result.document(limits)
            try:
                if apply and result.texts:
                    write_configs(result.texts)
                    document["applied"] = True
            finally:  # The diff is worth having even if it could not be applied.
                (show_json if as_json else _show_page)(document)
        except ReplayError as error:
            raise CommandError(str(error)) from None


def _show_page(document: Document) -> None:
    from ..render.terminal.tuning import patchable, render_config_diff, render_tuning

    show(render_tuning(document))
    if diff := document["diff"]:
        print()
        if sys.stdout.isatty():
            show(render_config_diff(diff))
        else:
            print(patchable(diff), end="", flush=True)
