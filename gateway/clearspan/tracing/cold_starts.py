"""Records that a request waited for a model to load on demand. `spans` shows that as a span."""

from collections.abc import Iterable
from typing import Literal

from clearspan_engines.protocol.events import Event

from .folding import add_event
from .records import Record, Step

COLD_START_EVENT = "cold_start"
# This says why the model was not loaded. Spans have the word, so traces promise it.
ColdStartReason = Literal["not_loaded", "idle", "evicted"]


class ColdStart:
    """One load of a model, and the event of each trace that waits for it."""

    def __init__(self, model: str, reason: ColdStartReason) -> None:
        # All the events share these facts, so that `end` completes every one of them.
        self._facts = {"model": model, "reason": reason, "end_ns": 0, "load_span_id": ""}

    def add_wait(self, traces: Iterable[Record | Step], since_ns: int) -> None:
        """Note the wait of a client's request, or of the steps that call the model."""
        for trace in traces:
            add_event(trace, Event(since_ns, COLD_START_EVENT, self._facts))

    def end(self, now_ns: int, load_span_id: str) -> None:
        self._facts |= {"end_ns": now_ns, "load_span_id": load_span_id}


def cold_starts(trace: Record | Step) -> list[Event]:
    return [event for event in trace.events or () if event.name == COLD_START_EVENT]


def wait_end_ns(event: Event, trace: Record | Step) -> int:
    """Return when a wait ended, or 0 if it goes on. A client may give up before the load ends."""
    return min(filter(None, (event.attributes["end_ns"], trace.end_ns)), default=0)
