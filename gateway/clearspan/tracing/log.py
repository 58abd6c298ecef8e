"""The server's log: readable on a terminal, and JSON lines anywhere else."""

import os
from contextlib import suppress
from typing import Any, TextIO

import structlog

from clearspan_engines.contract.events import LogLevel


class Log:
    """An event has a fixed name, and all that varies is in its fields."""

    def __init__(self, stream: TextIO) -> None:
        self.enabled: dict[LogLevel, bool] = {
            "debug": False,
            "info": True,
            "warning": True,
            "error": True,
        }
        renderer: Any = structlog.processors.JSONRenderer()
        if stream.isatty():
            # repr() keeps the control characters in users' text away from the terminal.
            renderer = structlog.dev.ConsoleRenderer(
                colors=not os.environ.get("NO_COLOR"), repr_native_str=True, sort_keys=False
            )
        self._logger = structlog.wrap_logger(
            structlog.WriteLogger(stream),
            [structlog.processors.add_log_level, structlog.processors.TimeStamper("iso"), renderer],
            wrapper_class=structlog.make_filtering_bound_logger(0),
        ).bind()

    def write(self, level: LogLevel, event: str, /, **fields: Any) -> None:
        if self.enabled[level]:
            with suppress(OSError, ValueError):  # a full disk or a closed pipe fails no request
                getattr(self._logger, level)(event, **fields)
