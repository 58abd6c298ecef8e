"""What an ensemble with conditions may have to run for one set of requested outputs.

Several steps may make one tensor. So each step's output is kept in a *slot* of its own, and a
reader looks through the tensor's slots for the one that was set.
"""

import dataclasses
from collections.abc import Sequence
from functools import lru_cache

from msgspec.structs import replace

from clearspan_engines.protocol.tensors import Tensor

from ...tracing.records import Gate
from .branches import sometimes_unset
from .graph import Node, producers
from .plan import Plan, PlannedStep, plan_step, supplies_of

# A slot holds this if its step was skipped. None means that the step ran, and left the output out.
UNSET = Tensor("", "", (), b"")
# This is the slot of a tensor that no step set.
NO_SLOT = ""

_MAX_BINDINGS = 1024


class BranchingPlan(Plan):
    """The steps behind some outputs, on any branch.

    The nodes of its steps map their outputs to slots. `bind` does the same for their inputs.
    """

    def _plan_steps(self, nodes: Sequence[Node], used: set[str]) -> dict[Node, PlannedStep]:
        self.slots = {name: [name] for name in self.signature.inputs}
        self.gates = {name: Gate(name, ()) for name in self.signature.inputs}
        for tensor, makers in producers(nodes).items():
            self.slots[tensor] = [_slot(maker, tensor) for maker in makers]
            self.gates[tensor] = Gate(tensor, tuple(maker.position for maker in makers))
        self._used = {slot for tensor in used for slot in self.slots[tensor]}
        slotted = {node: _with_slots(node) for node in nodes}
        self.supplies = supplies_of(self.signature, list(slotted.values()))
        self.bind = lru_cache(_MAX_BINDINGS)(self._bind)
        return {node: self._plan_unbound(slotted[node]) for node in nodes}

    def _plan_unbound(self, node: Node) -> PlannedStep:
        step = plan_step(dataclasses.replace(node, input_map={}), (), self._used, self.supplies)
        step.node, step.needs = node, frozenset(node.reads)
        # A nested ensemble's response does not say why it lacks an output, so its branches tell.
        for name in sometimes_unset(node.inner) & node.output_map.keys():
            step.absent[node.output_map[name]] = UNSET
        return step

    def _bind(self, step: PlannedStep, slots: tuple[str, ...]) -> PlannedStep:
        """Return the step as it is called when its inputs, in order, come from these slots."""
        chosen = zip(step.node.input_map, slots, strict=True)
        input_map = {name: slot for name, slot in chosen if slot != NO_SLOT}
        node = dataclasses.replace(step.node, input_map=input_map)
        bound = plan_step(node, (), self._used, self.supplies)
        bound.absent, bound.feeds = step.absent, step.feeds
        if condition := node.condition:
            gate = self.gates[condition.tensor]
            bound.origin = replace(bound.origin, condition=str(condition), gate=gate)
        return bound


def _slot(node: Node, tensor: str) -> str:
    return f"{tensor} of step {node.position}"


def _with_slots(node: Node) -> Node:
    slots = {name: _slot(node, tensor) for name, tensor in node.output_map.items()}
    return dataclasses.replace(node, output_map=slots)
