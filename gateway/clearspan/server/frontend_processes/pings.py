"""Learns when a front-end process has caught up with the scheduler, and whether it is stuck."""

import asyncio
from collections.abc import Callable

from .link import ProcessLink
from .messages import Ping, Pong

_CHECK_SECS = 1.0
# Checks are counted, not seconds, so that a pause of the whole machine is not taken for a hang.
STUCK_AFTER_CHECKS = 60


class PingTracker:
    """Pings one front end. Its timer runs only while requests or pings are open there."""

    def __init__(self, link: ProcessLink, on_stuck: Callable[[], None]) -> None:
        # The process is pinged about once a second for as long as `has_work` says so.
        self.has_work: Callable[[], bool] = lambda: False
        self.on_answer: Callable[[int], None] = lambda number: None
        self._link = link
        self._on_stuck = on_stuck
        self._sent = self._answered = self._missed_checks = 0
        self._waiters: list[tuple[int, asyncio.Future[None]]] = []
        self._timer: asyncio.TimerHandle | None = None
        link.handlers[Pong] = self._on_pong

    @property
    def is_late(self) -> bool:
        """Say whether a ping has gone unanswered for a second or more."""
        return self._missed_checks > 0

    def ping(self) -> int:
        """Send a ping, and return its number."""
        self._sent += 1
        self._link.send(Ping(self._sent))
        self.watch()
        return self._sent

    def watch(self) -> None:
        """Begin the checks, unless they are under way or the process has gone."""
        if self._timer is None and not self._link.closed.is_set():
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(_CHECK_SECS, self._check, self._sent)

    async def wait_for(self, number: int) -> None:
        """Wait for a ping's answer, but not once the process is late or gone."""
        if number > self._answered and not (self.is_late or self._link.closed.is_set()):
            waiter = asyncio.get_running_loop().create_future()
            self._waiters.append((number, waiter))
            await waiter

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._wake(self._sent)

    def _on_pong(self, message: Pong) -> None:
        self._answered, self._missed_checks = message.number, 0
        self._wake(message.number)
        self.on_answer(message.number)

    def _wake(self, number: int) -> None:
        for awaited, waiter in self._waiters:
            if awaited <= number and not waiter.done():
                waiter.set_result(None)
        self._waiters = [each for each in self._waiters if not each[1].done()]

    def _check(self, awaited: int) -> None:
        self._timer = None
        if self._answered < awaited:
            self._missed_checks += 1
            self._wake(self._sent)
        if self._missed_checks >= STUCK_AFTER_CHECKS:
            self._on_stuck()
        elif self._answered < self._sent:
            self.watch()
        elif self.has_work():
            self.ping()
