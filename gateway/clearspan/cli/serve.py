"""`clearspan serve`: reads the flags, runs the server, and says why if it cannot start."""

import os
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING, Any

import typer
from typer.core import TyperCommand

if TYPE_CHECKING:
    from clearspan_engines.findings.finding import Finding

    from ..repository.reloader import ReloadObserver
    from ..server.gateway import Gateway
    from ..server.lifecycle import Companion, Ports
    from ..settings import Settings


class UnparsedCommand(TyperCommand):
    """A command that gets its arguments as they were typed. Click's parser would drop `--`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.args = args
        return args


def serve(context: typer.Context) -> None:
    """Serve a Triton model repository with tritonserver's flags, or one LLM with --llm."""
    from .flags import read_flags

    settings, warnings = read_flags(context.args, os.environ)
    run_server(settings, warnings, _show_link if settings.ui and sys.stderr.isatty() else None)


async def _show_link(gateway: "Gateway", ports: "Ports") -> bool:
    """Give the person at the terminal a link that signs in. The log never has the token."""
    import asyncio

    from ..server.addresses import console_link

    link = console_link(gateway.settings.ui_address, ports["ui"], gateway.debug_token)
    # `sys.stderr` leads to the log by now, and a terminal that is paused would block the loop.
    with suppress(OSError):
        await asyncio.to_thread(os.write, 2, f"The console is at {link}\n".encode())
    return False


def run_server(
    settings: "Settings", warnings: Iterable["Finding"] = (), companion: "Companion | None" = None
) -> None:
    """Run a server until it stops. If it cannot start, print the reason and exit with 1."""
    # gRPC's own lines would break a JSON log.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    from ..repository.llm_repository import llm_repository
    from ..server.assemble import StartError
    from ..server.lifecycle import LoadError, run
    from ..settings import SettingError

    try:
        with llm_repository(settings) as completed, _reload_observer(settings) as observer:
            run(completed, warnings, companion, observer)
    except (StartError, SettingError) as error:
        print(f"clearspan: {error}", file=sys.stderr)
        raise typer.Exit(1) from None
    except LoadError as error:
        _show_load_failures(error.findings, has_others=bool(settings.model_repository))
        raise typer.Exit(1) from None


def _reload_observer(settings: "Settings") -> AbstractContextManager["ReloadObserver | None"]:
    if not settings.reload:
        return nullcontext()
    from .reload_report import reload_report

    return reload_report()


def _show_load_failures(findings: list["Finding"], *, has_others: bool) -> None:
    from rich.console import Console

    from ..render.terminal.finding import render_finding

    console = Console(stderr=True, soft_wrap=True, highlight=False)
    for finding in findings:
        console.print(render_finding(finding), end="\n\n")
    advice = " To serve the others anyway, add --exit-on-error=false." if has_others else ""
    console.print(f"clearspan: stopped, because a model failed to load.{advice}", markup=False)
