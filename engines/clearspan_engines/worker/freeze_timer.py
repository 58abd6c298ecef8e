"""Has every thread's stack sent to the gateway when no watchdog can run.

That happens while the model holds the GIL. The timer is faulthandler's, which needs no GIL, and
each tick of a watchdog sets it anew. A process has only one, so the instances in it share it.
"""

import faulthandler
import threading

_SLACK_SECS = 0.25
# This has, for each instance in the process, the longest that its watchdog may go without a tick.
_limits_secs: dict["FreezeTimer", float] = {}
# Without this, an instance could set the timer from a limit that another has just changed.
_lock = threading.Lock()


class FreezeTimer:
    """One watchdog's use of the timer. Without a descriptor to dump to, it does nothing."""

    def __init__(self, dump_fd: int | None, stall_secs: float) -> None:
        self._dump_fd, self._stall_secs = dump_fd, stall_secs

    def expect_tick(self, within_secs: float) -> None:
        """Dump the stacks if the next tick is --stall-secs later than this."""
        if self._dump_fd is not None:
            _limits_secs[self] = within_secs + self._stall_secs + _SLACK_SECS
            _restart(self._dump_fd)

    def stop(self) -> None:
        """Expect no more ticks from this watchdog."""
        if _limits_secs.pop(self, None) and self._dump_fd is not None:
            _restart(self._dump_fd)


def _restart(dump_fd: int) -> None:
    with _lock:
        if limits_secs := list(_limits_secs.values()):
            # It repeats, because the gateway ignores it while a load is busy.
            faulthandler.dump_traceback_later(min(limits_secs), repeat=True, file=dump_fd)
        else:
            faulthandler.cancel_dump_traceback_later()
