"""How commands print: pages for people, JSON for programs, and a sentence when they fail.

Every command imports this module, so Rich is loaded only when a page is printed.
"""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import typer

from ..readers.base import ReadError
from ..text import printable

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

_PIPE_COLUMNS = 80


class CommandError(Exception):
    """Ends a command with a sentence."""


@contextmanager
def errors_as_sentences() -> Iterator[None]:
    """Turn a CommandError or a ReadError into a line on stderr and exit status 1."""
    try:
        yield
    except (CommandError, ReadError) as error:
        remark(f"error: {error}")
        raise typer.Exit(1) from None


def remark(sentence: str) -> None:
    """Print to stderr something that is not part of the command's answer."""
    print(printable(sentence), file=sys.stderr, flush=True)


def terminal() -> "Console":
    """Make the console. A pipe gets unwrapped lines, for grep, unless COLUMNS sets a width."""
    from rich.console import Console

    if hasattr(sys.stdout, "reconfigure"):  # An ASCII terminal cannot show every name.
        sys.stdout.reconfigure(errors="backslashreplace")
    has_width = sys.stdout.isatty() or os.environ.get("COLUMNS", "").isdigit()
    return Console(
        width=None if has_width else _PIPE_COLUMNS,
        soft_wrap=not has_width,
        color_system=None if os.environ.get("NO_COLOR") else "auto",
        markup=False,
        emoji=False,
        highlight=False,
    )


def table_width(console: "Console") -> int | None:
    """Return the width that a table must keep to, or None in a pipe, where nothing is cut."""
    return None if console.soft_wrap else console.width


def show(page: "RenderableType") -> None:
    terminal().print(page, crop=False)


def show_json(document: Any, *, one_line: bool = False) -> None:
    print(json.dumps(document, indent=None if one_line else 2), flush=True)
