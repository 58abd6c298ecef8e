"""Splits a request's time among the things that it was waiting for, so that the parts add up."""

from collections.abc import Iterator
from dataclasses import dataclass

from .tree import Node

# A span of an engine's or a model's own is a stage too, under its own name.
RECEIVE = "receive"
BATCHING = "batching_delay"
BUSY = "busy_instance"
EXECUTE = "execute"
TRANSFER = "transfer"
SLOW_READER = "slow_reader"
REPLY = "reply"
GATEWAY = "gateway"  # of a request that reached no model, or of a load


@dataclass
class Part:
    model: str  # empty for the request's own
    stage: str
    ns: int
    node: Node  # the span that gave the most to it


def critical_path(root: Node) -> list[Part]:
    """One part for each stage of each model, in the order in which they first came."""
    parts: dict[tuple[str, str], Part] = {}
    most_ns: dict[tuple[str, str], int] = {}
    for piece in _pieces(root, root.start_ns, root.end_ns):
        if piece.ns <= 0:
            continue
        key = (piece.model, piece.stage)
        part = parts.setdefault(key, Part(*key, 0, piece.node))
        part.ns += piece.ns
        if piece.ns > most_ns.get(key, 0):
            most_ns[key], part.node = piece.ns, piece.node
    return list(parts.values())


def _pieces(node: Node, start_ns: int, end_ns: int) -> Iterator[Part]:
    chain = _chain(node, start_ns, end_ns)
    own_ns = end_ns - start_ns - sum(end - start for _, start, end in chain)
    below = (piece for link in chain for piece in _pieces(*link))
    if node.kind == "request" and node.parent is None and chain:
        received_ns = chain[0][1] - start_ns
        yield Part("", RECEIVE, received_ns, node)
        yield from below
        yield Part("", REPLY, own_ns - received_ns, node)
    elif node.kind == "model":
        yield from below
        yield from _own(node, own_ns)
    else:
        yield from _own(node, own_ns)
        yield from below


def _chain(node: Node, start_ns: int, end_ns: int) -> list[tuple[Node, int, int]]:
    """Works back from the end: at each moment it waited for the child that finished last."""
    chain = []
    for child in sorted(node.children, key=lambda child: (-child.end_ns, child.start_ns)):
        begin, end = max(start_ns, child.start_ns), min(end_ns, child.end_ns)
        if begin < end:
            chain.append((child, begin, end))
            end_ns = begin
    return chain[::-1]


def _own(node: Node, own_ns: int) -> Iterator[Part]:
    model = node.model
    known, rest = _measured(node)
    for claimant, stage, ns in known:
        taken_ns = min(own_ns, ns)
        own_ns -= taken_ns
        yield Part(claimant, stage, taken_ns, node)
    yield Part(model, rest, own_ns, node)


def _measured(node: Node) -> tuple[list[tuple[str, str, int]], str]:
    """The shares of a span's own time that were measured apart, and what the rest is called."""
    model = node.model
    match node.kind:
        case "queue":
            return [(model, BATCHING, node.get("queue.batching_ns", 0))], BUSY
        case "execute" if node.stage("request"):  # another process did the work
            return _waits(node.parent or node), TRANSFER
        case "execute":
            copying_ns = node.get("execute.input_ns", 0) + node.get("execute.output_ns", 0)
            return [*_waits(node.parent or node), (model, TRANSFER, copying_ns)], EXECUTE
        case "model":
            return [] if node.stage("execute") else _waits(node), TRANSFER
        case "request":
            return [], TRANSFER if node.parent else GATEWAY
    return [], node.name


def _waits(step: Node) -> list[tuple[str, str, int]]:
    """Repeated steps that were folded away have no spans, but their time is known."""
    folds = [(fold["model"], EXECUTE, fold["total_ns"]) for fold in step.get("folded", ())]
    return [(step.model, SLOW_READER, step.get("responses.paused_ns", 0)), *folds]
