"""`clearspan ui`: serves the console, which shows a server or a state folder in a browser."""

import os
from functools import partial
from typing import Annotated

import typer

from . import options
from .output import CommandError, errors_as_sentences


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

    It only reads. Every page needs the debug token, which the printed link carries.
    """
    from ..console.access import ConsoleAccess
    from ..console.application import console_application
    from ..console.listener import console_link, listen, serve_until_stopped
    from .open_reader import reader_for

    with errors_as_sentences():
        open_reader = partial(reader_for, url, token, state_dir)
        open_reader()  # A bad --url is refused now, and not on each page.
        given = (token or os.environ.get("CLEARSPAN_DEBUG_TOKEN", "")).strip()
        try:
            access = ConsoleAccess(given or _own_token(), [address, *(allow_host or ())])
            listener = listen(address, port)
        except ValueError as error:
            raise CommandError(f"--allow-host: {error}.") from None
        except OSError as error:
            raise CommandError(
                f"The console cannot listen on {address}:{port}: {error.strerror}. "
                "Choose another with --port or --address."
            ) from None
    print(f"The console is at {console_link(listener, access.token)}", flush=True)
    serve_until_stopped(console_application(open_reader, access), listener)


def _own_token() -> str:
    from ..storage.debug_token import ensure_token

    try:
        return ensure_token()
    except OSError as error:
        raise CommandError(
            f"No debug token can be kept ({error}). Give one with --token."
        ) from None
