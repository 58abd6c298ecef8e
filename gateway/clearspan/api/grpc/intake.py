"""Reads the messages of unary calls, a few at a time.

gRPC hands a message over only when it is whole, so the byte budget cannot see one that is
arriving. A call that is not being read is held back by HTTP/2's flow control instead.
"""

import asyncio
from collections import OrderedDict
from time import monotonic
from typing import Any

import grpc

from clearspan_engines.contract.findings import Fault

from ...settings import Settings
from ..errors import half_sent, malformed

# Waiting costs a small request about 5%, so there are more readers until a large message is seen.
_READERS, _READERS_OF_LARGE = 32, 8
_LARGE_BYTES = 1 << 20
_LARGE_LATELY_SECS = 10
_SLOW_SECS = 0.5
_TICK_SECS = 0.1
# Progress within a message cannot be seen, so a whole one gets this many times --half-sent-secs.
_PATIENCE = 10


class Intake:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._reading: dict[Any, float] = {}  # by task, since when
        self._slow: set[Any] = set()
        self._overdue: set[Any] = set()
        self._waiting: OrderedDict[Any, asyncio.Future[None]] = OrderedDict()
        self._is_ticking = False
        self._readers, self._large_at = _READERS, 0.0

    async def read(self, context: Any) -> bytes:
        """Raises Fault."""
        task: Any = asyncio.current_task()
        if not self._is_ticking:
            self._tick()
        try:
            if self._has_room():
                self._reading[task] = monotonic()
            else:
                turn = self._waiting[task] = task.get_loop().create_future()
                await turn
            data: bytes = await context.read()
            if isinstance(data, bytes) and len(data) > _LARGE_BYTES:
                self._readers, self._large_at = _READERS_OF_LARGE, monotonic()
        except asyncio.CancelledError:
            if task not in self._overdue or task.uncancel():
                raise
            limit_secs = self._settings.half_sent_secs
            problem = f"the message did not arrive whole in {_PATIENCE * limit_secs:g} s"
            raise Fault(half_sent(problem, limit_secs)) from None
        finally:
            self._leave(task)
        if data is grpc.aio.EOF:  # type: ignore[comparison-overlap]
            # A call that was cancelled looks the same, until its cancellation reaches this task.
            await asyncio.sleep(_SLOW_SECS)
            raise malformed("the call ended without a message", "send one")
        return data

    def _has_room(self) -> bool:
        # Each slow sender makes room for two more, so that no number of them holds others up long.
        return len(self._reading) < self._readers + 2 * len(self._slow)

    def _leave(self, task: Any) -> None:
        self._reading.pop(task, None)
        if self._slow:
            self._slow.discard(task)
            self._overdue.discard(task)
        if self._waiting:
            self._waiting.pop(task, None)
            self._admit()

    def _admit(self) -> None:
        while self._waiting and self._has_room():
            task, turn = self._waiting.popitem(last=False)
            if not turn.done():
                self._reading[task] = monotonic()
                turn.set_result(None)

    def _tick(self) -> None:
        now = monotonic()
        if now - self._large_at > _LARGE_LATELY_SECS:
            self._readers = _READERS
        for task, since in self._reading.items():
            is_overdue = now - since > _PATIENCE * self._settings.half_sent_secs
            if is_overdue or now - since > _SLOW_SECS:
                self._slow.add(task)
            if is_overdue and task not in self._overdue:
                self._overdue.add(task)
                task.cancel()
        self._admit()
        self._is_ticking = bool(self._reading) or not self._is_ticking
        if self._is_ticking:
            asyncio.get_running_loop().call_later(_TICK_SECS, self._tick)
