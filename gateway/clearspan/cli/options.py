"""The arguments that several commands share. Importing this module must stay cheap."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from .. import time_arguments
from ..parse_values import is_url, size
from ..readers.base import DEFAULT_URL

ID_HELP = "A span or trace id, the first few characters of one, a request id or an X-Request-Id."


def _option_parser(parse: Callable[[str], int]) -> Callable[[str], int]:
    """Keep a parser's reason for a refusal, which Typer drops from a ValueError."""

    def parser(text: str) -> int:
        try:
            return parse(text)
        except ValueError as error:
            raise typer.BadParameter(str(error)) from None

    return parser


parse_time = _option_parser(time_arguments.parse_time)
parse_duration = _option_parser(time_arguments.parse_duration)
parse_size = _option_parser(size)


def parse_folder(text: str) -> Path:
    """Refuse a URL, without quoting it, since it may hold a secret."""
    if is_url(text):
        raise typer.BadParameter(
            "it takes a folder, and not a URL. On the server's machine, leave it out to use the "
            "cached models. Elsewhere, download them first."
        )
    return Path(text)


def complete_code(incomplete: str) -> list[str]:
    from clearspan_engines.findings.catalogue import CATALOGUE

    return [code for code in sorted(CATALOGUE) if code.startswith(incomplete)]


Id = Annotated[str, typer.Argument(metavar="ID", help=ID_HELP, show_default=False)]
Url = Annotated[
    str | None,
    typer.Option(
        "--url",
        metavar="URL",
        help=f"The server's HTTP address. [default: CLEARSPAN_URL, else {DEFAULT_URL}]",
    ),
]
Token = Annotated[
    str | None,
    typer.Option(
        "--token",
        metavar="TOKEN",
        help="The debug token. [default: CLEARSPAN_DEBUG_TOKEN, else this machine's own]",
    ),
]
StateDir = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Read a stopped server's state folder.")
]
ModelRepository = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR", parser=parse_folder, help="Where the models are. [default: as on the server]"
    ),
]
Local = Annotated[
    bool, typer.Option("--local", help="Only this server's, though it shares a Redis.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Model = Annotated[
    str, typer.Option(metavar="NAME", help="Only where this model took part.", show_default=False)
]
Code = Annotated[
    str,
    typer.Option(
        "--code",
        metavar="CODE",
        help="Only with this finding.",
        show_default=False,
        autocompletion=complete_code,
    ),
]
Since = Annotated[
    int | None,
    typer.Option(
        metavar="WHEN", parser=parse_time, help="Only from then on: 10m, 14:05, 2026-03-01T14:05."
    ),
]
WindowSince = Annotated[
    int | None,
    typer.Option(
        "--since",
        metavar="WHEN",
        parser=parse_time,
        help="The window's start: 10m, 14:05, 2026-03-01T14:05. [default: an hour before its end]",
    ),
]
WindowUntil = Annotated[
    int | None,
    typer.Option(
        "--until", metavar="WHEN", parser=parse_time, help="The window's end. [default: now]"
    ),
]
Limit = Annotated[
    int, typer.Option("--limit", "-n", metavar="N", min=1, max=10_000, help="How many to list.")
]
