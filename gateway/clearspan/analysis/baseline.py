"""Builds a request's baseline from the store, which /debug/surroundings/ID serves.

A trace alone cannot say whether it is unusual. The baseline adds what is `usual` for its model,
from a sample of healthy requests. For its failed and longest steps it also adds their neighbours:
the other requests in the same batch (`mates`), and those that held the instance (`ahead`).
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import median_low
from time import monotonic_ns

from ..storage.blocks import Store
from ..storage.queries import Match, TraceFilter, search
from ..tracing.ids import inner_span_id
from ..tracing.records import Record, Step
from ..tracing.schema import SCHEMA, Document
from ..tracing.spans import spans_of, tensor_document
from .critical_path import critical_path
from .tree import SpanNode, input_bytes, span_tree

# These bound the work, which a server does beside its requests.
_SAMPLE_SIZE = 100
_MAX_SAMPLED_STEPS = 1000
_MAX_NEIGHBOURS = 2000
_MAX_STEPS_EXAMINED = 4
_MAX_AHEAD = 3
_MAX_CLOCK_DRIFT_NS = 10**9


def baseline_document(store: Store, match: Match, running: Sequence[Record] = ()) -> Document:
    """Build the baseline of a request. `running` has the requests that are not yet in the store."""
    record = match.record
    usual = _summarize(_healthy_sample(store, record))
    callees = {part.model: part for part in match.tree if part.span_id != record.span_id}
    for callee in list(callees.values())[:_MAX_STEPS_EXAMINED]:
        if usual and (theirs := _summarize(_healthy_sample(store, callee))):
            usual = _with_callee(usual, theirs)
    return {
        "schema": SCHEMA,
        "span_id": record.span_id,
        "usual": usual,
        "steps": [
            _neighbours(store, part, step, running) for part, step in _steps_to_examine(match)
        ],
    }


def _healthy_sample(store: Store, record: Record) -> list[Record]:
    """Pick healthy requests for the same model: those just before this one, and then the latest."""
    if not record.steps or record.kind == "load":
        return []
    healthy = TraceFilter(record.model, "ok", limit=2 * _SAMPLE_SIZE)
    sample: dict[str, Record] = {}
    steps = 0
    for until_ns in (record.wall_ns, TraceFilter.until_wall_ns):
        for other in search(store, replace(healthy, until_wall_ns=until_ns)):
            # Those that ran beside it may have been slowed by the same cause.
            apart = other.end_wall_ns < record.wall_ns or other.wall_ns > record.end_wall_ns
            if apart and _are_comparable(record, other) and other.span_id not in sample:
                sample[other.span_id] = other
                steps += sum(1 for _ in other.walk())
                if len(sample) == _SAMPLE_SIZE or steps >= _MAX_SAMPLED_STEPS:
                    return list(sample.values())
    return list(sample.values())


def _are_comparable(record: Record, other: Record) -> bool:
    if other.model != record.model or other.kind == "load" or not other.steps:
        return False
    return _is_relayed(other) == _is_relayed(record)


def _is_relayed(record: Record) -> bool:
    """Whether a request was passed on to a remote server.

    A remote model often has the same name in both servers, and their times are not comparable.
    """
    batch = record.steps[0].batch
    return batch is not None and batch.reason == "remote"


def _with_callee(usual: Document, callee: Document) -> Document:
    """Replace the one time that a caller has for a remote step with the callee's own stages."""
    names = {model["model"] for model in callee["models"]}
    return usual | {
        key: [entry for entry in usual[key] if entry["model"] not in names]
        + [entry for entry in callee[key] if entry["model"] in names]
        for key in ("stages", "models")
    }


def _summarize(sample: list[Record]) -> Document | None:
    """Reduce a sample to its median times, its 90th percentile, and each model's typical call."""
    if not sample:
        return None
    trees = [span_tree(spans_of(r, private=False), r.end_wall_ns, r.span_id) for r in sample]
    durations = sorted(tree.duration_ns for tree in trees)
    stages: dict[str, list[dict[str, int]]] = defaultdict(list)
    steps: dict[str, list[SpanNode]] = defaultdict(list)
    for tree in trees:
        for model, times in _stage_times(tree).items():
            stages[model].append(times)
        for step in tree.steps():
            steps[step.name].append(step)
    return {
        "requests": len(sample),
        "median_ns": median_low(durations),
        "p90_ns": durations[(len(durations) - 1) * 9 // 10],
        "stages": [
            {"model": model, "stage": stage, "ns": median_low(run.get(stage, 0) for run in runs)}
            for model, runs in stages.items()
            for stage in dict.fromkeys(stage for run in runs for stage in run)
        ],
        "models": [_summarize_step(calls) for calls in steps.values()],
    }


def _stage_times(tree: SpanNode) -> dict[str, dict[str, int]]:
    """Return the times by model and stage.

    A step off the critical path counts too, since it may be on that of another request.
    """
    times: dict[str, dict[str, int]] = defaultdict(dict)
    for node in (tree, *tree.steps()):
        if node.model not in times:
            known = set(times)
            for part in critical_path(node):
                if part.model not in known:
                    times[part.model][part.stage] = part.ns
    return times


def _summarize_step(calls: list[SpanNode]) -> Document:
    by_size = sorted(calls, key=lambda call: input_bytes(call.get("inputs", ())))
    return {
        "model": calls[0].name,
        "inputs": by_size[(len(calls) - 1) // 2].get("inputs", []),
        "responses": median_low(call.get("responses.count", 0) for call in calls),
        "hashes": list(dict.fromkeys(call.get("model.hash", "") for call in calls)),
    }


def _steps_to_examine(match: Match) -> list[tuple[Record, Step]]:
    """Pick the few steps whose neighbours are looked up: the failed, and then the longest."""
    now_ns = monotonic_ns()
    steps = [(r, step) for r in match.tree or [match.record] for step in r.walk() if step.queued]
    steps.sort(key=lambda pair: (not pair[1].error, pair[1].start_ns - (pair[1].end_ns or now_ns)))
    return steps[:_MAX_STEPS_EXAMINED]


def _neighbours(store: Store, record: Record, step: Step, running: Sequence[Record]) -> Document:
    """Find the other members of a step's batch, and what its model ran while the step waited."""
    now_ns = monotonic_ns()
    waited_until_ns = step.begun_ns or step.end_ns or now_ns
    to_wall_ns = record.wall_ns - record.start_ns
    meanwhile = TraceFilter(
        step.model,
        since_wall_ns=step.start_ns + to_wall_ns,
        until_wall_ns=waited_until_ns + to_wall_ns,
        limit=_MAX_NEIGHBOURS,
    )
    others = {other.span_id: other for other in (*search(store, meanwhile), *running)}
    others.pop(record.span_id, None)
    mates, ahead = [], []
    for other in others.values():
        for theirs in other.walk():
            if (theirs.model, theirs.version) != (step.model, step.version):
                continue
            if step.batch and step.batch.size > 1 and theirs.batch == step.batch:
                mates.append(_neighbour_document(other, theirs))
            elif _share_a_clock(record, other) and (held_ns := _blocked_ns(step, theirs, now_ns)):
                ahead.append(_neighbour_document(other, theirs) | {"held_ns": held_ns})
    ahead.sort(key=lambda member: -member["held_ns"])
    return {
        "span_id": inner_span_id(record.span_id, step.number),
        "model": step.model,
        "mates": mates,
        "ahead": ahead[:_MAX_AHEAD],
        "ahead_count": len(ahead),
    }


def _share_a_clock(one: Record, other: Record) -> bool:
    """Whether two records come from one machine, judged by the offset between their two clocks.

    A shared store also holds other machines' records, whose instances have the same names.
    """
    drift_ns = (one.wall_ns - one.start_ns) - (other.wall_ns - other.start_ns)
    return abs(drift_ns) < _MAX_CLOCK_DRIFT_NS


def _blocked_ns(step: Step, other: Step, now_ns: int) -> int:
    """Return how much of `step`'s wait `other` held the instance for."""
    if not other.begun_ns or step.instance not in ("", other.instance):
        return 0
    # They overlapped, so `other` ran on another replica.
    if step.begun_ns and other.returned_ns > step.begun_ns:
        return 0
    freed_ns = other.returned_ns or other.end_ns or now_ns
    waited_until_ns = step.begun_ns or step.end_ns or now_ns
    return max(0, min(waited_until_ns, freed_ns) - max(step.start_ns, other.begun_ns))


def _neighbour_document(record: Record, step: Step) -> Document:
    return {
        "span_id": record.span_id,
        "request_id": record.request_id,
        "code": step.error or None,
        "inputs": [tensor_document(fact) for fact in step.inputs],
    }
