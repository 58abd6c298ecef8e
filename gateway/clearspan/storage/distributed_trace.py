"""Finds the records that one request left in several processes.

A callee has its caller's trace id, and the `execute` span of the calling step as its parent.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from ..tracing.ids import inner_span_id
from ..tracing.records import Record
from .blocks import END_OF_TIME_NS, BlockFilter, Hit, Store
from .packing import HAS_PARENT, label

_MAX_CLOCK_SKEW_NS = 300 * 10**9
_MAX_RECORDS = 200
_MAX_HOPS = 8
# One trace id may cover thousands of requests. A caller ends soon after its callee.
_BLOCKS_TO_TRY_FOR_CALLER = 32


def distributed_trace(store: Store, record: Record, running: Sequence[Record] = ()) -> list[Record]:
    """Return the record with its callers and all their callees, each caller before its callees."""
    running = [other for other in running if other.trace_id == record.trace_id]
    callers = [record]
    while callers[0].parent_id and len(callers) <= _MAX_HOPS:
        caller = _caller_of(store, callers[0], running)
        if caller is None:
            break
        callers.insert(0, caller)
    callees = _Callees(store, callers[0], [*running, *callers])
    tree = callers[:1]
    seen = {callers[0].span_id}
    for caller in tree:  # The list grows as callees are found, so this is breadth first.
        for span_id in execute_ids(caller) if len(tree) < _MAX_RECORDS else ():
            found = [callee for callee in callees.below(span_id) if callee.span_id not in seen]
            seen.update(callee.span_id for callee in found)
            tree += found[:_MAX_RECORDS]
    return tree + [member for member in callers if member.span_id not in seen]


def latest_copies(records: Iterable[Record]) -> list[Record]:
    """Keep each record's last revision. One that changes after it is stored is stored again."""
    latest: dict[str, Record] = {}
    for record in records:
        known = latest.get(record.span_id)
        if known is None or record.revision >= known.revision:
            latest[record.span_id] = record
    return list(latest.values())


class _Callees:
    """An index of one trace's stored records, by their parent span."""

    def __init__(self, store: Store, root: Record, in_memory: list[Record]) -> None:
        self._trace_id = root.trace_id
        self._in_memory = in_memory
        self._hits: dict[bytes, list[Hit]] = defaultdict(list)  # The key is a parent's span ID.
        parent_ids = re.compile(rb"\t%s\t[^\t]*\t([0-9a-f]{16})" % root.trace_id.encode())
        for hit in store.scan(_around(root, [label(HAS_PARENT)])):
            for parent_id in set(parent_ids.findall(hit.keys)):
                self._hits[parent_id].append(hit._replace(keys=b""))

    def below(self, span_id: str) -> list[Record]:
        hits = self._hits.get(span_id.encode(), [])[:_MAX_RECORDS]
        records = [*(record for hit in hits for record in hit.read()), *self._in_memory]
        wanted = (self._trace_id, span_id)
        callees = latest_copies(r for r in records if (r.trace_id, r.parent_id) == wanted)
        return sorted(callees, key=lambda record: record.wall_ns)


def _caller_of(store: Store, callee: Record, running: Sequence[Record]) -> Record | None:
    def is_caller(record: Record) -> bool:
        return record.trace_id == callee.trace_id and callee.parent_id in execute_ids(record)

    hits = [hit._replace(keys=b"") for hit in store.scan(_around(callee, []))]
    hits.sort(key=lambda hit: abs(hit.last_wall_ns - callee.end_wall_ns))
    records = [record for hit in hits[:_BLOCKS_TO_TRY_FOR_CALLER] for record in hit.read()]
    return next(iter(latest_copies(filter(is_caller, [*records, *running]))), None)


def _around(record: Record, labels: list[bytes]) -> BlockFilter:
    """Make a filter for blocks that have the record's trace ID, at about the record's time."""
    return BlockFilter(
        any_key=[record.trace_id.encode()],
        labels=labels,
        since_wall_ns=max(0, record.wall_ns - _MAX_CLOCK_SKEW_NS),
        until_wall_ns=record.end_wall_ns + _MAX_CLOCK_SKEW_NS if record.end_ns else END_OF_TIME_NS,
    )


def execute_ids(record: Record) -> list[str]:
    """List the span IDs that this record's callees on other servers can have as their parent."""
    return [inner_span_id(record.span_id, step.number, "execute") for step in record.walk()]
