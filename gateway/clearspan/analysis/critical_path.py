"""Splits a request's time among the things that it was waiting for, so that the parts add up."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from ..tracing import cold_starts
from ..tracing.waits import QUEUE_WAITS
from .model_queue import is_model_queue, stages_in_true_order
from .tree import SpanNode

# These are the stages. A span that an engine or a model records is one too, under its own name.
RECEIVE = "receive"
BATCHING = "batching_delay"
BUSY = "busy_instance"
EXECUTE = "execute"
TRANSFER = "transfer"
SLOW_READER = "slow_reader"
REPLY = "reply"
# This is the server's own work: between an ensemble's steps, or for a request that ran no model.
GATEWAY = "gateway"
# This is all the time of a remote step that the remote's spans do not cover.
REMOTE = "remote_call"
# These are the spans in which a language model reads its prompt, and generates the rest.
PREFILL = "prefill"
DECODE = "decode"
POOL = "pool"  # An embedding model has this in place of both.
TOKEN_STAGES = (PREFILL, DECODE, POOL)
# These are spelled as in tracing/waits.py, which records them.
BACKPRESSURE = "backpressure"
CACHE = "response_cache"
RESTART = "instance_restart"
SEQUENCE_SLOT = "sequence_slot"
SEQUENCE_ORDER = "sequence_order"
RESPONSE_ORDER = "response_order"
MODEL_QUEUE = "model_queue"
COLD_START = cold_starts.COLD_START
# In these stages, a step waits for something other than the work on its own request.
WAITS = frozenset(
    (
        BATCHING,
        BUSY,
        MODEL_QUEUE,
        SLOW_READER,
        BACKPRESSURE,
        RESTART,
        SEQUENCE_SLOT,
        SEQUENCE_ORDER,
        RESPONSE_ORDER,
        COLD_START,
    )
)
STAGES = WAITS | {RECEIVE, EXECUTE, TRANSFER, REPLY, GATEWAY, REMOTE, CACHE}

_Share = tuple[str, str, int]  # This is a model, one of its stages, and a time.


@dataclass
class StageTime:
    """The time that one stage of one model added to a request."""

    model: str  # This is empty for a stage of the request itself, such as RECEIVE.
    stage: str
    ns: int
    node: SpanNode  # This is the span that contributed the most.


def is_execution(stage: str) -> bool:
    """Whether a stage is a model's own code, which includes the spans that the code records."""
    return stage == EXECUTE or stage not in STAGES


def critical_path(root: SpanNode) -> list[StageTime]:
    """Return the total for each stage of each model, in the order in which they first ran."""
    parts: dict[tuple[str, str], StageTime] = {}
    most_ns: dict[tuple[str, str], int] = {}
    is_request = root.kind == "request"
    pieces = _request_times(root) if is_request else _stage_times(root, root.start_ns, root.end_ns)
    for piece in pieces:
        if piece.ns <= 0:
            continue
        key = (piece.model, piece.stage)
        part = parts.setdefault(key, StageTime(*key, 0, piece.node))
        part.ns += piece.ns
        if piece.ns > most_ns.get(key, 0):
            most_ns[key], part.node = piece.ns, piece.node
    return list(parts.values())


def critical_intervals(root: SpanNode) -> Iterator[tuple[SpanNode, int, int]]:
    """Yield the critical path in order of time, as (span, start_ns, end_ns) intervals."""

    def turns(node: SpanNode, start_ns: int, end_ns: int) -> Iterator[tuple[SpanNode, int, int]]:
        for child, begin_ns, until_ns in _awaited_children(node, start_ns, end_ns):
            yield node, start_ns, begin_ns
            yield from turns(child, begin_ns, until_ns)
            start_ns = until_ns
        yield node, start_ns, end_ns

    return (turn for turn in turns(root, root.start_ns, root.end_ns) if turn[1] < turn[2])


def _request_times(request: SpanNode) -> Iterator[StageTime]:
    """Divide the time of the request that is being explained, even if another server sent it."""
    chain = _awaited_children(request, request.start_ns, request.end_ns)
    if not chain:
        yield StageTime("", GATEWAY, request.duration_ns, request)
        return
    yield StageTime("", RECEIVE, chain[0][1] - request.start_ns, request)
    for link in chain:
        yield from _stage_times(*link)
    gaps_ns = sum(later[1] - earlier[2] for earlier, later in pairwise(chain))
    yield StageTime("", GATEWAY, gaps_ns, request)
    yield StageTime("", REPLY, request.end_ns - chain[-1][2], request)


def _stage_times(node: SpanNode, start_ns: int, end_ns: int) -> Iterator[StageTime]:
    """Divide an interval of a span between the span itself and the children that it awaited."""
    chain = _awaited_children(node, start_ns, end_ns)
    own_ns = end_ns - start_ns - sum(end - start for _, start, end in chain)
    below = (piece for link in chain for piece in _stage_times(*link))
    if node.kind == "model":
        yield from below
        yield from _own_times(node, own_ns)
    else:
        yield from _own_times(node, own_ns)
        yield from below


def _awaited_children(
    node: SpanNode, start_ns: int, end_ns: int
) -> list[tuple[SpanNode, int, int]]:
    """List the children that a span waited for, each with the start and end of that wait.

    This works back from the end: at each time, the span waited for the child that finished last.
    """
    chain = []
    children = stages_in_true_order(node) or node.children
    for child in sorted(children, key=lambda child: (-child.end_ns, child.start_ns)):
        begin, end = max(start_ns, child.start_ns), min(end_ns, child.end_ns)
        if begin < end:
            chain.append((child, begin, end))
            end_ns = begin
    return chain[::-1]


def _own_times(node: SpanNode, own_ns: int) -> Iterator[StageTime]:
    """Divide the time that a span spent outside its children among its stages."""
    known, rest = _measured_stages(node)
    for owner, stage, ns in known:
        taken_ns = min(own_ns, ns)
        own_ns -= taken_ns
        yield StageTime(owner, stage, taken_ns, node)
    yield StageTime(node.get("cold_start.model", node.model), rest, own_ns, node)


def _measured_stages(node: SpanNode) -> tuple[list[_Share], str]:
    """Return the separately measured shares of a span's own time, and the stage of the rest."""
    model, step = node.model, node.parent or node
    match node.kind:
        case "queue" | "inner" if is_model_queue(node):
            return [], MODEL_QUEUE
        case "execute" if node.get("execute.interrupted"):  # The last part has the measured shares.
            return [], EXECUTE
        case "queue":
            waits: list[_Share] = [
                (model, wait, node.get(f"queue.{wait}_ns", 0)) for wait in QUEUE_WAITS
            ]
            batching = (model, BATCHING, node.get("queue.batching_ns", 0))
            if step.events("retry"):  # The time went on endpoints that did not take the call.
                return waits, REMOTE
            return [*waits, batching], GATEWAY if step.is_remote else BUSY
        case "execute" if step.is_remote:
            encoding = (model, GATEWAY, node.get("execute.input_ns", 0))
            # Without the remote's own spans, its count of tokens still gives these two times.
            phases = () if node.stage("request") else (PREFILL, DECODE)
            counted = [(model, phase, step.get(f"tokens.{phase}_ns", 0)) for phase in phases]
            return [*counted, *_measured_waits(step), encoding], REMOTE
        case "execute":
            copying_ns = node.get("execute.input_ns", 0) + node.get("execute.output_ns", 0)
            return [*_measured_waits(step), (model, TRANSFER, copying_ns)], EXECUTE
        case "model":
            return _stages_of_step(node)
        case "request":
            return [], REMOTE
    return [], node.name


def _stages_of_step(step: SpanNode) -> tuple[list[_Share], str]:
    """Like `_measured_stages`, for the time that a step spent neither queued nor executing."""
    if step.is_remote:
        return [], GATEWAY
    if step.stage("execute"):  # What is left is the response's way back from the worker.
        return [(step.model, RESPONSE_ORDER, step.get("responses.held_ns", 0))], TRANSFER
    if step.get("cache") in ("hit", "pending"):
        return [(step.model, BACKPRESSURE, step.get("backpressure_ns", 0))], CACHE
    # An ensemble that missed the cache spent the time before its first step on the look-up.
    missed = step.get("cache") == "miss" and step.children
    look_up_ns = max(0, step.children[0].start_ns - step.start_ns) if missed else 0
    return [(step.model, CACHE, look_up_ns), *_measured_waits(step)], GATEWAY


def _measured_waits(step: SpanNode) -> list[_Share]:
    """Return a step's waits that have no span: for its reader, and for folded repeats of calls."""
    folds = [(fold["model"], EXECUTE, fold["total_ns"]) for fold in step.get("folded", ())]
    return [(step.model, SLOW_READER, step.get("responses.paused_ns", 0)), *folds]
