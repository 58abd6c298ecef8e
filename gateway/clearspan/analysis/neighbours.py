"""Finds the other requests in a step's batch, and those that held its instance while it waited."""

from collections import Counter
from collections.abc import Iterator, Sequence
from time import monotonic_ns

from ..storage.blocks import Store
from ..storage.queries import Match, TraceFilter, search
from ..tracing import waits
from ..tracing.ids import inner_span_id
from ..tracing.records import Record, Step
from ..tracing.schema import Document
from ..tracing.spans import tensor_document
from .engine_neighbours import (
    Neighbour,
    active_neighbours,
    caller_document,
    engine_document,
    model_queue_intervals,
    overlap_ns,
)

# These bound the work, which a server does beside its requests.
_MAX_NEIGHBOURS = 2000
_MAX_STEPS_EXAMINED = 4
_MAX_AHEAD = 3
_MAX_CLOCK_DRIFT_NS = 10**9

_Placed = tuple[Record, Step]


def neighbour_documents(store: Store, match: Match, running: Sequence[Record]) -> list[Document]:
    """Examine the few steps that matter most: the failed, and then the longest."""
    now_ns = monotonic_ns()
    parts = match.tree or [match.record]
    steps = [(part, step) for part in parts for step in part.walk() if step.queued]
    steps.sort(key=lambda pair: (not pair[1].error, pair[1].start_ns - (pair[1].end_ns or now_ns)))
    return [
        _neighbours(step, record, parts, _candidates(store, record, step, running), now_ns)
        for record, step in steps[:_MAX_STEPS_EXAMINED]
    ]


def _candidates(
    store: Store, record: Record, step: Step, running: Sequence[Record]
) -> list[Record]:
    """List the requests that used a step's model while the step waited, or shared its engine."""
    to_wall_ns, now_ns = record.wall_ns - record.start_ns, monotonic_ns()
    until_ns = _waited_until_ns(step, now_ns)
    if step.tokens or waits.model_queue_waits(step):
        until_ns = step.end_ns or now_ns
    meanwhile = TraceFilter(
        step.model,
        since_wall_ns=step.start_ns + to_wall_ns,
        until_wall_ns=until_ns + to_wall_ns,
        limit=_MAX_NEIGHBOURS,
    )
    return list({other.span_id: other for other in (*search(store, meanwhile), *running)}.values())


def _neighbours(
    step: Step, record: Record, parts: Sequence[Record], candidates: list[Record], now_ns: int
) -> Document:
    own, others = _calls_to_its_model(step, record, parts, candidates)
    mates = {r.span_id: (r, theirs) for r, theirs in others if _share_a_batch(step, theirs)}
    ahead: dict[str, Document] = {}
    # The members of a batch hold an instance together, so causes are counted once for each batch.
    batches: dict[int, tuple[int, list[Step]]] = {}
    for other, theirs in (*own, *others):
        if theirs.batch and (held_ns := _blocked_ns(step, theirs, now_ns)):
            batches.setdefault(theirs.batch.id, (held_ns, []))[1].append(theirs)
            if all(other is not part for part in parts):
                entry = ahead.setdefault(other.span_id, _member(other, theirs) | {"held_ns": 0})
                entry["held_ns"] += held_ns
    held: Counter[str] = Counter()
    own_numbers = {call.number for _, call in own}
    for held_ns, members in batches.values():
        held.update(dict.fromkeys(_traits(members, own_numbers), held_ns))
    if "restart_backlog" in held:
        # A restart set the queue back by no more than it lasted, so any further backlog is load.
        outage_ns = max(_restart_ns(call) for _, members in batches.values() for call in members)
        held["restart_backlog"] = min(held["restart_backlog"], outage_ns - _restart_ns(step))
    active = active_neighbours(step, [*own, *others], now_ns)
    ahead = _ahead_in_model_queue(step, active, parts, now_ns) or ahead
    return {
        "span_id": inner_span_id(record.span_id, step.number),
        "model": step.model,
        "mates": [_member(*mate) for mate in mates.values()],
        "own_mates": sum(_share_a_batch(step, call) for _, call in own),
        "ahead": sorted(ahead.values(), key=lambda entry: -entry["held_ns"])[:_MAX_AHEAD],
        "ahead_count": len(ahead),
        # If the search was cut short, these sums would make the instance look idle.
        "held_by": dict(+held) if len(candidates) < _MAX_NEIGHBOURS else None,
        "engine": engine_document(step, active, now_ns),
    }


def _ahead_in_model_queue(
    step: Step, active: list[Neighbour], parts: Sequence[Record], now_ns: int
) -> dict[str, Document]:
    """Find the requests that ran while a step waited, if it waited mostly in its model's queue."""
    waited = model_queue_intervals(step, now_ns)
    if (
        2 * sum(end - start for start, end in waited)
        < _waited_until_ns(step, now_ns) - step.start_ns
    ):
        return {}
    ahead: dict[str, Document] = {}
    for other, theirs, interval in active:
        if (held_ns := overlap_ns(waited, interval)) and all(other is not part for part in parts):
            entry = ahead.setdefault(other.span_id, _member(other, theirs) | {"held_ns": 0})
            entry["held_ns"] += held_ns
    return ahead


def _calls_to_its_model(
    step: Step, record: Record, parts: Sequence[Record], candidates: list[Record]
) -> tuple[list[_Placed], list[_Placed]]:
    """Return the other calls to a step's model on its server: the request's own, and the rest."""

    def calls_in(records: Sequence[Record]) -> Iterator[_Placed]:
        for other in records:
            for theirs in other.walk() if _share_a_server(record, other) else ():
                if (theirs.model, theirs.version) == (step.model, step.version):
                    yield other, theirs

    own = list(calls_in(parts))
    # A call that a whole batch made is in each member's record, under the same number.
    numbers = {(call.number, call.start_ns) for _, call in own}
    span_ids = {part.span_id for part in parts}
    strangers = calls_in([other for other in candidates if other.span_id not in span_ids])
    return (
        [(part, call) for part, call in own if call is not step],
        [(other, call) for other, call in strangers if (call.number, call.start_ns) not in numbers],
    )


def _traits(batch: list[Step], own_numbers: set[int]) -> Iterator[str]:
    """Name what is true of a batch that held the instance, for the keys of `held_by`."""
    yield "any"
    if any(member.number in own_numbers for member in batch):
        yield "own_calls"
    if any(waits.has_event(member, waits.FIRST_USE_EVENT) for member in batch):
        yield "first_use"
    if any(waits.find_wait(member, "instance_restart") for member in batch):
        yield "restart_backlog"
    reason = batch[0].batch and batch[0].batch.reason
    was_split = any(waits.has_event(member, waits.SHAPE_SPLIT_EVENT) for member in batch)
    if was_split or reason == "next_has_other_shape":
        yield "other_shapes"


def _restart_ns(step: Step) -> int:
    return waits.queue_waits(step)[0].get("instance_restart", 0)


def _share_a_server(one: Record, other: Record) -> bool:
    """Whether two records come from one server. Others have instances of the same names.

    Old records do not name their server, so the offset between their two clocks is compared too.
    """
    drift_ns = (one.wall_ns - one.start_ns) - (other.wall_ns - other.start_ns)
    return one.server == other.server and abs(drift_ns) < _MAX_CLOCK_DRIFT_NS


def _share_a_batch(step: Step, other: Step) -> bool:
    return bool(step.batch and step.batch.size > 1 and other.batch == step.batch)


def _waited_until_ns(step: Step, now_ns: int) -> int:
    return step.begun_ns or step.end_ns or now_ns


def _blocked_ns(step: Step, other: Step, now_ns: int) -> int:
    """Return how much of `step`'s wait `other` held the instance for."""
    if not other.begun_ns or step.instance not in ("", other.instance):
        return 0
    if _share_a_batch(step, other) or (other.batch and other.batch.reason == "remote"):
        return 0
    # They overlapped, so `other` ran on another replica.
    if step.begun_ns and other.returned_ns > step.begun_ns:
        return 0
    freed_ns = other.returned_ns or other.end_ns or now_ns
    return max(
        0, min(_waited_until_ns(step, now_ns), freed_ns) - max(step.start_ns, other.begun_ns)
    )


def _member(record: Record, step: Step) -> Document:
    return caller_document(record, step) | {
        "code": step.error or None,
        "inputs": [tensor_document(fact) for fact in step.inputs],
    }
