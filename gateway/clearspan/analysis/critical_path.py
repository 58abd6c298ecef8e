"""Splits a request's time among the things that it was waiting for, so that the parts add up."""

from collections.abc import Iterator
from dataclasses import dataclass

from .tree import SpanNode

# These are the stages. A span that an engine or a model records is one too, under its own name.
RECEIVE = "receive"
BATCHING = "batching_delay"
BUSY = "busy_instance"
EXECUTE = "execute"
TRANSFER = "transfer"
SLOW_READER = "slow_reader"
REPLY = "reply"
GATEWAY = "gateway"  # This is all the time of a load, or of a request that reached no model.


@dataclass
class StageTime:
    """The time that one stage of one model added to a request."""

    model: str  # This is empty for a stage of the request itself, such as RECEIVE.
    stage: str
    ns: int
    node: SpanNode  # This is the span that contributed the most.


def critical_path(root: SpanNode) -> list[StageTime]:
    """Return the total for each stage of each model, in the order in which they first ran."""
    parts: dict[tuple[str, str], StageTime] = {}
    most_ns: dict[tuple[str, str], int] = {}
    for piece in _stage_times(root, root.start_ns, root.end_ns):
        if piece.ns <= 0:
            continue
        key = (piece.model, piece.stage)
        part = parts.setdefault(key, StageTime(*key, 0, piece.node))
        part.ns += piece.ns
        if piece.ns > most_ns.get(key, 0):
            most_ns[key], part.node = piece.ns, piece.node
    return list(parts.values())


def _stage_times(node: SpanNode, start_ns: int, end_ns: int) -> Iterator[StageTime]:
    """Divide an interval of a span between the span itself and the children that it awaited."""
    chain = _awaited_children(node, start_ns, end_ns)
    own_ns = end_ns - start_ns - sum(end - start for _, start, end in chain)
    below = (piece for link in chain for piece in _stage_times(*link))
    if node.kind == "request" and node.parent is None and chain:
        received_ns = chain[0][1] - start_ns
        yield StageTime("", RECEIVE, received_ns, node)
        yield from below
        yield StageTime("", REPLY, own_ns - received_ns, node)
    elif node.kind == "model":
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
    for child in sorted(node.children, key=lambda child: (-child.end_ns, child.start_ns)):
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
    yield StageTime(node.model, rest, own_ns, node)


def _measured_stages(node: SpanNode) -> tuple[list[tuple[str, str, int]], str]:
    """Return the separately measured shares of a span's own time, and the stage of the rest."""
    model = node.model
    match node.kind:
        case "queue":
            return [(model, BATCHING, node.get("queue.batching_ns", 0))], BUSY
        case "execute" if node.stage("request"):  # Another server did the work.
            return _measured_waits(node.parent or node), TRANSFER
        case "execute":
            copying_ns = node.get("execute.input_ns", 0) + node.get("execute.output_ns", 0)
            return [*_measured_waits(node.parent or node), (model, TRANSFER, copying_ns)], EXECUTE
        case "model":
            return [] if node.stage("execute") else _measured_waits(node), TRANSFER
        case "request":
            return [], TRANSFER if node.parent else GATEWAY
    return [], node.name


def _measured_waits(step: SpanNode) -> list[tuple[str, str, int]]:
    """Return a step's waits that have no span: for its reader, and for folded repeats of calls."""
    folds = [(fold["model"], EXECUTE, fold["total_ns"]) for fold in step.get("folded", ())]
    return [(step.model, SLOW_READER, step.get("responses.paused_ns", 0)), *folds]
