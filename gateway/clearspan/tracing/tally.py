"""Counts findings by what they are about, so that a repeat is not logged again."""

from collections import OrderedDict
from dataclasses import dataclass

from clearspan_engines.contract.findings import Finding

from .records import Record

_MAX_ENTRIES = 1000


@dataclass(slots=True)
class Entry:
    finding: Finding  # the latest, like the ids
    trace_id: str
    span_id: str
    first_wall_ns: int
    last_wall_ns: int
    count: int = 1


class Tally:
    def __init__(self) -> None:
        self._entries: OrderedDict[tuple[str, ...], Entry] = OrderedDict()

    def __contains__(self, finding: Finding) -> bool:
        return finding.key in self._entries

    def add(
        self, finding: Finding, record: Record | None, wall_ns: int, *, is_repeat: bool = False
    ) -> bool:
        """Returns whether it is the first of its kind. A repeat in one request adds nothing."""
        ids = (record.trace_id, record.span_id) if record else ("", "")
        key = finding.key
        if entry := self._entries.get(key):
            entry.finding, entry.last_wall_ns = finding, wall_ns
            entry.count += not is_repeat
            if record:
                entry.trace_id, entry.span_id = ids
            self._entries.move_to_end(key)
            return False
        self._entries[key] = Entry(finding, *ids, wall_ns, wall_ns)
        if len(self._entries) > _MAX_ENTRIES:
            self._entries.popitem(last=False)
        return True

    def newest_first(self) -> list[Entry]:
        return list(reversed(self._entries.values()))
