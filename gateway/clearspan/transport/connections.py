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
# Left for those, for restarting workers, and for the trace store.
_SPARE_DESCRIPTORS = 64


class Connection(Protocol):
    active_at: float

    @property
    def is_idle(self) -> bool: ...
    def drop_if_stuck(self, now: float, limit_secs: float) -> None: ...
    def close_when_idle(self) -> None: ...
    def close_after_answer(self) -> None: ...
    def abort(self) -> None: ...


class ConnectionTracker:
    def __init__(self, limits: ConnectionLimits) -> None:
        self._limits = limits
        self._admitted: set[Connection] = set()
        self.turned_away: dict[Connection, Fault] = {}
        self.is_draining = self._was_full = False

    def everyone(self) -> list[Connection]:
        return [*self._admitted, *self.turned_away]

    def add(self, connection: Connection, descriptor: int) -> None:
        limit, descriptors = (
            self._limits.max_connections,
            resource.getrlimit(resource.RLIMIT_NOFILE)[0],
        )
        if len(self._admitted) >= limit:
            refusal = _refusal(f"this port has {limit} connections", "--max-connections", limit)
        elif descriptor >= descriptors - _SPARE_DESCRIPTORS:  # the system gives the lowest free one
            problem = f"the server has used nearly all its {descriptors} file descriptors"
            refusal = _refusal(problem, "ulimit -n", descriptors)
        else:
            self._admitted.add(connection)
            return
        self._was_full = True
        if len(self.turned_away) >= _MAX_TURNED_AWAY:
            oldest = next(iter(self.turned_away))
            del self.turned_away[oldest]
            oldest.abort()
        self.turned_away[connection] = refusal
        connection.close_after_answer()

    def remove(self, connection: Connection) -> None:
        self._admitted.discard(connection)
        self.turned_away.pop(connection, None)

    async def sweep(self) -> None:
        while True:
            await asyncio.sleep(min(1, self._limits.half_sent_secs))
            now, was_full, self._was_full = monotonic(), self._was_full, False
            for connection in self.everyone():
                try:
                    self._check(connection, now, was_full)
                except Exception as error:  # a bug, which must not end the limits of the others
                    connection.abort()
                    report_exception(error)

    def _check(self, connection: Connection, now: float, was_full: bool) -> None:
        limit_secs = self._limits.half_sent_secs
        connection.drop_if_stuck(now, limit_secs)
        silent_secs = now - connection.active_at
        if connection in self.turned_away:
            if silent_secs > _TURNED_AWAY_SECS:
                connection.abort()
        # Closing an idle connection races with its next request, so it needs a reason. One that
        # was accepted just as the port closed has not been told yet.
        elif self.is_draining or (was_full and connection.is_idle and silent_secs > limit_secs):
            connection.close_when_idle()


def _refusal(problem: str, setting: str, limit: int) -> Fault:
    return Fault(
        TOO_MANY_CONNECTIONS(
            f"{problem}, the value of {setting}",
            f"try again shortly; reuse connections, or raise {setting}",
            setting=setting,
            limit=limit,
        )
    )
