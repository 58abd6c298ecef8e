"""The traces that wait to be exported. When there is no room, healthy ones give way."""

from collections import Counter, OrderedDict

from .messages import QueuedTrace

_MAX_ATTEMPTS = 5
_REASONS = ("backlog_healthy", "backlog_notable", "send_failed", "unencodable")


class ExportBacklog:
    """A bounded queue in which notable traces go first. It counts what it drops, by reason."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._notable: OrderedDict[str, QueuedTrace] = OrderedDict()
        self._healthy: OrderedDict[str, QueuedTrace] = OrderedDict()
        self.dropped = Counter(dict.fromkeys(_REASONS, 0))

    def __len__(self) -> int:
        return len(self._notable) + len(self._healthy)

    def add(self, trace: QueuedTrace) -> bool:
        """Queue a trace, and return whether there was room for it."""
        if len(self) >= self._limit:
            if not (trace.is_notable and self._healthy):
                self.dropped["backlog_notable" if trace.is_notable else "backlog_healthy"] += 1
                return False
            self._healthy.popitem(last=False)
            self.dropped["backlog_healthy"] += 1
        (self._notable if trace.is_notable else self._healthy)[trace.record.span_id] = trace
        return True

    def promote(self, span_id: str) -> None:
        """Treat a queued trace as notable from now on."""
        if trace := self._healthy.pop(span_id, None):
            trace.is_notable = True
            self._notable[span_id] = trace

    def take(self, ended_by_ns: int) -> QueuedTrace | None:
        """Remove the oldest notable trace that had ended by then, or else the oldest healthy."""
        for queue in (self._notable, self._healthy):
            if queue and next(iter(queue.values())).record.end_ns <= ended_by_ns:
                return queue.popitem(last=False)[1]
        return None

    def put_back(self, traces: list[QueuedTrace]) -> None:
        """Queue the notable ones of traces that could not be sent, up to `_MAX_ATTEMPTS` times."""
        for trace in traces:
            trace.attempts += 1
            if trace.is_notable and trace.attempts < _MAX_ATTEMPTS:
                self.add(trace)
            else:
                self.dropped["send_failed"] += 1
