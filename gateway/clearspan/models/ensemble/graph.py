"""An ensemble's steps, and the streams that each of its tensors descends from."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import NamedTuple

from clearspan_engines.protocol.signature import Signature

# These are the positions of the decoupled steps above a tensor or a step, outermost first.
Streams = tuple[int, ...]


class Condition(NamedTuple):
    """The value that a BOOL tensor of the ensemble must have for a step to run."""

    tensor: str
    value: bool

    def __str__(self) -> str:
        return self.tensor if self.value else f"!{self.tensor}"


@dataclass(frozen=True, eq=False)
class Node:
    """One step of the config. Both maps go from its model's tensor names to the ensemble's."""

    position: int  # This is its index in the config's list of steps.
    signature: Signature
    version: str  # An empty version means the latest.
    input_map: dict[str, str]
    output_map: dict[str, str]
    condition: Condition | None = None
    # If the step's model is an ensemble that branches, these are its steps.
    inner: Sequence["Node"] = ()

    @property
    def reads(self) -> list[str]:
        """The ensemble tensors that the step waits for: its condition's, and then its inputs."""
        return [*([self.condition.tensor] if self.condition else ()), *self.input_map.values()]


def has_branches(nodes: Iterable[Node]) -> bool:
    """Say whether a step has a condition, here or in a nested ensemble."""
    return any(node.condition or node.inner for node in nodes)


def producers(nodes: Iterable[Node]) -> dict[str, list[Node]]:
    """Map each ensemble tensor to the steps that make it. Only branches allow more than one."""
    made_by = defaultdict(list)
    for node in nodes:
        for tensor in dict.fromkeys(node.output_map.values()):
            made_by[tensor].append(node)
    return dict(made_by)


def in_running_order(nodes: Sequence[Node]) -> list[Node]:
    """Sort the steps so that each follows those that feed it. Raises graphlib.CycleError."""
    made_by = producers(nodes)
    feeds = {
        node: [maker for tensor in node.reads for maker in made_by.get(tensor, ())]
        for node in nodes
    }
    return list(TopologicalSorter(feeds).static_order())


def depth_first(nodes: Sequence[Node]) -> list[Node]:
    """Sort as `in_running_order` does, but finish each chain of steps before the next begins."""
    made_by = producers(nodes)
    read = {tensor for node in in_running_order(nodes) for tensor in node.reads}
    stack = [node for node in reversed(nodes) if read.isdisjoint(node.output_map.values())]
    done: dict[Node, None] = {}
    while stack:
        makers = (maker for tensor in stack[-1].reads for maker in made_by.get(tensor, ()))
        if waiting := next((maker for maker in makers if maker not in done), None):
            stack.append(waiting)
        else:
            done[stack.pop()] = None
    return list(done)


def trace_streams(nodes: Sequence[Node]) -> tuple[dict[Node, Streams], dict[str, Streams]]:
    """Find the streams above each step, and above each tensor that a step makes.

    A step runs once for each response of the innermost stream among its inputs. That is sound
    only if its other inputs' streams are prefixes of those, which the wiring check makes sure of.
    With branches, the streams depend on the conditions, and `branches.py` follows them.
    """
    of_node: dict[Node, Streams] = {}
    of_tensor: dict[str, Streams] = {}
    for node in in_running_order(nodes):
        above = (of_tensor.get(tensor, ()) for tensor in node.input_map.values())
        streams = of_node[node] = max(above, key=len, default=())
        if node.signature.decoupled:
            streams = (*streams, node.position)
        of_tensor.update(dict.fromkeys(node.output_map.values(), streams))
    return of_node, of_tensor


def needed_for(outputs: Iterable[str], nodes: Sequence[Node]) -> list[Node]:
    """List the steps that these ensemble tensors depend on."""
    made_by = producers(nodes)
    needed: set[Node] = set()
    wanted = list(outputs)
    while wanted:
        for node in made_by.get(wanted.pop(), ()):
            if node not in needed:
                needed.add(node)
                wanted += node.reads
    return [node for node in nodes if node in needed]
