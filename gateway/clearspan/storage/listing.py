"""Lists requests so that one which crossed servers appears once, as its outermost record.

A node's part is left out only if its caller's record is there and passes the same filter. So a
filter that only the node's part passes, such as a warning's code, still finds that part.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ..tracing.records import Record
from .blocks import Store
from .distributed_trace import execute_ids
from .queries import TraceFilter, search

# A caller ends after its callee, and so is listed before it, unless it was cancelled or the clocks
# differ. The search for callers goes this far past the end of the list.
_CLOCK_SKEW_NS = 5 * 10**9
# One stream can leave any number of parts on a node, so the work of filling a list is bounded.
_MAX_SEARCHED = 50_000


def list_requests(
    store: Store, wanted: TraceFilter, running: Sequence[Record] = ()
) -> list[Record]:
    """Return up to `wanted.limit` requests: these running ones, and then the last to end."""
    depth = wanted.limit
    while True:
        stored = search(store, replace(wanted, limit=depth))
        records = [*running, *stored]
        parts = [r for r in records if r.parent_id and r.kind in ("grpc", "grpc_stream")]
        hidden = _called_by(records, parts)
        is_exhausted = len(stored) < depth
        unplaced = [part for part in parts if part.span_id not in hidden]
        if unplaced and not is_exhausted:
            hidden |= _called_by(_same_traces(store, wanted, unplaced), unplaced)
        listed = [record for record in records if record.span_id not in hidden]
        if len(listed) >= wanted.limit or is_exhausted or depth >= _MAX_SEARCHED:
            return listed[: wanted.limit]
        depth = min(4 * depth, _MAX_SEARCHED)


def _called_by(callers: Iterable[Record], parts: Sequence[Record]) -> set[str]:
    """Return the span IDs of the parts whose callers are among these records."""
    by_trace: dict[str, dict[str, list[Record]]] = defaultdict(lambda: defaultdict(list))
    for part in parts:
        by_trace[part.trace_id][part.parent_id].append(part)
    called: set[str] = set()
    for caller in callers:
        if by_parent := by_trace.get(caller.trace_id):
            for span_id in execute_ids(caller):
                called.update(part.span_id for part in by_parent.pop(span_id, ()))
            # A long stream keeps only some of its steps, so the others' span IDs are not known.
            if any(step.folds for step in caller.walk()):
                rest = (part for siblings in by_parent.values() for part in siblings)
                called.update(part.span_id for part in rest if _was_sent_during(caller, part))
    return called


def _was_sent_during(caller: Record, part: Record) -> bool:
    return (
        bool(part.caller)
        and part.caller == caller.server
        and part is not caller
        and part.wall_ns >= caller.wall_ns - _CLOCK_SKEW_NS
        and (not caller.end_ns or part.wall_ns <= caller.end_wall_ns + _CLOCK_SKEW_NS)
    )


def _same_traces(store: Store, wanted: TraceFilter, parts: Sequence[Record]) -> Iterator[Record]:
    """Yield the stored records that pass the filter and may share a trace with these parts."""
    trace_ids = {part.trace_id.encode() for part in parts}
    since_ns = max(wanted.since_wall_ns, min(part.wall_ns for part in parts) - _CLOCK_SKEW_NS)
    # Redis would search each block once for each ID, so all the keys are fetched and tested here.
    blocks = replace(wanted.for_blocks(), any_key=[b"\t"], since_wall_ns=since_ns)
    for hit in store.scan(blocks):
        if not trace_ids.isdisjoint(hit.keys.split(b"\t")):
            yield from filter(wanted.admits, hit.read())
