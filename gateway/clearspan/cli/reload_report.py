"""Prints what `serve --reload` does. It goes to stdout, so that the log on stderr stays JSON."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import RenderableType

from clearspan_engines.findings.finding import Finding, name_list

from .. import wording
from ..render.terminal.finding import render_finding
from ..render.terminal.page import styled
from ..repository.reloader import ReloadObserver
from ..tracing.log_writer import LogWriter
from .output import terminal

_MAX_NAMED_FILES = 3


class ReloadReport(ReloadObserver):
    """Writes from a thread, because a terminal that is paused would block the event loop."""

    def __init__(self, writer: LogWriter) -> None:
        self._writer = writer
        self._console = terminal()

    def reloading(self, model: str, files: list[str]) -> None:
        self._print(styled(f"Loading `{model}`: {name_list(files, _MAX_NAMED_FILES)} changed."))

    def loaded(self, model: str, versions: list[str], secs: float | None) -> None:
        how = "again" if secs is None else f"after {wording.duration(int(secs * 1e9))}"
        which = f"version{'s' if len(versions) > 1 else ''} {', '.join(versions)}"
        self._print(styled((f"`{model}` is ready {how}, serving {which}.", "green")))

    def failed(self, model: str, finding: Finding, *, still_serves: bool) -> None:
        state = (
            "Its last good version still serves" if still_serves else "It loads once it is fixed"
        )
        outcome = styled((f"`{model}` did not load. {state}.", "red"))
        self._print("", render_finding(finding), outcome, "")

    def removed(self, model: str) -> None:
        self._print(styled(f"Unloaded `{model}`: its folder is gone."))

    def ignoring(self, model: str, files: list[str]) -> None:
        names = name_list(files, _MAX_NAMED_FILES)
        self._print(styled(f"Not reloading `{model}` for {names}, which it seems to write itself."))

    def _print(self, *lines: RenderableType) -> None:
        with self._console.capture() as captured:
            for line in lines:
                self._console.print(line, soft_wrap=True)
        self._writer.put(captured.get().encode(self._console.encoding, "backslashreplace"))


@contextmanager
def reload_report() -> Iterator[ReloadReport]:
    writer = LogWriter(sys.stdout.fileno, lambda count: f"({count} messages lost)\n".encode())
    try:
        yield ReloadReport(writer)
    finally:
        writer.flush()
