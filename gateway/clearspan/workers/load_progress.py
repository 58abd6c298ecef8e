"""Tells a slow load from a stalled one, by what the kernel says of the worker's processes.

A worker reports a load that stays on one line of the model's code. That line may be reading
gigabytes of weights, or waiting for a child process that compiles. So the gateway passes the report
on only if the processes have not moved any data either. Computing looks like an endless loop from
outside, so it excuses a load for only so long.
"""

import asyncio
from time import monotonic

from .activity import Activity, read_activity
from .hangs import WORK_FACTOR, WORKING_BYTES_PER_SEC, WORKING_CPU_SHARE

_SAMPLES_PER_STALL = 4


class LoadProgress:
    """Follows one step of a worker's load."""

    def __init__(self, stall_secs: float, now: float) -> None:
        self._stall_secs = stall_secs
        self._last, self._sampled_at = Activity(), now
        self._moved_data_at = self._computed_at = now

    async def follow(self, pid: int) -> None:
        """Sample the worker's processes until this is cancelled."""
        while True:
            await asyncio.sleep(self._stall_secs / _SAMPLES_PER_STALL)
            self.observe(await asyncio.to_thread(read_activity, pid), monotonic())

    def observe(self, activity: Activity, now: float) -> None:
        elapsed_secs = now - self._sampled_at
        if activity.io_bytes - self._last.io_bytes > WORKING_BYTES_PER_SEC * elapsed_secs:
            self._moved_data_at = now
        if activity.cpu_secs - self._last.cpu_secs > WORKING_CPU_SHARE * elapsed_secs:
            self._computed_at = now
        self._last, self._sampled_at = activity, now

    def is_stalled(self, now: float) -> bool:
        is_computing = now - self._computed_at <= self._stall_secs
        return now - self._moved_data_at > self._stall_secs * (WORK_FACTOR if is_computing else 1)
