"""What an ensemble has to run for one set of requested outputs."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from clearspan_engines.protocol.signature import Signature

from ...tracing.records import Origin, Source
from .graph import Node, Streams, needed_for, producers, trace_streams

# This many responses of one stream may be in later steps at once, unless the config says otherwise.
_DEFAULT_MAX_INFLIGHT = 128


class Supply(NamedTuple):
    """The model that makes a tensor, and whether it puts a batch dimension first."""

    source: Source
    is_batched: bool


@dataclass(eq=False)
class PlannedStep:
    """A step, with all that can be worked out about it before a request arrives.

    - `needs` has the ensemble tensors that it reads.
    - `outputs` has the outputs of its model that something uses.
    - `absent` maps each ensemble tensor that it makes to None, as the default for a response.
    - `rebatched` has the inputs whose producer batches while this model does not, or the reverse.
    - `feeds` has the steps that read its outputs.
    """

    node: Node
    streams: Streams
    needs: frozenset[str]
    outputs: tuple[str, ...]
    absent: dict[str, Any]
    origin: Origin
    rebatched: frozenset[str]
    feeds: list["PlannedStep"] = field(default_factory=list)


class Plan:
    """The steps and streams behind some outputs. All requests for those outputs share it."""

    def __init__(
        self, signature: Signature, nodes: Sequence[Node], max_inflight: int, outputs: Sequence[str]
    ) -> None:
        """With no `outputs`, the plan makes all of the ensemble's."""
        self.signature = signature
        self.max_open_scopes = max_inflight or _DEFAULT_MAX_INFLIGHT
        self.outputs = outputs or tuple(signature.outputs)
        nodes = needed_for(self.outputs, nodes)
        self.is_streaming = any(node.signature.decoupled for node in nodes)
        self.first: list[PlannedStep] = []
        made_by = producers(nodes)
        steps = self._plan_steps(nodes, {*self.outputs, *(t for n in nodes for t in n.reads)})
        for node, step in steps.items():
            feeders = dict.fromkeys(maker for t in node.reads for maker in made_by.get(t, ()))
            for feeder in feeders:
                steps[feeder].feeds.append(step)
            if not feeders:
                self.first.append(step)

    def _plan_steps(self, nodes: Sequence[Node], used: set[str]) -> dict[Node, PlannedStep]:
        """Plan each step, and find the stream in which each output is made."""
        streams_of_node, streams_of_tensor = trace_streams(nodes)
        supplies, is_batched = supplies_of(self.signature, nodes), self.signature.max_batch_size > 0
        # These give, for each nesting of streams, its decoupled steps and its ensemble outputs.
        self.streams_at: dict[Streams, list[int]] = defaultdict(list)
        self.outputs_at: dict[Streams, list[str]] = defaultdict(list)
        for node in nodes:
            if node.signature.decoupled:
                self.streams_at[streams_of_node[node]].append(node.position)
        for name in self.outputs:
            self.outputs_at[streams_of_tensor.get(name, ())].append(name)
        self.rebatched_outputs = {n for n in self.outputs if supplies[n].is_batched != is_batched}
        return {node: plan_step(node, streams_of_node[node], used, supplies) for node in nodes}


def supplies_of(signature: Signature, nodes: Sequence[Node]) -> dict[str, Supply]:
    """Say where each of an ensemble's tensors comes from. Each must have only one maker."""
    is_batched = signature.max_batch_size > 0
    supplies = {name: Supply(Source("", name), is_batched) for name in signature.inputs}
    for node in nodes:
        model = node.signature
        for output, tensor in node.output_map.items():
            supplies[tensor] = Supply(Source(model.model, output), model.max_batch_size > 0)
    return supplies


def plan_step(
    node: Node, streams: Streams, used: Container[str], supplies: Mapping[str, Supply]
) -> PlannedStep:
    """Plan a step, all but its `feeds`. `used` has the tensors that something reads."""
    inputs = {name: supplies[tensor] for name, tensor in node.input_map.items()}
    is_batched = node.signature.max_batch_size > 0
    return PlannedStep(
        node,
        streams,
        frozenset(node.input_map.values()),
        tuple(output for output, tensor in node.output_map.items() if tensor in used),
        dict.fromkeys(node.output_map.values()),
        Origin("step", node.position, {name: each.source for name, each in inputs.items()}),
        frozenset(name for name, each in inputs.items() if each.is_batched != is_batched),
    )
