"""Gathers the subcommands. Each imports its heavy parts when it runs, so --help is quick."""

import typer

from .check import check
from .serve import serve

app = typer.Typer(
    help="Serve a Triton model repository, trace every request, and explain what went wrong.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command()(check)
app.command(
    add_help_option=False,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)(serve)
