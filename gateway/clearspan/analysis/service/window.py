"""The stretch of time that a question is about."""

from time import time_ns
from typing import NamedTuple

from clearspan_engines.findings.catalogue.requests import MALFORMED_REQUEST
from clearspan_engines.findings.finding import Fault

_DEFAULT_LENGTH_NS = 3600 * 10**9
# Other servers' clocks may be this far ahead, and their latest requests should still count.
_CLOCK_TOLERANCE_NS = 5 * 10**9


class Window(NamedTuple):
    """An interval of the wall clock."""

    since_ns: int
    until_ns: int

    @property
    def length_ns(self) -> int:
        return self.until_ns - self.since_ns

    def shown_end_ns(self, last_request_ns: int, *, is_live: bool) -> int:
        """Return where a chart ends. On a running server, the silence up to the present counts."""
        return max(last_request_ns, min(self.until_ns, time_ns())) if is_live else last_request_ns


def window_of(since_ns: int | None, until_ns: int | None) -> Window:
    """Fill in the missing ends: by default a window ends now, and lasts an hour. Raises Fault."""
    now_ns = time_ns()
    if since_ns is None:
        since_ns = max(0, min(until_ns or now_ns, now_ns) - _DEFAULT_LENGTH_NS)
    window = Window(since_ns, now_ns + _CLOCK_TOLERANCE_NS if until_ns is None else until_ns)
    if window.length_ns < 0:
        message = "the window ends before it begins"
        raise Fault(
            MALFORMED_REQUEST(message, "give a --since that is earlier than --until or now")
        )
    return window
