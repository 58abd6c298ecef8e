"""A request's time in queues and in models, for the access log and the `Server-Timing` header."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .records import Record, Step

_NS_PER_MS = 10**6


class StageTimes(NamedTuple):
    """Where a request's time went. Parallel steps can make the first two exceed the total."""

    queue_ms: float
    execute_ms: float
    total_ms: float


def stage_times(record: Record, now_ns: int) -> StageTimes:
    """Sum the waits and the executions of a request's steps. Open ones count until `now_ns`."""
    queue_ns = execute_ns = 0
    for step in _queued_steps(record.steps):
        end_ns = step.end_ns or now_ns
        queue_ns += (step.begun_ns or end_ns) - step.start_ns
        execute_ns += end_ns - (step.begun_ns or end_ns)
    durations_ns = (queue_ns, execute_ns, now_ns - record.start_ns)
    return StageTimes(*(round(max(0, duration_ns) / _NS_PER_MS, 3) for duration_ns in durations_ns))


def server_timing(record: Record, now_ns: int) -> bytes:
    """Return the value of the W3C `Server-Timing` header."""
    return b"queue;dur=%.3f, execute;dur=%.3f, total;dur=%.3f" % stage_times(record, now_ns)


def _queued_steps(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        if step.queued:  # The calls that a model makes (BLS) lie within its own execution.
            yield step
        else:
            yield from _queued_steps(step.children or ())
