"""Measures how busy the server's event loops are, since a saturated one limits throughput."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic_ns, thread_time_ns
from typing import NamedTuple


class BusiestLoop(NamedTuple):
    """The load of the busiest event loop, as a percentage of the time measured.

    Under --frontends, `process` is "scheduler" or "frontend". Without that flag it is empty.
    """

    percent: int = 0
    process: str = ""


IDLE_LOOP = BusiestLoop()


class _ThreadTimes(NamedTuple):
    ran_ns: int
    waited_ns: int  # The thread was ready for this long, but had no core.


class LoopLoad:
    """Measures the calling thread, and the front ends' main threads, from when this is made."""

    def __init__(self, frontend_pids: Sequence[int] = ()) -> None:
        self.began_ns = monotonic_ns()
        self._own = _own_times()
        self._frontends = {pid: times for pid in frontend_pids if (times := _times_of(str(pid)))}
        self._own_name = "scheduler" if frontend_pids else ""

    def busiest(self) -> BusiestLoop:
        loops = [BusiestLoop(self._percent(self._own, _own_times()), self._own_name)]
        for pid, before in self._frontends.items():
            if now := _times_of(str(pid)):
                loops.append(BusiestLoop(self._percent(before, now), "frontend"))
        return max(loops)

    def _percent(self, before: _ThreadTimes, now: _ThreadTimes) -> int:
        """Return the share of the time for which a thread ran, or was ready and had no core."""
        ran_ns = now.ran_ns - before.ran_ns
        # A thread that mostly waits for a core is held up by the machine, and not by its own work.
        waited_ns = max(0, min(ran_ns, now.waited_ns - before.waited_ns))
        return min(100, 100 * (ran_ns + waited_ns) // max(1, monotonic_ns() - self.began_ns))


def _own_times() -> _ThreadTimes:
    times = _times_of("thread-self")
    return _ThreadTimes(thread_time_ns(), times.waited_ns if times else 0)


def _times_of(task: str) -> _ThreadTimes | None:
    with suppress(OSError):  # Sandboxed kernels lack the file, and a full process cannot open it.
        ran_ns, waited_ns, *_ = map(int, Path(f"/proc/{task}/schedstat").read_text().split())
        return _ThreadTimes(ran_ns, waited_ns)
    return None
