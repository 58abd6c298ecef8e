"""Reads an engine's settings from the config's `parameters`, and warns of those without effect."""

import linecache
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path
from typing import TypeVar

from ..findings.catalogue.configs import CONFIG_INVALID, SETTING_IGNORED
from ..findings.finding import Fault, Finding
from ..worker.reporter import Reporter

T = TypeVar("T")

_SWITCHES = dict.fromkeys(("true", "1", "on"), True) | dict.fromkeys(("false", "0", "off"), False)


class ConfigParameters:
    """The `parameters` of a model's config. It remembers which keys the engine knows."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._known: set[str] = set()
        self.given: dict[str, str] = {
            key: value["string_value"] for key, value in reporter.load.config["parameters"].items()
        }

    def get(self, key: str, parse: Callable[[str], T], default: T) -> T:
        """Return a parameter's parsed value, or raise Fault if it is invalid.

        `parse` refuses a value with a ValueError whose text says what the value should be.
        """
        self._known.add(key)
        if key not in self.given:
            return default
        try:
            return parse(self.given[key])
        except ValueError as error:
            message = f"parameter `{key}` of model `{self._reporter.model}` is `{self.given[key]}`"
            finding = self._reporter.finding(CONFIG_INVALID, message, f"make it {error}", field=key)
            raise Fault(self._point_at(finding, key)) from None

    def warn_ignored(self, field: str, hint: str) -> None:
        message = f"`{field}` of model `{self._reporter.model}` has no effect"
        finding = self._reporter.finding(SETTING_IGNORED, message, hint, field=field)
        self._reporter.report(self._point_at(finding, field))

    def warn_of_misspellings(self) -> None:
        """Warn of keys that are very near a known one. Others may be there for clients to read."""
        known = {key.lower(): key for key in self._known}
        for key in sorted(self.given.keys() - self._known):
            for meant in get_close_matches(key.lower(), known, n=1, cutoff=0.9):
                self.warn_ignored(key, f"did you mean `{known[meant]}`?")

    def _point_at(self, finding: Finding, quoted: str) -> Finding:
        """Point a finding at the line of config.pbtxt that has this string, if there is one."""
        file = str(Path(self._reporter.load.directory, "config.pbtxt"))
        lines = enumerate(linecache.getlines(file), 1)
        places = ((file, number) for number, line in lines if f'"{quoted}"' in line)
        return self._reporter.places.point(finding, next(places, None))


def switch(text: str) -> bool:
    if text.lower() not in _SWITCHES:
        raise ValueError("true or false")
    return _SWITCHES[text.lower()]


def whole_number(text: str) -> int:
    if not (text.isascii() and text.isdigit()):
        raise ValueError("a whole number")
    return int(text)
