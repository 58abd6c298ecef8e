"""Sends what a model prints or logs to the gateway, marked with the requests that it was serving.

`logging` needs no hook, since its handlers write to these streams. What native code writes to
the descriptors reaches the gateway through pipes, and belongs to no request.
"""

import sys
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TextIO

from ..reporter import Reporter

_MAX_PARTIAL_CHARS = 64 << 10


class _LineCatcher:
    """Stands in for a text stream, and emits whole lines. Other attributes are the stream's."""

    def __init__(self, stream: TextIO, emit: Callable[[str], None]) -> None:
        self._stream = stream
        self._emit = emit
        self._partial = threading.local()  # `print` writes the text and the newline separately.

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        lines, newline, rest = (self._take_partial() + text).rpartition("\n")
        self._partial.text = rest
        if newline and lines.strip():
            self._emit(lines)
        if len(rest) > _MAX_PARTIAL_CHARS:
            self.flush()
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        if (text := self._take_partial()).strip():
            self._emit(text)
        self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _take_partial(self) -> str:
        text: str = self._partial.__dict__.pop("text", "")
        return text


def capture_output(reporter: Reporter) -> None:
    """Replace `sys.stdout` and `sys.stderr` for the rest of this process's life."""
    route_output(lambda: reporter)


def route_output(find_reporter: Callable[[], Reporter | None]) -> None:
    """Log each line under the instance that printed it. Other lines are printed as usual."""

    def emit(name: str, stream: TextIO, text: str) -> None:
        if reporter := find_reporter():
            reporter.log("info", name, text)
        else:
            print(text, file=stream, flush=True)

    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        setattr(sys, name, _LineCatcher(stream, partial(emit, name, stream)))
