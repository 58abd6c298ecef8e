"""Chooses where a command reads from: a running server, or a stopped one's state folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ..readers.base import Reader
from ..readers.server import ServerReader
from .output import CommandError, errors_as_sentences

if TYPE_CHECKING:
    from ..replay.capture_source import CaptureSource


def check_one_source(url: str | None, state_dir: Path | None) -> None:
    if url is not None and state_dir is not None:
        raise CommandError("Give --url or --state-dir, not both.")


def check_api_key(api_key: str) -> None:
    if not (api_key.isascii() and api_key.isprintable()):
        raise CommandError("The API key holds characters that a header cannot carry.")


def reader_for(url: str | None, token: str | None, state_dir: Path | None = None) -> Reader:
    """Make the reader that the flags ask for."""
    check_one_source(url, state_dir)
    if state_dir is None:
        return ServerReader(url, token)
    from ..readers.folder import FolderReader

    return FolderReader(state_dir)


@contextmanager
def open_reader(
    url: str | None, token: str | None, state_dir: Path | None = None
) -> Iterator[Reader]:
    """Open the reader that the flags ask for. Inside, a failure ends the command in a sentence."""
    with errors_as_sentences():
        yield reader_for(url, token, state_dir)


@contextmanager
def open_captures(
    url: str | None, token: str | None, state_dir: Path | None
) -> Iterator[tuple[Reader, "CaptureSource"]]:
    """Open the traces and the captures. Inside, a failure ends the command in a sentence."""
    from ..replay.errors import ReplayError

    with open_reader(url, token, state_dir) as reader:
        try:
            yield reader, state_dir or ServerReader(url, token)
        except ReplayError as error:
            raise CommandError(str(error)) from None
