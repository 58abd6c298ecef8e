"""Decides when a worker that is silent on abandoned requests has hung. It has no clock or I/O.

From outside, a compiler looks like an endless loop, and a slow download like a deadlock. So there
are two limits. A worker that only waits gets `--abandon-secs`. One that works, or would work if
the machine let it, gets ten times that. The limits double each time that they may have cut real
work short, so that a model with a long first call comes to serve in the end.
"""

from dataclasses import dataclass
from typing import Literal

from .activity import Activity

HangKind = Literal["waiting", "working"]

WORK_FACTOR = 10
_MAX_DOUBLINGS_BEFORE_SERVING = 6
# A model that has served may be looping on a bad input, and others wait while it does.
_MAX_DOUBLINGS_AFTER_SERVING = 2
# A worker that waits stays below these rates, even if it polls or writes to a log.
WORKING_CPU_SHARE = 0.05
WORKING_BYTES_PER_SEC = 32 << 10
# A longer gap between samples means that the gateway was stopped too, so it is not counted.
_MAX_GAP_SECS = 2.0
# A worker is watched for at least this long, however long it had been silent before.
_MIN_WATCH_SECS = 3.0


@dataclass(frozen=True)
class HangLimits:
    """How long a silent worker may only wait, and how long it may work, before it is killed."""

    waiting_secs: float
    working_secs: float


def hang_limits(abandon_secs: float, earlier_kills: int, *, has_served: bool) -> HangLimits:
    """Work out the limits for a worker, whose `earlier_kills` predecessors may have been slow."""
    if has_served:
        growth = 1 << min(earlier_kills, _MAX_DOUBLINGS_AFTER_SERVING)
        return HangLimits(abandon_secs, WORK_FACTOR * abandon_secs * growth)
    growth = 1 << min(earlier_kills, _MAX_DOUBLINGS_BEFORE_SERVING)
    return HangLimits(abandon_secs * growth, WORK_FACTOR * abandon_secs * growth)


class HangTimer:
    """Times one stretch in which a worker has sent nothing, and its clients have left."""

    def __init__(self, limits: HangLimits, since_ns: int, now_ns: int, first: Activity) -> None:
        self.since_ns = since_ns
        self._limits = limits
        self._last, self._last_ns = first, now_ns
        self._watched_secs = 0.0
        silent_secs = (now_ns - since_ns) / 1e9
        self._waiting_secs = max(0, min(silent_secs, limits.waiting_secs - _MIN_WATCH_SECS))

    def observe(self, activity: Activity, now_ns: int) -> HangKind | None:
        """Take the next sample. Returns the limit that has run out, if one has."""
        elapsed_secs = (now_ns - self._last_ns) / 1e9
        counted_secs = min(elapsed_secs, _MAX_GAP_SECS)
        self._watched_secs += counted_secs
        if _has_worked(self._last, activity, elapsed_secs):
            self._waiting_secs = 0
        elif not activity.is_runnable:  # Time spent starved counts as neither waiting nor work.
            self._waiting_secs += counted_secs
        self._last, self._last_ns = activity, now_ns
        if self._waiting_secs > self._limits.waiting_secs:
            return "waiting"
        return "working" if self._watched_secs > self._limits.working_secs else None


def _has_worked(before: Activity, after: Activity, elapsed_secs: float) -> bool:
    cpu_secs = after.cpu_secs - before.cpu_secs
    # A throttled worker gets little time, but it uses all that it gets.
    is_throttled = all(each.is_runnable or each.is_stopped for each in (before, after))
    return (
        cpu_secs > (0 if is_throttled else WORKING_CPU_SHARE * elapsed_secs)
        or after.io_bytes - before.io_bytes > WORKING_BYTES_PER_SEC * elapsed_secs
    )
