"""Logger: lines for the server's log and the request's trace."""

from enum import IntEnum

from ...sdk import LogLevel
from . import _state


class Level(IntEnum):
    """Triton's log levels, which models reach as attributes of Logger."""

    INFO = 0
    WARNING = 1
    ERROR = 2
    VERBOSE = 3


_NAMES: tuple[LogLevel, ...] = ("info", "warning", "error", "debug")


class Logger:
    """Writes to the server's log, and to the traces of the requests that are being served."""

    LogLevel = Level
    INFO = Level.INFO
    WARNING = Level.WARNING
    ERROR = Level.ERROR
    VERBOSE = Level.VERBOSE

    @staticmethod
    def log(message: object, level: Level = Level.INFO) -> None:
        _state.worker.reporter.log(_NAMES[level], "logger", str(message))

    @staticmethod
    def log_info(message: object) -> None:
        Logger.log(message, Level.INFO)

    @staticmethod
    def log_warn(message: object) -> None:
        Logger.log(message, Level.WARNING)

    # Triton lacks this spelling, yet models use it, often on an error path that was never run.
    log_warning = log_warn

    @staticmethod
    def log_error(message: object) -> None:
        Logger.log(message, Level.ERROR)

    @staticmethod
    def log_verbose(message: object) -> None:
        Logger.log(message, Level.VERBOSE)
