"""Records why a step waited, when the reason was not a busy instance or a batch that had to fill.

A step gets one `wait` event for each interval in which a reason held it back. A step that does not
wait gets none. The events never reach a span as events: `spans` shows their totals as attributes.
"""

from time import monotonic_ns
from typing import Literal

from clearspan_engines.protocol.events import Event

from .folding import add_event
from .records import Step

WAIT_EVENT = "wait"
# A step has this event if its batch was the first that its worker ran.
FIRST_USE_EVENT = "first_use"
# A step has this event if its batch had room for a queued request, but that one's shapes differed.
SHAPE_SPLIT_EVENT = "shape_split"

# These words name span attributes and stages of the critical path, so traces promise them.
WaitReason = Literal[
    "backpressure",
    "response_cache",
    "instance_restart",
    "sequence_slot",
    "sequence_order",
    "response_order",
    "model_queue",
]
# A step may wait for several of these at once. The time then goes to the one that is listed first.
QUEUE_WAITS: tuple[WaitReason, ...] = (
    "backpressure",
    "response_cache",
    "instance_restart",
    "sequence_slot",
    "sequence_order",
)
# A step has at most this many events for one reason, since a client may pause without end.
_MAX_INTERVALS = 16


def begin_wait(step: Step, reason: WaitReason, now_ns: int, share: float = 1) -> None:
    """Note that a step waits for this reason, until `end_wait` or until it moves on.

    `share` is the part of the time that is due to the reason. While one instance of four restarts,
    it is a quarter, because the other three still work through the queue.
    """
    if latest := find_wait(step, reason):
        facts = latest.attributes
        if not facts["end_ns"] and facts.get("share", 1) == share:
            return
        end_wait(step, reason, now_ns)
        if len(_intervals(step, reason)) >= _MAX_INTERVALS:
            # Moving the last interval up to the present keeps the total without another event.
            latest.at_ns += now_ns - facts["end_ns"]
            facts["end_ns"] = 0
            return
    event = Event(now_ns, WAIT_EVENT, {"reason": reason, "end_ns": 0})
    if share < 1:
        event.attributes["share"] = share
    add_event(step, event)


def end_wait(step: Step, reason: WaitReason, now_ns: int) -> None:
    """Note that a reason no longer holds a step back. It does nothing if it never did."""
    if (event := find_wait(step, reason)) and not event.attributes["end_ns"]:
        event.attributes["end_ns"] = now_ns


def find_wait(step: Step, reason: WaitReason) -> Event | None:
    """Return the event of the latest interval in which a reason held a step back."""
    for event in reversed(step.events or ()):
        if event.name == WAIT_EVENT and event.attributes["reason"] == reason:
            return event
    return None


def has_event(step: Step, name: str) -> bool:
    return any(event.name == name for event in step.events or ())


def queue_waits(step: Step) -> tuple[dict[WaitReason, int], int]:
    """Divide the time before a step began. Returns each reason's share, and the batching delay.

    No time is counted twice, and what is left over was spent waiting for a busy instance.
    """
    if not step.events:
        return {}, step.batching_ns
    until_ns = step.begun_ns or step.end_ns or monotonic_ns()
    batching_since_ns = until_ns - step.batching_ns
    unclaimed = [(step.start_ns, until_ns)]
    shares: dict[WaitReason, int] = {}
    for reason in QUEUE_WAITS:
        for event in _intervals(step, reason):
            end_ns = min(event.attributes["end_ns"] or until_ns, until_ns)
            # During the batching delay, another instance was free.
            if reason == "instance_restart":
                end_ns = min(end_ns, batching_since_ns)
            due_ns = round((end_ns - event.at_ns) * event.attributes.get("share", 1))
            if ns := _claim(unclaimed, event.at_ns, event.at_ns + due_ns):
                shares[reason] = shares.get(reason, 0) + ns
    return shares, _claim(unclaimed, batching_since_ns, until_ns) if shares else step.batching_ns


def response_order_ns(step: Step) -> int:
    """Return how long `preserve_ordering` held a step's last response back."""
    event = find_wait(step, "response_order")
    return max(0, (step.end_ns or monotonic_ns()) - event.at_ns) if event else 0


def set_model_queue_wait(step: Step, since_ns: int, waited_ns: int | None) -> None:
    """Note or correct a step's wait in its model's own queue. With None, it still waits."""
    if (event := find_wait(step, "model_queue")) is None:
        add_event(step, event := Event(since_ns, WAIT_EVENT, {"reason": "model_queue"}))
    event.at_ns = since_ns
    event.attributes["end_ns"] = 0 if waited_ns is None else since_ns + waited_ns


def model_queue_waits(step: Step) -> list[tuple[int, int]]:
    """List when a step waited in its model's own queue. A wait that goes on has 0 for its end.

    These are the true times, whereas `begun_ns` is moved as if all the waiting had come first.
    """
    intervals = []
    for event in _intervals(step, "model_queue"):
        end_ns = event.attributes["end_ns"] or step.end_ns
        # The worker learns of a cancellation late, and may report a wait that outlasted the call.
        end_ns = min(end_ns, step.end_ns or end_ns)
        if not end_ns or event.at_ns < end_ns:
            intervals.append((event.at_ns, end_ns))
    return intervals


def _intervals(step: Step, reason: WaitReason) -> list[Event]:
    events = step.events or ()
    return [e for e in events if e.name == WAIT_EVENT and e.attributes["reason"] == reason]


def _claim(intervals: list[tuple[int, int]], start_ns: int, end_ns: int) -> int:
    """Remove one interval from a list of others, and return how much time that removed."""
    if end_ns <= start_ns:
        return 0
    taken_ns = sum(max(0, min(end, end_ns) - max(start, start_ns)) for start, end in intervals)
    intervals[:] = [
        (left, right)
        for start, end in intervals
        for left, right in ((start, min(end, start_ns)), (max(start, end_ns), end))
        if left < right
    ]
    return taken_ns
