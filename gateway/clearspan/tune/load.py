"""A closed loop of clients: each sends its next request as soon as its last one is answered.

Every run sends the cases in the same order, so that two runs differ only in what serves them.
"""

import asyncio
import itertools
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import grpc
import numpy as np

from .. import kserve
from .clients import LoadCase, LoadClient, options_for
from .rig import OutOfTimeError, PlanRefusedError

T = TypeVar("T")

_POLL_SECS = 0.01
_WARM_UP_SHARE = 0.25
_BACK_OFF_SECS = 0.01  # A client that is refused at once would otherwise take a core.


@dataclass(frozen=True)
class LoadTarget:
    """A server, and the cases to send it."""

    http_address: str
    grpc_address: str
    cases: Sequence[LoadCase]
    patience_secs: float  # A server that answers nothing for this long is taken to hang.


@dataclass
class LoadWindow(Generic[T]):
    """The answers of the measured part of a run, and what the caller sampled at its two ends."""

    samples: list[T] = field(default_factory=list)
    success_times: list[float] = field(default_factory=list)
    latencies_secs: list[float] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    @property
    def answered(self) -> int:
        return len(self.success_times) + len(self.errors)


def steady_rate(times: Sequence[float], secs: float) -> float:
    """Estimate a rate from the moments of the answers, in a window of about `secs`.

    Answers come a batch at a time, so a count would be off by up to a batch. The slope of the line
    through them is not.
    """
    if len(times) < 2 or times[-1] - times[0] < secs / 10:
        return len(times) / secs
    return float(np.polyfit(np.array(times) - times[0], np.arange(len(times)), 1)[0])


class LoadRun(Generic[T]):
    """One run: a warm-up, and then a window that is measured."""

    def __init__(self, target: LoadTarget, concurrency: int, deadline: float) -> None:
        self._target, self._concurrency, self._deadline = target, concurrency, deadline
        self._cases = itertools.cycle(target.cases)
        # A sequence that an earlier run had to leave open must not be continued by this one.
        self._sequence_numbers = itertools.count(1 + secrets.randbelow(2**30))
        self._window: LoadWindow[T] = LoadWindow()
        self._last_answer = time.monotonic()
        self._is_stopping = False
        self._open_sequences = 0

    async def run(self, secs: float, sample: Callable[[], T]) -> LoadWindow[T]:
        """Measure for `secs`, or for longer if the answers are too few to give a rate."""
        target, channel = self._target, None
        if any(request.call.decoupled for case in target.cases for request in case):
            channel = grpc.aio.insecure_channel(target.grpc_address, kserve.CHANNEL_OPTIONS)
        clients = [LoadClient(target.http_address, channel) for _ in range(self._concurrency)]
        loops = [asyncio.ensure_future(self._keep_sending(client)) for client in clients]
        try:
            return await self._measure(secs, sample)
        finally:
            for loop in loops:
                loop.cancel()
            await asyncio.wait(loops)
            for client in clients:
                client.close()
            if channel is not None:
                await channel.close()

    async def _measure(self, secs: float, sample: Callable[[], T]) -> LoadWindow[T]:
        warm_up, count = self._window, self._concurrency
        await self._wait(
            lambda elapsed: (
                warm_up.answered >= (1 if elapsed > secs else count)
                and elapsed >= _WARM_UP_SHARE * secs
            )
        )
        first = await asyncio.to_thread(sample)
        window = self._window = LoadWindow([first])
        # One more than the clients' number takes at least two batches.
        enough = count + max(4, count // 4)
        await self._wait(lambda elapsed: elapsed >= secs and window.answered >= enough)
        self._window = warm_up
        window.samples.append(await asyncio.to_thread(sample))
        window.errors += warm_up.errors
        self._is_stopping = True
        await self._wait(lambda _: not self._open_sequences)
        return window

    async def _wait(self, is_over: Callable[[float], bool]) -> None:
        began = time.monotonic()
        while not is_over((now := time.monotonic()) - began):
            if now > self._deadline:
                raise OutOfTimeError
            if now - self._last_answer > self._target.patience_secs:
                raise PlanRefusedError(f"it answered nothing for {now - self._last_answer:.0f} s")
            await asyncio.sleep(_POLL_SECS)

    async def _keep_sending(self, client: LoadClient) -> None:
        is_first = True  # The first request meets a queue that is not yet full.
        while not self._is_stopping:
            case, number = next(self._cases), next(self._sequence_numbers)
            is_sequence = bool(case[0].call.options.sequence_id)
            self._open_sequences += is_sequence
            for request in case:
                is_last = self._is_stopping or request is case[-1]
                began = time.monotonic()
                error = await client.send(request, options_for(request, number, is_last=is_last))
                now = self._last_answer = time.monotonic()
                if error:
                    self._window.errors.append(error)
                    await asyncio.sleep(_BACK_OFF_SECS)
                else:
                    self._window.success_times.append(now)
                    if not is_first:
                        self._window.latencies_secs.append(now - began)
                is_first = False
                if is_last:
                    break
            self._open_sequences -= is_sequence
