"""Draws an ensemble for `check --graph`: its steps in running order, and their tensors."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from graphlib import CycleError

from clearspan_engines.protocol.signature import Signature, TensorSpec

from ..models.ensemble.branches import Branches, Places
from ..models.ensemble.graph import Node, in_running_order, producers
from ..models.ensemble.logic import TooManyBranchesError
from .checks.wiring import nodes_of
from .model_source import ModelSource, signature_of


def draw_ensemble(source: ModelSource, steps: Sequence[Signature | None]) -> Iterator[str]:
    """Yield the drawing's lines. Faulty wiring is drawn too, since a drawing then helps most."""
    own, nodes = signature_of(source, version=0), nodes_of(source, steps)
    streams: dict[Node, Places] = {}
    with suppress(CycleError, TooManyBranchesError):
        nodes = in_running_order(nodes)
        streams, _ = Branches(nodes).trace_streams()
    titles = {node.position: f"[{node.position + 1}] {node.signature.model}" for node in nodes}
    origins = {
        tensor: " or ".join(titles[node.position] for node in makers)
        for tensor, makers in producers(nodes).items()
    }
    origins |= dict.fromkeys(own.inputs, "the request")

    def origin(tensor: str) -> str:
        return f"from {origins.get(tensor, 'NOWHERE')}"

    yield f"ensemble {source.name}"
    yield "  request"
    yield from _table([("->", name, _type(spec), "") for name, spec in own.inputs.items()])
    for node in nodes:
        remarks = [f"version {node.version}"] if node.version else []
        if node.condition:
            remarks.append(f"only if {node.condition}, {origin(node.condition.tensor)}")
        if above := dict.fromkeys(titles[each[-1]] for each in streams.get(node, ()) if each):
            remarks.append(f"runs for each response of {' or '.join(above)}")
        if node.signature.decoupled:
            remarks.append("streams")
        if steps[node.position] is None:
            remarks.append("its files do not give its tensors")
        yield f"  {titles[node.position]}" + (f"  ({'; '.join(remarks)})" if remarks else "")
        reads = [
            ("<-", _alias(tensor, key), _type(node.signature.inputs.get(key)), origin(tensor))
            for key, tensor in node.input_map.items()
        ]
        arrow = "=>" if node.signature.decoupled else "->"
        writes = [
            (arrow, _alias(tensor, key), _type(node.signature.outputs.get(key)), "")
            for key, tensor in node.output_map.items()
        ]
        yield from _table(reads + writes)
    yield "  responses (a stream)" if any(n.signature.decoupled for n in nodes) else "  response"
    yield from _table(
        [("<-", name, _type(spec), origin(name)) for name, spec in own.outputs.items()]
    )


def _alias(tensor: str, key: str) -> str:
    return tensor if key == tensor else f"{tensor} (as {key})"


def _type(spec: TensorSpec | None) -> str:
    return "?" if spec is None else f"{spec}{' optional' if spec.optional else ''}"


def _table(rows: Sequence[tuple[str, str, str, str]]) -> Iterator[str]:
    name_width = max((len(row[1]) for row in rows), default=0)
    type_width = max((len(row[2]) for row in rows), default=0)
    for arrow, name, datatype, origin in rows:
        yield f"      {arrow} {name:<{name_width}}  {datatype:<{type_width}}  {origin}".rstrip()
