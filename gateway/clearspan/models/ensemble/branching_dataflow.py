"""The dataflow of an ensemble with conditions. `dataflow.py` explains scopes and walks.

A tensor is *settled* in a scope once a step has set it, or all its makers have been skipped. A step
is decided, which means started or skipped, in the outermost scope where all that it reads is
settled. That scope is not known beforehand, since one branch may stream while another does not. A
skipped decoupled step opens no stream, and leaves its outputs unset in its own scope.
"""

from collections import deque
from collections.abc import Iterable

from clearspan_engines.protocol.frames import Response
from clearspan_engines.protocol.tensors import Tensor

from ...tracing.records import Skip
from .branching_plan import NO_SLOT, UNSET, BranchingPlan
from .dataflow import (
    Action,
    BadCondition,
    Dataflow,
    Scope,
    StepStream,
    StepTask,
    Values,
    Walk,
    inputs_of,
    rebatch,
)
from .plan import PlannedStep


class BranchingDataflow(Dataflow):
    """The state of one request to an ensemble that may skip steps."""

    __slots__ = ("_is_nested", "_skipped")
    _plan: BranchingPlan

    def __init__(self, plan: BranchingPlan, inputs: Iterable[Tensor], *, is_nested: bool) -> None:
        """A nested ensemble sends even responses with no output, so the outer one can skip."""
        super().__init__(plan, inputs)
        self._is_nested = is_nested
        # These are the skipped steps whose readers have yet to be told.
        self._skipped: deque[tuple[PlannedStep, Scope]] = deque()

    def _collect(self) -> list[Action]:
        actions = super()._collect()
        last = actions[-1] if actions else None
        is_empty_end = isinstance(last, Response) and last.final and last.outputs == []
        if is_empty_end and self._is_nested and self._plan.signature.decoupled:
            # The outer ensemble would take an empty final response for the mere end of the
            # stream. So the response and the end are sent apart.
            actions[-1:] = [Response(0, [], None, False), Response(0, None)]
        return actions

    def _start_ready(self, steps: Iterable[PlannedStep], scope: Scope) -> None:
        is_outermost = not self._skipped
        for step in steps:
            if step not in scope.started:
                slots = {tensor: self._settled_slot(tensor, scope.values) for tensor in step.needs}
                settled = {tensor: slot for tensor, slot in slots.items() if slot is not None}
                if len(settled) == len(slots):
                    _mark_decided(step, scope)
                    self._decide(step, settled, scope)
        # A loop passes skips on, since a long chain of them would be too deep for recursion.
        while is_outermost and self._skipped:
            step, scope = self._skipped[0]
            self._store(step, dict.fromkeys(step.absent, UNSET), scope)
            self._skipped.popleft()

    def _settled_slot(self, tensor: str, values: Values) -> str | None:
        """Return the slot that has a tensor, NO_SLOT if it is unset, or None if it may yet come."""
        found: str | None = NO_SLOT
        for slot in self._plan.slots[tensor]:
            if slot not in values:
                found = None
            elif values[slot] is not UNSET:
                return slot
        return found

    def _decide(self, step: PlannedStep, slots: dict[str, str], scope: Scope) -> None:
        node, plan = step.node, self._plan
        if condition := node.condition:
            if (slot := slots[condition.tensor]) == NO_SLOT:
                self._skip(step, scope, unset=condition.tensor)
                return
            tensor, source = scope.values[slot], plan.supplies[slot].source
            # An optional input that the caller did not send counts as false.
            if source.model if tensor is None else len(tensor.data) != 1:
                self._actions.append(BadCondition(node, source, tensor))
                return
            if (tensor is not None and any(tensor.data)) != condition.value:
                self._skip(step, scope)
                return
        for name, needed in node.input_map.items():
            if slots[needed] == NO_SLOT and not node.signature.inputs[name].optional:
                self._skip(step, scope, unset=needed)
                return
        bound = plan.bind(step, tuple(map(slots.__getitem__, node.input_map.values())))
        task = StepTask(bound, inputs_of(bound, scope.values), scope.lineage)
        self._running[task] = scope
        self._actions.append(task)
        if node.signature.decoupled:
            stream = scope.below[node.position] = StepStream(task)
            self._update_backpressure(stream)

    def _skip(self, step: PlannedStep, scope: Scope, unset: str = "") -> None:
        """Skip a step for lack of the tensor `unset`, or else for its own condition."""
        node = step.node
        gate = self._plan.gates[unset or node.reads[0]]
        model, condition = node.signature.model, str(node.condition or "")
        self._actions.append(
            Skip(model, node.position, condition, "unset" if unset else "condition", gate)
        )
        self._skipped.append((step, scope))

    def _walk_scope(self, scope: Scope) -> Walk:
        # Only when a scope's steps have answered is it known which streams and outputs it has.
        while not all(_has_answered(step, scope) for step in scope.started):
            yield None
        keeps_empty = self._is_nested or scope is not self._root
        if not scope.below:
            if (outputs := self._outputs_of(scope)) or keeps_empty:
                yield outputs
            return
        walks = [self._walk_stream(scope, position) for position in scope.below]
        while True:
            # Each stream's responses repeat the outputs that were made before it began.
            row: dict[str, Tensor] = {}
            for walk in walks.copy():
                while (part := next(walk, ())) is None:
                    yield None
                if part == ():
                    walks.remove(walk)
                row.update((tensor.name, tensor) for tensor in part)
            if not walks:
                return
            if row or keeps_empty:
                yield list(row.values())

    def _outputs_of(self, scope: Scope) -> list[Tensor]:
        plan, outputs = self._plan, []
        for name in plan.outputs:
            slot = self._settled_slot(name, scope.values)
            if slot and (tensor := scope.values[slot]) is not None:
                tensor = Tensor(name, tensor.datatype, tensor.shape, tensor.data)
                if plan.supplies[slot].is_batched != (plan.signature.max_batch_size > 0):
                    tensor = rebatch(tensor, plan.signature.outputs[name], plan.signature)
                outputs.append(tensor)
        return outputs


def _mark_decided(step: PlannedStep, scope: Scope) -> None:
    """Keep a step from being decided again, here or in the scopes that have opened below."""
    scope.started.add(step)
    for stream in scope.below.values():
        for child in stream.scopes:
            _mark_decided(step, child)


def _has_answered(step: PlannedStep, scope: Scope) -> bool:
    """Say whether a decided step has its outputs in the scope, or gives them to scopes below."""
    return step.node.signature.decoupled or scope.values.keys() >= step.absent.keys()
