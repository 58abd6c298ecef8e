"""What an ensemble has to run for one set of requested outputs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from clearspan_engines.protocol.signature import Signature

from ...tracing.records import Origin, Source
from .graph import Node, Streams, needed_for, producers, trace_streams

# This many responses of one stream may be in later steps at once, unless the config says otherwise.
_DEFAULT_MAX_INFLIGHT = 128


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
        outputs = outputs or tuple(signature.outputs)
        nodes = needed_for(outputs, nodes)
        made_by = producers(nodes)
        streams_of_node, streams_of_tensor = trace_streams(nodes)
        used = {*outputs, *(tensor for node in nodes for tensor in node.input_map.values())}

        def batches(tensor: str) -> bool:
            producer = made_by[tensor].signature if tensor in made_by else signature
            return producer.max_batch_size > 0

        sources = {name: Source("", name) for name in signature.inputs}
        for node in nodes:
            for output, tensor in node.output_map.items():
                sources[tensor] = Source(node.signature.model, output)
        steps = {
            node: PlannedStep(
                node,
                streams_of_node[node],
                frozenset(node.input_map.values()),
                tuple(output for output, tensor in node.output_map.items() if tensor in used),
                dict.fromkeys(node.output_map.values()),
                Origin("step", node.position, {k: sources[t] for k, t in node.input_map.items()}),
                frozenset(
                    name
                    for name, tensor in node.input_map.items()
                    if batches(tensor) != (node.signature.max_batch_size > 0)
                ),
            )
            for node in nodes
        }
        self.first: list[PlannedStep] = []
        # These give, for each nesting of streams, its decoupled steps and its ensemble outputs.
        self.streams_at: dict[Streams, list[int]] = defaultdict(list)
        self.outputs_at: dict[Streams, list[str]] = defaultdict(list)
        for node, step in steps.items():
            feeders = dict.fromkeys(made_by[t] for t in node.input_map.values() if t in made_by)
            for feeder in feeders:
                steps[feeder].feeds.append(step)
            if not feeders:
                self.first.append(step)
            if node.signature.decoupled:
                self.streams_at[step.streams].append(node.position)
        for name in outputs:
            self.outputs_at[streams_of_tensor.get(name, ())].append(name)
        self.is_streaming = bool(self.streams_at)
        self.rebatched_outputs = {
            name for name in outputs if batches(name) != (signature.max_batch_size > 0)
        }
