"""The trace and logging extensions: settings that clients read and change while the server runs."""

from collections.abc import Mapping
from typing import Any

from clearspan_engines.findings.finding import name_list

from ..otlp.sampling import RatioSampler, SamplingRules
from ..parse_values import pairs
from ..settings import Settings
from ..tracing.log import Log
from ..transport.refusals import malformed

_TRACE_LEVELS = ("OFF", "TIMESTAMPS", "TENSORS")
_LEAST_OF_TRACE_NUMBER = {"trace_rate": 0, "trace_count": -1, "log_frequency": 0}
_TRACE_FLAGS = {
    "rate": "trace_rate",
    "count": "trace_count",
    "triton,log-frequency": "log_frequency",
}
_LOG_HINTS = {bool: "give true or false", int: "give a whole number of at least 0"}


class TraceSettings:
    """Triton's trace settings, for all models and for each one.

    Every request is recorded whatever these say. They choose the healthy ones to export.
    """

    def __init__(self, settings: Settings) -> None:
        """Take the defaults from --trace-config. Raises Fault if it has a bad value."""
        flags = pairs(settings.trace_config)
        self._defaults: dict[str, Any] = {
            "trace_level": ["OFF"],
            "trace_rate": "1000",
            "trace_count": "-1",
            "log_frequency": "0",
            "trace_file": flags.get("triton,file", ""),
            "trace_mode": flags.get("mode", "triton"),
        }
        given: dict[str, Any] = {
            key: flags[flag] for flag, key in _TRACE_FLAGS.items() if flag in flags
        }
        entries = settings.trace_config
        if levels := [text.removeprefix("level=") for text in entries if text.startswith("level=")]:
            given["trace_level"] = levels
        self._defaults |= {key: _trace_value(key, value) for key, value in given.items()}
        self._changes: dict[str, dict[str, Any]] = {}  # The model "" stands for all.
        self.sampling = SamplingRules()
        self.update("", {"trace_count": None})

    def update(self, model: str, changes: Mapping[str, Any]) -> dict[str, Any]:
        """Apply changes and return all the settings. None undoes one, and a bad one fails all."""
        checked = {
            key: None if value is None else _trace_value(key, value)
            for key, value in changes.items()
        }
        merged = self._changes.get(model, {}) | checked
        self._changes[model] = {key: value for key, value in merged.items() if value is not None}
        self.sampling.rules = {name: _rule(self._of(name)) for name in self._changes}
        if "trace_count" in checked:
            self.sampling.remaining.pop(model, None)
            if not model or checked["trace_count"] is not None:
                self.sampling.remaining[model] = int(self._of(model)["trace_count"])
        return self._of(model)

    def _of(self, model: str) -> dict[str, Any]:
        return self._defaults | self._changes[""] | self._changes[model]


def _rule(settings: dict[str, Any]) -> RatioSampler | None:
    if settings["trace_level"] == ["OFF"]:
        return None
    rate = int(settings["trace_rate"])
    return RatioSampler(1 / rate if rate else 0, follows_parent=True)


def _trace_value(key: str, value: Any) -> Any:
    if key == "trace_level":
        levels = [str(level).upper() for level in (value if isinstance(value, list) else [value])]
        if not set(levels) <= set(_TRACE_LEVELS) or ("OFF" in levels and len(levels) > 1):
            message = f"trace_level cannot be {name_list(levels)}"
            raise malformed(message, "use OFF alone, or TIMESTAMPS, TENSORS or both")
        return levels or ["OFF"]
    if key not in _LEAST_OF_TRACE_NUMBER:
        message = f"the trace setting `{key[:100]}` does not exist, or cannot be changed"
        raise malformed(message, f"change {name_list(['trace_level', *_LEAST_OF_TRACE_NUMBER])}")
    text, least = str(value)[:20], _LEAST_OF_TRACE_NUMBER[key]
    if not text.removeprefix("-").isdecimal() or int(text) < least:
        raise malformed(f"{key} cannot be `{text}`", f"give a whole number of at least {least}")
    return str(int(text))


class LogSettings:
    """Triton's log settings, which switch the levels of the server's log on and off."""

    def __init__(self, settings: Settings, log: Log) -> None:
        self._log = log
        self._values: dict[str, Any] = {
            "log_file": str(settings.log_file or ""),
            "log_info": settings.log_info,
            "log_warning": settings.log_warning,
            "log_error": settings.log_error,
            "log_verbose_level": settings.log_verbose,
            "log_format": settings.log_format,
        }
        self.update({})

    def update(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """Apply changes and return all the settings. A bad value changes nothing."""
        values = self._values
        for key, value in changes.items():
            if key not in values or key == "log_file":  # A client must not choose a file to write.
                message = f"the log setting `{key[:100]}` does not exist, or cannot be changed"
                raise malformed(message, f"change {name_list(list(values)[1:])}")
            if key == "log_format" and value not in ("default", "ISO8601"):
                raise malformed(f"log_format cannot be {value!r:.40}", "use default or ISO8601")
            kind = type(values[key])
            if type(value) is not kind or (kind is int and not 0 <= value < 2**32):
                raise malformed(f"{key} cannot be {value!r:.40}", _LOG_HINTS[kind])
        values |= changes
        self._log.enabled = {
            "debug": values["log_verbose_level"] > 0,
            "info": values["log_info"],
            "warning": values["log_warning"],
            "error": values["log_error"],
        }
        return values.copy()
