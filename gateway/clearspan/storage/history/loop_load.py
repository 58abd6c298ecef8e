"""Measures how busy the event loop's thread is, so that a diagnosis can find it the limit."""

from contextlib import suppress
from pathlib import Path
from time import monotonic_ns, thread_time_ns

_SCHEDULER_STATISTICS = Path("/proc/thread-self/schedstat")


class LoopLoad:
    """Measures the calling thread from the moment that this is made."""

    def __init__(self) -> None:
        self.began_ns = monotonic_ns()
        self._ran_ns, self._waited_ns = thread_time_ns(), _waited_for_core_ns()

    def percent(self) -> int:
        """Return the share of the time for which the thread ran, or was ready and had no core."""
        ran_ns = thread_time_ns() - self._ran_ns
        # A thread that mostly waits for a core is held up by the machine, and not by its own work.
        waited_ns = min(ran_ns, _waited_for_core_ns() - self._waited_ns)
        return min(
            100, 100 * (ran_ns + max(0, waited_ns)) // max(1, monotonic_ns() - self.began_ns)
        )


def _waited_for_core_ns() -> int:
    with suppress(OSError):  # Sandboxed kernels lack the file, and a full process cannot open it.
        return int(_SCHEDULER_STATISTICS.read_text().split()[1])
    return 0
