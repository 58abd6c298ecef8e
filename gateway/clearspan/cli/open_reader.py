"""Chooses where a command reads from: a running server, or a stopped one's state folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .output import CommandError, errors_as_sentences
from .reader import Reader, ServerReader


@contextmanager
def open_reader(
    url: str | None, token: str | None, state_dir: Path | None = None
) -> Iterator[Reader]:
    """Open the reader that the flags ask for. Inside, a CommandError ends the command."""
    with errors_as_sentences():
        if state_dir is None:
            yield ServerReader(url, token)
            return
        if url is not None:
            raise CommandError("Give --url or --state-dir, not both.")
        from .stored import StoredReader

        yield StoredReader(state_dir)
