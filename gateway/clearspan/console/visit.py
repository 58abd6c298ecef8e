"""The argument (`Visit`) and the result (`View`) of every function that draws a page."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from time import monotonic
from typing import NamedTuple
from urllib.parse import quote, urlencode

from clearspan_engines.findings.finding import Fault

from ..analysis.service.window import Window, window_of
from ..readers.base import Reader
from ..render.html.elements import Content
from ..time_arguments import parse_duration, parse_time

RANGE_PARAMETERS = ("since", "until")


class View(NamedTuple):
    """A page's own content, without the navigation."""

    title: str
    content: Sequence[Content]
    status: int = 200


class ParameterError(Exception):
    """The URL's query parameters `names` have invalid values."""

    def __init__(self, problem: str, *names: str) -> None:
        super().__init__(problem)
        self.names = names


@dataclass(frozen=True)
class Visit:
    """One HTTP request for a page: the reader for its data, and its URL's path and parameters."""

    reader: Reader
    path: str
    parameters: Mapping[str, str]
    part: str = ""  # If this is set, only the section with this ID is wanted.
    began: float = field(default_factory=monotonic)

    @property
    def elapsed_secs(self) -> float:
        return monotonic() - self.began

    def text(self, name: str) -> str:
        return self.parameters.get(name, "").strip()

    def time_ns(self, name: str) -> int | None:
        return self._parsed(name, parse_time)

    def duration_ns(self, name: str) -> int | None:
        return self._parsed(name, parse_duration)

    @cached_property
    def range_query(self) -> dict[str, int | None]:
        """The time range as the debug API takes it. With no `until`, it runs up to the present."""
        return {"since_ns": self.window.since_ns, "until_ns": self.time_ns("until")}

    @cached_property
    def window(self) -> Window:
        try:
            return window_of(self.time_ns("since"), self.time_ns("until"))
        except Fault:
            raise ParameterError("the range ends before it begins", *RANGE_PARAMETERS) from None

    def url(self, path: str, **parameters: object) -> str:
        """Link to another page. The time range follows, unless `parameters` replace it."""
        return _url(path, {name: self.text(name) for name in RANGE_PARAMETERS} | parameters)

    def here(self, **changes: object) -> str:
        """Link to this page, with some parameters changed. None removes one."""
        return _url(self.path, {**self.parameters, **changes})

    def model_url(self, model: str) -> str:
        return self.url(f"/models/{model}") if model else ""

    def request_url(self, id: str) -> str:
        return self.url(f"/traces/{id}") if id else ""

    def finding_url(self, code: str) -> str:
        return self.url("/findings", code=code)

    def _parsed(self, name: str, parse: Callable[[str], int]) -> int | None:
        try:
            return parse(self.text(name)) if self.text(name) else None
        except ValueError as error:
            raise ParameterError(str(error), name) from None


def time_parameter(wall_ns: int) -> str:
    """Format a time for a URL. It is in UTC, so that it means the same to whoever opens it."""
    exact = datetime.fromtimestamp(wall_ns // 10**6 / 1000, UTC).isoformat(timespec="milliseconds")
    return exact.replace(".000", "").replace("+00:00", "Z")


def duration_parameter(ns: int) -> str:
    return f"{ns / 1e6:f}".rstrip("0").rstrip(".") + "ms"


def _url(path: str, parameters: Mapping[str, object]) -> str:
    given = {name: value for name, value in parameters.items() if value not in (None, "")}
    query = urlencode(given, safe=":", errors="replace")
    return quote(path, errors="replace") + (f"?{query}" if query else "")
