"""A port's open connections: how many there may be, and which have been silent too long."""

import asyncio
import resource
from time import monotonic
from typing import Protocol

from clearspan_engines.findings.catalogue.requests import TOO_MANY_CONNECTIONS
from clearspan_engines.findings.finding import Fault

from ..tasks import report_exception
from .limits import ConnectionLimits

# A connection past the limit stays just long enough to be told so, or to have a probe answered.
_MAX_TURNED_AWAY = 16
_TURNED_AWAY_SECS = 2.0
# These descriptors are kept for such connections, for restarting workers and for the trace store.
_SPARE_DESCRIPTORS = 64


class TrackedConnection(Protocol):
    """What the tracker needs from a connection, whatever its protocol."""

    active_at: float

    @property
    def is_idle(self) -> bool: ...

    def drop_if_stuck(self, now: float, limit_secs: float) -> None:
        """Give up on whatever the client has left half sent, or unread, for `limit_secs`."""

    def close_when_idle(self) -> None:
        """Close once the open requests have been answered."""

    def close_after_answer(self) -> None:
        """Serve one request, and then close."""

    def abort(self) -> None: ...


class SiblingTrackers:
    """The other processes that serve a port, and share its limit. This base class has none."""

    def admitted(self) -> int:
        return 0

    def turned_away(self) -> int:
        """Count the connections that the other processes have ever turned away."""
        return 0

    def tell_admitted(self, count: int) -> None:
        """Tell the other processes how many connections this one has now."""

    def tell_turned_away(self) -> None:
        """Tell the other processes that this one has turned a connection away."""


class ConnectionTracker:
    """Admits a port's connections up to its limit, and applies the time limits to them.

    `turned_away` holds the connections past the limit, each with the error for its request.
    """

    def __init__(self, limits: ConnectionLimits) -> None:
        self._limits = limits
        self._admitted: set[TrackedConnection] = set()
        self.turned_away: dict[TrackedConnection, Fault] = {}
        self.is_draining = self._was_full = False
        self.siblings = SiblingTrackers()
        self._turned_away_by_siblings = 0

    def everyone(self) -> list[TrackedConnection]:
        return [*self._admitted, *self.turned_away]

    def add(self, connection: TrackedConnection, descriptor: int) -> None:
        """Admit a new connection, or turn it away if the port or the process is full."""
        limit = self._limits.max_connections
        refusal: Fault | None
        if len(self._admitted) + self.siblings.admitted() >= limit:
            refusal = _refusal(f"this port has {limit} connections", "--max-connections", limit)
        else:
            refusal = check_descriptor(descriptor)
        if refusal is None:
            self._admitted.add(connection)
            self.siblings.tell_admitted(len(self._admitted))
            return
        self._was_full = True
        self.siblings.tell_turned_away()
        if len(self.turned_away) >= _MAX_TURNED_AWAY:
            oldest = next(iter(self.turned_away))
            del self.turned_away[oldest]
            oldest.abort()
        self.turned_away[connection] = refusal
        connection.close_after_answer()

    def remove(self, connection: TrackedConnection) -> None:
        self._admitted.discard(connection)
        self.siblings.tell_admitted(len(self._admitted))
        self.turned_away.pop(connection, None)

    async def sweep(self) -> None:
        """Check every connection's time limits, about once a second, until cancelled."""
        while True:
            await asyncio.sleep(min(1, self._limits.half_sent_secs))
            now, was_full = monotonic(), self._was_full_lately()
            for connection in self.everyone():
                try:
                    self._check(connection, now, was_full)
                except Exception as error:  # A bug here must not end the checks of the others.
                    connection.abort()
                    report_exception(error)

    def _was_full_lately(self) -> bool:
        """Say whether any process has turned a connection away since the last call."""
        by_siblings = self.siblings.turned_away()
        was_full = self._was_full or by_siblings > self._turned_away_by_siblings
        self._was_full, self._turned_away_by_siblings = False, by_siblings
        return was_full

    def _check(self, connection: TrackedConnection, now: float, was_full: bool) -> None:
        limit_secs = self._limits.half_sent_secs
        connection.drop_if_stuck(now, limit_secs)
        silent_secs = now - connection.active_at
        if connection in self.turned_away:
            if silent_secs > _TURNED_AWAY_SECS:
                connection.abort()
        # Closing an idle connection races with its next request, so it is done only to make room.
        # The drain is repeated here for a connection that was accepted just as the port closed.
        elif self.is_draining or (was_full and connection.is_idle and silent_secs > limit_secs):
            connection.close_when_idle()


def check_descriptor(descriptor: int) -> Fault | None:
    """Return the refusal for a connection whose new descriptor is among the process's last."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    # The system hands out the lowest free descriptor, so its number says how many are in use.
    if descriptor < limit - _SPARE_DESCRIPTORS:
        return None
    return _refusal(
        f"the server has used nearly all its {limit} file descriptors", "ulimit -n", limit
    )


def _refusal(problem: str, setting: str, limit: int) -> Fault:
    return Fault(
        TOO_MANY_CONNECTIONS(
            f"{problem}, the value of {setting}",
            f"try again shortly; reuse connections, or raise {setting}",
            setting=setting,
            limit=limit,
        )
    )
