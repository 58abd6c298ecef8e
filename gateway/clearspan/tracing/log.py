"""The server's log: readable on a terminal, and JSON lines anywhere else."""

import atexit
import io
import os
import sys
from collections.abc import Callable
from typing import Any, TextIO

import structlog

from clearspan_engines.protocol.events import LogLevel

from ..privacy.masking import mask_output
from .log_writer import LogWriter

ACCESS_EVENT = "request"

# These fields hold text that a model or a library wrote, which --redact masks.
_FOREIGN_FIELDS = ("text", "why")
_BULK_EVENTS = ("model_output", "server_output", ACCESS_EVENT)
_MAX_STDERR_LINE_CHARS = 64 << 10


class Log:
    """Writes events without blocking. Each has a fixed name, and all that varies is in fields."""

    def __init__(
        self, open_descriptor: Callable[[], int], *, is_terminal: bool = False, redact: bool = False
    ) -> None:
        self.enabled: dict[LogLevel, bool] = {
            "debug": False,
            "info": True,
            "warning": True,
            "error": True,
        }
        renderer: Any = structlog.processors.JSONRenderer()
        if is_terminal:
            # repr() keeps the control characters in users' text away from the terminal.
            renderer = structlog.dev.ConsoleRenderer(
                colors=not os.environ.get("NO_COLOR"), repr_native_str=True, sort_keys=False
            )
        self._renderer = structlog.wrap_logger(
            structlog.ReturnLogger(),
            [structlog.processors.add_log_level, structlog.processors.TimeStamper("iso"), renderer],
            wrapper_class=structlog.make_filtering_bound_logger(0),
        ).bind()
        self._redact = redact
        self._real_stderr: TextIO | None = None
        self._writer = LogWriter(open_descriptor, self._describe_loss)
        atexit.register(self._writer.flush)

    def write(self, level: LogLevel, event: str, /, **fields: Any) -> None:
        if not self.enabled[level]:
            return
        if self._redact:
            fields |= {
                key: mask_output(str(fields[key])) for key in _FOREIGN_FIELDS if key in fields
            }
        self._writer.put(self._render(level, event, fields), is_bulk=event in _BULK_EVENTS)

    def capture_stderr(self) -> None:
        """Log what Python code writes to stderr, such as warnings, which could otherwise block."""
        self._real_stderr, sys.stderr = sys.stderr, _StderrToLog(self)

    def close(self) -> None:
        """Wait for the queued lines, and give stderr back unless the output is stuck."""
        sys.stderr.flush()
        if self._writer.flush() and self._real_stderr is not None:
            sys.stderr, self._real_stderr = self._real_stderr, None

    def _render(self, level: LogLevel, event: str, fields: dict[str, Any]) -> bytes:
        line: str = getattr(self._renderer, level)(event, **fields)
        return f"{line}\n".encode(errors="backslashreplace")

    def _describe_loss(self, count: int) -> bytes:
        hint = "the log was not read, or could not be written; check its reader or its disk"
        return self._render("warning", "log_lines_dropped", {"count": count, "hint": hint})


class _StderrToLog(io.TextIOBase):
    def __init__(self, log: Log) -> None:
        self._log = log
        self._unfinished = ""  # print() writes the text and the newline apart.

    def write(self, text: str) -> int:
        self._unfinished += text
        if text.endswith("\n") or len(self._unfinished) > _MAX_STDERR_LINE_CHARS:
            self.flush()
        return len(text)

    def flush(self) -> None:
        text, self._unfinished = self._unfinished.rstrip(), ""
        if text:
            self._log.write("warning", "server_output", text=text)
