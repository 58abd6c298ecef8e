"""The traces that wait to be exported. When there is no room, healthy ones give way."""

from collections import Counter, OrderedDict

from msgspec import Struct

from ..tracing.records import Record

_MAX_ATTEMPTS = 5
_REASONS = ("backlog_healthy", "backlog_notable", "send_failed", "unencodable")


class Parcel(Struct):
    record: Record
    mates: dict[str, str]  # the trace id of each request that shared a batch, by its span id
    is_notable: bool  # failed, flagged or slow
    attempts: int = 0


class Backlog:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._notable: OrderedDict[str, Parcel] = OrderedDict()
        self._healthy: OrderedDict[str, Parcel] = OrderedDict()
        self.dropped = Counter(dict.fromkeys(_REASONS, 0))

    def __len__(self) -> int:
        return len(self._notable) + len(self._healthy)

    def add(self, parcel: Parcel) -> bool:
        """Returns whether it found room."""
        if len(self) >= self._limit:
            if not (parcel.is_notable and self._healthy):
                self.dropped["backlog_notable" if parcel.is_notable else "backlog_healthy"] += 1
                return False
            self._healthy.popitem(last=False)
            self.dropped["backlog_healthy"] += 1
        (self._notable if parcel.is_notable else self._healthy)[parcel.record.span_id] = parcel
        return True

    def promote(self, span_id: str) -> None:
        if parcel := self._healthy.pop(span_id, None):
            parcel.is_notable = True
            self._notable[span_id] = parcel

    def take(self, ended_by_ns: int) -> Parcel | None:
        """The oldest notable one, or else the oldest healthy one."""
        for queue in (self._notable, self._healthy):
            if queue and next(iter(queue.values())).record.end_ns <= ended_by_ns:
                return queue.popitem(last=False)[1]
        return None

    def put_back(self, parcels: list[Parcel]) -> None:
        """They could not be sent. One that the collector will never take must not stay for ever."""
        for parcel in parcels:
            parcel.attempts += 1
            if parcel.is_notable and parcel.attempts < _MAX_ATTEMPTS:
                self.add(parcel)
            else:
                self.dropped["send_failed"] += 1
