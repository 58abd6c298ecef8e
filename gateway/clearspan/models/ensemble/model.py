"""Ensembles: each step runs as soon as its inputs are there.

A request is a tree of scopes. The root holds the ensemble's inputs, and each response of a
decoupled step opens a scope below the one in which that step ran. A scope sees its ancestors'
tensors, which is the lineage rule: a tensor that was made before a stream began joins every
response of that stream. Responses leave by a walk of the tree, so they keep the producer's order.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from clearspan_engines.findings.finding import Fault, Finding
from clearspan_engines.protocol.frames import Response
from clearspan_engines.protocol.signature import Signature, TensorSpec, adapt_batch
from clearspan_engines.protocol.tensors import Tensor, total_bytes

from ...calls import Call, cancellation
from ...tracing.recorder import Recorder
from ..model import Model
from .graph import Node, Streams
from .plan import Plan, PlannedStep

FindModel = Callable[[str, str], Model]  # by name and version; raises Fault
Values = dict[str, Tensor | None]  # None if the tensor is known to be absent
# A walk gives a response's tensors, or None when it has to wait.
Walk = Generator[list[Tensor] | None, None, None]

# How many responses of one stream may be in later steps at once, and how many bytes.
_MAX_OPEN_SCOPES = 128
_MAX_HELD_BYTES = 16 << 20
_MAX_PLANS = 256


class Ensemble(Model):
    def __init__(
        self,
        signature: Signature,
        config: Any,
        digest: str,
        recorder: Recorder,
        nodes: Sequence[Node],
        find_model: FindModel,
    ) -> None:
        super().__init__(signature, config, digest, recorder)
        self.nodes = nodes
        self._find_model = find_model
        self.max_open_scopes = config.ensemble_scheduling.max_inflight_requests or _MAX_OPEN_SCOPES
        self._plans: dict[tuple[str, ...], Plan] = {}
        self._held_steps: dict[Node, Model] = {}  # once it is retired
        self._latest_steps: dict[Node, Model] = {}
        self.note_steps()

    def note_steps(self) -> None:
        """Call this when a step has changed. One that is gone, or no longer fits, is remembered."""
        for node in self.nodes:
            with suppress(Fault):
                step = self._find_model(node.signature.model, node.version)
                if step.signature == node.signature:
                    self._latest_steps[node] = step

    def retire(self) -> None:
        """Its open requests need the steps that they began with, even if those are unloaded."""
        for node, step in self._latest_steps.items():
            if not step.is_closed:
                self._held_steps[node] = step
                step.holders += 1

    async def close(self) -> None:
        while self._held_steps:
            self._held_steps.popitem()[1].holders -= 1

    def steps(self) -> list[Model]:
        """Raises Fault if one is not loaded."""
        return [self.step_at(node) for node in self.nodes]

    def step_at(self, node: Node) -> Model:
        """Raises Fault if it is not loaded."""
        return self._held_steps.get(node) or self._find_model(node.signature.model, node.version)

    def parts(self) -> list[Model]:
        return [self, *(part for step in self.steps() for part in step.parts())]

    def is_made_of(self, steps: Sequence[Model]) -> bool:
        return [step.signature for step in steps] == [node.signature for node in self.nodes]

    def producer_of(self, output: str) -> tuple[Model, str]:
        step, name = self._step_that_makes(output) or (None, "")
        return step.producer_of(name) if step else (self, output)

    def labels_of(self, output: str) -> list[str]:
        """As in Triton, an output with no labels of its own has those of the step that makes it."""
        if labels := self.labels.get(output):
            return labels
        step, name = self._step_that_makes(output) or (None, "")
        return step.labels_of(name) if step else []

    def _step_that_makes(self, output: str) -> tuple[Model, str] | None:
        """The step, if it is loaded, and its own name for the output."""
        for node in self.nodes:
            for name, target in node.output_map.items():
                if target == output:
                    with suppress(Fault):
                        return self.step_at(node), name
        return None

    def running_steps(self, call: Call) -> list[Call]:
        return list(call.state.calls) if call.state else []

    def is_up(self) -> bool:
        try:
            return all(step.is_up() for step in self.steps())
        except Fault:
            return False

    async def is_ready(self) -> bool:
        return self.is_up() and all([await step.is_ready() for step in self.steps()])

    def _start(self, call: Call, now_ns: int) -> None:
        plan = self._plans.get(call.outputs)
        if plan is None:
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            outputs = call.outputs or tuple(self.signature.outputs)
            plan = self._plans[call.outputs] = Plan(self.signature, self.nodes, outputs)
        self.statistics.executions += 1
        call.state = run = _Run(self, plan, call)
        run.start()

    def _stop(self, call: Call) -> None:
        call.state.stop(cancellation(self.name))

    def _pause(self, call: Call, paused: bool) -> None:
        call.state.pace_all()


class _Scope(Struct, eq=False):
    streams: Streams
    lineage: tuple[int, ...]
    values: Values
    size: int = 0
    started: set[PlannedStep] = field(default_factory=set)
    below: dict[int, _Stream] = field(default_factory=dict)


class _Stream:
    """The responses of one call of a decoupled step, until they have left the ensemble."""

    __slots__ = ("call", "count", "held_bytes", "scopes", "step", "unopened")

    def __init__(self, step: PlannedStep, call: Call) -> None:
        self.step = step
        self.call = call
        self.unopened: deque[list[Tensor]] = deque()
        self.scopes: deque[_Scope] = deque()
        self.count = 0
        self.held_bytes = 0


class _Run:
    __slots__ = ("_call", "_model", "_plan", "_ready", "_root", "_walk", "_working", "calls")

    def __init__(self, model: Ensemble, plan: Plan, call: Call) -> None:
        self._model = model
        self._plan = plan
        self._call = call
        values: Values = dict.fromkeys(model.signature.inputs)
        for tensor in call.inputs:
            values[tensor.name] = tensor
        self._root = _Scope((), (), values)
        self.calls: dict[Call, tuple[PlannedStep, _Scope]] = {}
        self._ready: deque[tuple[PlannedStep, _Scope]] = deque()
        self._working = False
        self._walk = self._walk_scope(self._root) if plan.is_streaming else None

    def start(self) -> None:
        self._unlock(self._plan.first, self._root)
        self._work()

    def stop(self, reason: Finding) -> None:
        calls, self.calls, self._walk = self.calls, {}, None
        self._ready.clear()
        for call in calls:
            call.cancel(reason)

    def pace_all(self) -> None:
        for step, scope in list(self.calls.values()):
            if stream := scope.below.get(step.node.position):
                self._pace(stream)

    def _work(self) -> None:
        """Start what is ready, and send what is whole. A step may answer from within this."""
        if self._working:
            return
        self._working = True
        rows: list[list[Tensor]] = []
        while not self._call.ended:
            if self._ready:
                step, scope = self._ready.popleft()
                self._submit(step, scope)
            elif self._walk is None:
                break
            elif (row := next(self._walk, ())) == ():
                self._walk = None
            elif row is not None:
                rows.append(list(row))
            elif not self._ready:
                break
        self._working = False
        if self._call.ended or (self.calls and not rows):  # a step was refused, or is running
            return
        done = not self.calls and self._walk is None
        if done and not self._plan.is_streaming:
            rows.append(self._outputs_of(self._root))
        last = rows.pop() if done and rows else None
        for outputs in rows:
            self._model.deliver(self._call, Response(0, outputs, None, False))
        if done:
            self._model.deliver(self._call, Response(0, last))

    def _submit(self, step: PlannedStep, scope: _Scope) -> None:
        node, parent = step.node, self._call
        try:
            model = self._model.step_at(node)
        except Fault as fault:
            self._fail(fault.finding)
            return
        inputs = []
        for name, source in node.input_map.items():
            if (tensor := scope.values[source]) is not None:
                inputs.append(Tensor(name, tensor.datatype, tensor.shape, tensor.data))
                if name in step.rebatched:
                    inputs[-1] = _rebatch(inputs[-1], node.signature.inputs[name], node.signature)
        call = Call(
            parent.record,
            inputs,
            step.outputs,
            parent.options,
            self._on_response,
            parent,
            step.origin,
            scope.lineage,
            parent.account,
        )
        self.calls[call] = (step, scope)
        if node.signature.decoupled:
            scope.below[node.position] = _Stream(step, call)
        model.submit(call)
        if parent.paused_since_ns and node.signature.decoupled:
            call.pause(True)

    def _on_response(self, call: Call, response: Response) -> None:
        place = self.calls.pop(call, None) if response.final else self.calls.get(call)
        if place is None:  # the run is stopping, and cancelling one of its calls failed this one
            return
        step, scope = place
        if response.error is not None:
            self._fail(response.error)
            return
        if stream := scope.below.get(step.node.position):
            # An empty response that carries the end is how many models spell a bare FINAL.
            if response.outputs or not response.final:
                stream.unopened.append(response.outputs or [])
                self._open_scopes(stream, scope)
        else:
            self._store(step, _values_of(step, response.outputs or ()), scope)
        self._work()

    def _fail(self, finding: Finding) -> None:
        self.stop(cancellation(self._model.name, "another step failed"))
        self._model.fail(self._call, finding)

    def _store(self, step: PlannedStep, values: Values, scope: _Scope) -> None:
        scope.values |= values
        self._unlock(step.feeds, scope)
        if scope.below:
            for stream in scope.below.values():
                for child in stream.scopes:
                    self._store(step, values, child)

    def _unlock(self, steps: Iterable[PlannedStep], scope: _Scope) -> None:
        for step in steps:
            if (
                step.streams == scope.streams
                and step not in scope.started
                and scope.values.keys() >= step.needs
            ):
                scope.started.add(step)
                self._ready.append((step, scope))

    def _open_scopes(self, stream: _Stream, parent: _Scope) -> None:
        step = stream.step
        while (
            stream.unopened
            and len(stream.scopes) < self._model.max_open_scopes
            and stream.held_bytes < _MAX_HELD_BYTES
        ):
            outputs = stream.unopened.popleft()
            scope = _Scope(
                (*parent.streams, step.node.position),
                (*parent.lineage, stream.count),
                parent.values | _values_of(step, outputs),
                total_bytes(outputs),
            )
            stream.count += 1
            stream.held_bytes += scope.size
            stream.scopes.append(scope)
            self._unlock(step.feeds, scope)
        self._pace(stream)

    def _pace(self, stream: _Stream) -> None:
        # A stream with nothing in hand is never paused for order's sake, so the oldest moves on.
        paused = bool(stream.unopened or self._call.paused_since_ns)
        if paused or stream.call.paused_since_ns:
            stream.call.pause(paused)

    def _walk_scope(self, scope: _Scope) -> Walk:
        names = self._plan.outputs_at.get(scope.streams, ())
        positions = self._plan.streams_at.get(scope.streams, ())
        walks = [self._walk_stream(scope, position) for position in positions]
        while True:
            # Independent streams are paired by index, for as long as any of them lasts.
            row: list[Tensor] = []
            for walk in walks.copy():
                while (part := next(walk, ())) is None:
                    yield None
                if part == ():
                    walks.remove(walk)
                row += part
            if positions and not walks:
                return
            for name in names:
                while name not in scope.values:
                    yield None
            yield self._outputs_of(scope) + row
            if not positions:
                return

    def _walk_stream(self, scope: _Scope, position: int) -> Walk:
        while (stream := scope.below.get(position)) is None:
            yield None
        while stream.scopes or not stream.call.ended:
            if not stream.scopes:
                yield None
                continue
            yield from self._walk_scope(stream.scopes[0])
            stream.held_bytes -= stream.scopes.popleft().size
            self._open_scopes(stream, scope)

    def _outputs_of(self, scope: _Scope) -> list[Tensor]:
        signature = self._model.signature
        outputs = []
        for name in self._plan.outputs_at.get(scope.streams, ()):
            if (tensor := scope.values[name]) is not None:
                tensor = Tensor(name, tensor.datatype, tensor.shape, tensor.data)
                if name in self._plan.rebatched_outputs:
                    tensor = _rebatch(tensor, signature.outputs[name], signature)
                outputs.append(tensor)
        return outputs


def _values_of(step: PlannedStep, outputs: Iterable[Tensor]) -> Values:
    output_map = step.node.output_map
    values: Values = step.absent.copy()
    for tensor in outputs:
        values[output_map[tensor.name]] = tensor
    return values


def _rebatch(tensor: Tensor, spec: TensorSpec, consumer: Signature) -> Tensor:
    wants_batch = consumer.max_batch_size > 0
    return replace(
        tensor, shape=adapt_batch(tensor.shape, not wants_batch, spec.shape, wants_batch)
    )
