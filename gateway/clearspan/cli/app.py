"""Gathers the subcommands into one Typer application."""

from typing import Annotated

import typer

from .capture import capture
from .check import check
from .demo import demo
from .diff import diff
from .doctor import doctor
from .explain import explain
from .findings import findings
from .make_test import make_test
from .ps import ps
from .replay import replay
from .serve import UnparsedCommand, serve
from .stats import stats
from .trace import trace
from .traces import traces
from .tune import tune
from .ui import ui
from .verify import verify
from .why import why

app = typer.Typer(
    help="Serve a Triton model repository, trace every request, and explain what went wrong.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        from importlib.metadata import version

        print(f"clearspan {version('clearspan')}")
        raise typer.Exit


@app.callback()
def _main_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Show the version and exit."
        ),
    ] = False,
) -> None:
    pass


# `serve` parses its own flags, in flags.py, since it must read them as tritonserver does.
app.command(cls=UnparsedCommand, add_help_option=False)(serve)
_READERS = (ui, why, stats, trace, traces, ps, findings, diff)
for command in (demo, check, doctor, *_READERS, capture, replay, make_test, verify, tune, explain):
    app.command()(command)
