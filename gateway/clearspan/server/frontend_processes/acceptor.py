"""Accepts one port's connections in the scheduler, and deals them out to the front ends.

If the front ends shared the listening socket, whichever woke first would take a whole burst of
long-lived connections. With SO_REUSEPORT, those that wait for a dead process would be lost.
"""

import asyncio
import os
from collections import deque
from collections.abc import Callable
from typing import cast

from clearspan_engines.findings.finding import Finding

from ...transport.connections import check_descriptor
from .counters import PortCounters
from .process import FrontendProcess

# At most this many connections wait while no front end is ready.
_MAX_WAITING = 512


class ConnectionDealer:
    """Gives each connection to the front end that has the fewest."""

    def __init__(
        self,
        port: str,
        counters: PortCounters,
        ready: Callable[[], list[FrontendProcess]],
        report: Callable[[Finding], None],
    ) -> None:
        self._port, self._counters, self._ready = port, counters, ready
        self._report = report
        self._waiting: deque[int] = deque()

    def protocol(self) -> asyncio.Protocol:
        return _HandOver(self._take)

    def deal_waiting(self) -> None:
        while self._waiting and (ready := self._ready()):
            min(ready, key=self._rank).send_connection(self._port, self._waiting.popleft())

    def close(self) -> None:
        while self._waiting:
            os.close(self._waiting.pop())

    def _take(self, descriptor: int) -> None:
        if len(self._waiting) >= _MAX_WAITING:
            return
        duplicate = os.dup(descriptor)
        # Connections for a frozen front end stay open here, and must not use every descriptor.
        if refusal := check_descriptor(duplicate):
            os.close(duplicate)
            self._report(refusal.finding)
        else:
            self._waiting.append(duplicate)
            self.deal_waiting()

    def _rank(self, process: FrontendProcess) -> tuple[bool, int, int]:
        sent = process.connections_sent[self._port]
        return process.pings.is_late, self._counters.load_of(process.row, sent), sent


class _HandOver(asyncio.Protocol):
    """Lets go of a new connection before any of it has been read."""

    def __init__(self, take: Callable[[int], None]) -> None:
        self._take = take

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        try:
            self._take(transport.get_extra_info("socket").fileno())
        except OSError:  # The process is out of descriptors, so the client is turned away.
            pass
        finally:
            cast(asyncio.Transport, transport).abort()
