"""Records that a request waited for a model to load on demand. `spans` shows that as a span."""

from collections.abc import Iterable
from typing import Literal

from clearspan_engines.protocol.events import Event

from .folding import add_event
from .records import Record, Step

# This names the event, the span that is made of it, and that stage of the critical path.
COLD_START = "cold_start"
# This says why the model was not loaded. Spans carry these values, so they must not change.
ColdStartReason = Literal["not_loaded", "idle", "evicted"]
ADVICE: dict[str, str] = {
    "not_loaded": "to have `{model}` loaded before its first request, name it in --load-model",
    "idle": "raise --idle-unload-secs, or keep `{model}` loaded with --load-model",
    "evicted": "raise --max-model-memory-bytes or add a replica, or keep `{model}` loaded with "
    "--load-model",
}


class ColdStart:
    """One load of a model, and the event of each trace that waits for it."""

    def __init__(self, model: str, reason: ColdStartReason) -> None:
        # All the events share these facts, so that `end` completes every one of them.
        self._facts = {"model": model, "reason": reason, "end_ns": 0, "load_span_id": ""}

    def add_wait(self, traces: Iterable[Record | Step], since_ns: int) -> None:
        """Note the wait of a client's request, or of the steps that call the model."""
        for trace in traces:
            add_event(trace, Event(since_ns, COLD_START, self._facts))

    def end(self, now_ns: int, load_span_id: str) -> None:
        self._facts |= {"end_ns": now_ns, "load_span_id": load_span_id}


def cold_starts(trace: Record | Step) -> list[Event]:
    return [event for event in trace.events or () if event.name == COLD_START]


def wait_end_ns(event: Event, trace: Record | Step) -> int:
    """Return when a wait ended, or 0 if it goes on. A client may give up before the load ends."""
    return min(filter(None, (event.attributes["end_ns"], trace.end_ns)), default=0)


def cold_start_ns(trace: Record | Step) -> int:
    """Return how long a request or a step has waited for loads. Waits side by side count once."""
    total_ns = counted_until_ns = 0
    for event in cold_starts(trace):
        end_ns = wait_end_ns(event, trace)
        total_ns += max(0, end_ns - max(event.at_ns, counted_until_ns))
        counted_until_ns = max(counted_until_ns, end_ns)
    return total_ns
