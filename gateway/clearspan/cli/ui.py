"""`clearspan ui`: serves the console, which shows a server or a state folder in a browser."""

import os
import sys
from functools import partial
from typing import Annotated

import typer

from ..parse_values import host
from . import options
from .output import CommandError, errors_as_sentences, remark


def ui(
    port: Annotated[
        int, typer.Option("--port", min=0, max=65535, metavar="PORT", help="0 takes a free one.")
    ] = 8003,
    address: Annotated[
        str, typer.Option("--address", metavar="ADDRESS", help="The address to listen on.")
    ] = "127.0.0.1",
    allow_host: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A name, other than localhost, by which browsers reach it. It may be repeated.",
        ),
    ] = None,
    url: options.Url = None,
    token: options.Token = None,
    state_dir: options.StateDir = None,
) -> None:
    """Serve the console: the models, their requests and their faults, in a browser.

    It only reads. Every page needs the debug token, which the printed link carries. A token that
    you gave is left out of the link unless the output is a terminal.
    """
    from ..console.access import ConsoleAccess
    from ..console.application import console_application
    from ..console.listener import serve_until_stopped
    from ..frontends.access import is_loopback
    from ..server.addresses import console_link, open_port, why_not_opened
    from .open_reader import reader_for

    with errors_as_sentences():
        open_reader = partial(reader_for, url, token, state_dir)
        # A bad --url or --state-dir is refused now, and not on each page. A server may come later.
        if not (reader := open_reader()).is_live:
            reader.get("traces", limit=1)
        address = _host("--address", address)
        hosts = [address, *(_host("--allow-host", name) for name in allow_host or ())]
        given = (token or os.environ.get("CLEARSPAN_DEBUG_TOKEN", "")).strip()
        access = ConsoleAccess(given or _own_token(), hosts)
        try:
            listener = open_port(address, port)
        except OSError as error:
            raise CommandError(
                f"The console cannot listen on {address}:{port}: {why_not_opened(error)}. "
                "Choose another with --port or --address."
            ) from None
    bound_address, port = listener.getsockname()[:2]
    if not is_loopback(bound_address):
        remark(f"warning: the console is plain HTTP on {address}; put a proxy with TLS in front.")
    # A container's output is a log, which more people can read than may have its secrets.
    shown_token = "" if given and not sys.stdout.isatty() else access.token
    print(f"The console is at {console_link(address, port, shown_token)}", flush=True)
    serve_until_stopped(console_application(open_reader, access), listener)


def _host(flag: str, text: str) -> str:
    try:
        return host(text)
    except ValueError as error:
        raise CommandError(f"{flag} `{text}`: {error}.") from None


def _own_token() -> str:
    from ..storage.debug_token import ensure_token

    try:
        return ensure_token()
    except OSError as error:
        raise CommandError(
            f"No debug token can be kept ({error}). Give one with --token."
        ) from None
