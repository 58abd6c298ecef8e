"""Decides what one request to an ensemble does next. It takes events and returns actions.

A request is a tree of scopes. The root holds the ensemble's inputs, and each response of a
decoupled step opens a scope below the one in which that step ran. A scope sees its ancestors'
tensors, which is the lineage rule: a tensor that was made before a stream began joins every
response of that stream. A step runs in a scope as soon as its inputs are there.

Responses leave by a walk of the tree, so they keep the producer's order. The walk is a generator,
which stops wherever a tensor is still to come and is resumed by the next event.
"""

from collections import deque
from collections.abc import Generator, Iterable
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from clearspan_engines.protocol.frames import Response
from clearspan_engines.protocol.signature import Signature, TensorSpec, adapt_batch
from clearspan_engines.protocol.tensors import Tensor, total_bytes

from ...tracing.records import Skip, Source
from .graph import Node, Streams
from .plan import Plan, PlannedStep

# A value of None means that the tensor is known to be absent.
Values = dict[str, Tensor | None]
# A walk yields a response's tensors, or None when it has to wait.
Walk = Generator[list[Tensor] | None, None, None]

# A stream is paused while later steps hold this many bytes of its responses.
_MAX_HELD_BYTES = 16 << 20


class StepTask(Struct, eq=False, gc=False):
    """The action of calling a step's model. It also names that call in later events and actions."""

    step: PlannedStep
    inputs: list[Tensor]
    lineage: tuple[int, ...]


class PauseStep(NamedTuple):
    """The action of pausing or resuming a decoupled step."""

    task: StepTask
    paused: bool


class BadCondition(NamedTuple):
    """The action of failing the request, because a step's condition is absent or not one value."""

    node: Node
    source: Source
    tensor: Tensor | None


# A Response is the action of sending it to the ensemble's caller, and a Skip that of recording it.
Action = StepTask | PauseStep | Response | Skip | BadCondition


class Scope(Struct, eq=False):
    """The tensors visible to the whole request (the root), or to one response of a decoupled step.

    `below` maps the position of each decoupled step that has started here to its responses.
    """

    streams: Streams
    lineage: tuple[int, ...]
    values: Values
    size: int = 0
    started: set[PlannedStep] = field(default_factory=set)
    below: dict[int, "StepStream"] = field(default_factory=dict)


class StepStream(Struct, eq=False):
    """The responses of one call of a decoupled step, until they have left the ensemble."""

    task: StepTask
    unopened: deque[list[Tensor]] = field(default_factory=deque)
    scopes: deque[Scope] = field(default_factory=deque)
    count: int = 0
    held_bytes: int = 0
    is_paused: bool = False
    is_over: bool = False


class Dataflow:
    """The state of one request. Carry out the actions that each method returns, in their order."""

    __slots__ = ("_actions", "_is_paused", "_plan", "_root", "_running", "_walk")

    def __init__(self, plan: Plan, inputs: Iterable[Tensor]) -> None:
        self._plan = plan
        values: Values = dict.fromkeys(plan.signature.inputs)
        for tensor in inputs:
            values[tensor.name] = tensor
        self._root = Scope((), (), values)
        self._running: dict[StepTask, Scope] = {}
        self._actions: list[Action] = []
        self._is_paused = False
        self._walk = self._walk_scope(self._root) if plan.is_streaming else None

    def start(self) -> list[Action]:
        """Begin with the steps that need only the ensemble's inputs."""
        self._start_ready(self._plan.first, self._root)
        return self._collect()

    def step_responded(self, task: StepTask, response: Response) -> list[Action]:
        """Take a step's response, which must not be an error."""
        scope = self._running.pop(task) if response.final else self._running[task]
        if stream := scope.below.get(task.step.node.position):
            stream.is_over = response.final
            # An empty response that carries the end is how many models spell a bare FINAL.
            if response.outputs or not response.final:
                stream.unopened.append(response.outputs or [])
                self._open_scopes(stream, scope)
        else:
            self._store(task.step, _values_of(task.step, response.outputs or ()), scope)
        return self._collect()

    def caller_paused(self, paused: bool) -> list[Action]:
        """Pass the caller's backpressure on to the steps that stream."""
        self._is_paused = paused
        for task, scope in self._running.items():
            if stream := scope.below.get(task.step.node.position):
                self._update_backpressure(stream)
        actions, self._actions = self._actions, []
        return actions

    def close(self) -> None:
        """Break the reference cycle with an unfinished walk, so that the tensors are freed."""
        self._walk = None

    def _collect(self) -> list[Action]:
        """Add the responses that are whole now to the actions, and hand all of them over."""
        if self._running and self._walk is None:  # Nothing streams, and a step is still to answer.
            actions, self._actions = self._actions, []
            return actions
        responses = []
        while self._walk is not None and (outputs := next(self._walk, ())) is not None:
            if outputs == ():
                self._walk = None
            else:
                responses.append(Response(0, list(outputs), None, False))
        if not self._running and self._walk is None:
            if not self._plan.is_streaming:
                responses.append(Response(0, self._outputs_of(self._root)))
            elif responses:
                responses[-1].final = True
            else:
                responses.append(Response(0, None))
        actions, self._actions = self._actions, []
        actions += responses
        return actions

    def _store(self, step: PlannedStep, values: Values, scope: Scope) -> None:
        """Put a step's outputs in its scope, and in the scopes that have opened below that."""
        scope.values |= values
        self._start_ready(step.feeds, scope)
        if scope.below:
            for stream in scope.below.values():
                for child in stream.scopes:
                    self._store(step, values, child)

    def _start_ready(self, steps: Iterable[PlannedStep], scope: Scope) -> None:
        for step in steps:
            if (
                step.streams == scope.streams
                and step not in scope.started
                and scope.values.keys() >= step.needs
            ):
                scope.started.add(step)
                task = StepTask(step, inputs_of(step, scope.values), scope.lineage)
                self._running[task] = scope
                self._actions.append(task)
                if step.node.signature.decoupled:
                    stream = scope.below[step.node.position] = StepStream(task)
                    self._update_backpressure(stream)

    def _open_scopes(self, stream: StepStream, parent: Scope) -> None:
        """Give a stream's waiting responses their scopes, as far as the limits allow."""
        step = stream.task.step
        while (
            stream.unopened
            and len(stream.scopes) < self._plan.max_open_scopes
            and stream.held_bytes < _MAX_HELD_BYTES
        ):
            outputs = stream.unopened.popleft()
            scope = Scope(
                (*parent.streams, step.node.position),
                (*parent.lineage, stream.count),
                parent.values | _values_of(step, outputs),
                total_bytes(outputs),
                parent.started.copy(),
            )
            stream.count += 1
            stream.held_bytes += scope.size
            stream.scopes.append(scope)
            self._start_ready(step.feeds, scope)
        self._update_backpressure(stream)

    def _update_backpressure(self, stream: StepStream) -> None:
        # A stream with no backlog is paused only by the caller, so the oldest always moves on.
        paused = self._is_paused or bool(stream.unopened)
        if paused != stream.is_paused and not stream.is_over:
            stream.is_paused = paused
            self._actions.append(PauseStep(stream.task, paused))

    def _walk_scope(self, scope: Scope) -> Walk:
        """Yield the responses that a scope and the streams below it add up to."""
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

    def _walk_stream(self, scope: Scope, position: int) -> Walk:
        """Yield the responses of a stream's scopes in order, and free each scope afterwards."""
        while (stream := scope.below.get(position)) is None:
            yield None
        while stream.scopes or not stream.is_over:
            if not stream.scopes:
                yield None
                continue
            yield from self._walk_scope(stream.scopes[0])
            stream.held_bytes -= stream.scopes.popleft().size
            self._open_scopes(stream, scope)

    def _outputs_of(self, scope: Scope) -> list[Tensor]:
        signature = self._plan.signature
        outputs = []
        for name in self._plan.outputs_at.get(scope.streams, ()):
            if (tensor := scope.values[name]) is not None:
                tensor = Tensor(name, tensor.datatype, tensor.shape, tensor.data)
                if name in self._plan.rebatched_outputs:
                    tensor = rebatch(tensor, signature.outputs[name], signature)
                outputs.append(tensor)
        return outputs


def inputs_of(step: PlannedStep, values: Values) -> list[Tensor]:
    node, inputs = step.node, []
    for name, source in node.input_map.items():
        if (tensor := values[source]) is not None:
            tensor = Tensor(name, tensor.datatype, tensor.shape, tensor.data)
            if name in step.rebatched:
                tensor = rebatch(tensor, node.signature.inputs[name], node.signature)
            inputs.append(tensor)
    return inputs


def _values_of(step: PlannedStep, outputs: Iterable[Tensor]) -> Values:
    output_map = step.node.output_map
    values: Values = step.absent.copy()
    for tensor in outputs:
        values[output_map[tensor.name]] = tensor
    return values


def rebatch(tensor: Tensor, spec: TensorSpec, consumer: Signature) -> Tensor:
    """Add or remove the batch dimension, between a model that batches and one that does not."""
    wants_batch = consumer.max_batch_size > 0
    return replace(
        tensor, shape=adapt_batch(tensor.shape, not wants_batch, spec.shape, wants_batch)
    )
