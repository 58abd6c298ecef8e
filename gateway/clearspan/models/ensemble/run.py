"""Carries out a `Dataflow`'s actions as calls to models, and feeds their responses back to it."""

from collections import deque
from collections.abc import Callable

from msgspec import Struct

from clearspan_engines.findings.finding import Fault, Finding
from clearspan_engines.protocol.frames import Response

from ...calls import Call, Callee, cancellation
from ...tracing.folding import add_skip
from ...tracing.records import Skip
from .conditions import bad_condition
from .dataflow import Action, BadCondition, Dataflow, StepTask
from .graph import Node


class EnsembleRun:
    """The execution of one call to an ensemble. The first error ends it, and cancels the steps."""

    __slots__ = ("_call", "_dataflow", "_find_step", "_is_performing", "_pending", "step_calls")

    def __init__(self, call: Call, dataflow: Dataflow, find_step: Callable[[Node], Callee]) -> None:
        self._call = call
        self._find_step = find_step
        self._dataflow = dataflow
        self._pending: deque[Action] = deque()
        self._is_performing = False
        self.step_calls: dict[StepTask, Call] = {}

    def start(self) -> None:
        if self._call.paused_since_ns:
            self.pause(True)
        self._perform(self._dataflow.start())

    def cancel(self) -> None:
        self._stop(cancellation(self._call.model.name))

    def pause(self, paused: bool) -> None:
        self._perform(self._dataflow.caller_paused(paused))

    def step_responded(self, task: StepTask, response: Response) -> None:
        # While the run stops, cancelling one of its calls may fail another.
        if task not in self.step_calls:
            return
        if response.final:
            del self.step_calls[task]
        if response.error is None:
            self._perform(self._dataflow.step_responded(task, response))
        else:
            self._fail(response.error)

    def _perform(self, actions: list[Action]) -> None:
        """Carry actions out in order. A step may answer as it is submitted, and add more."""
        pending = self._pending
        pending += actions
        if self._is_performing:
            return
        self._is_performing = True
        try:
            while pending:
                action = pending.popleft()
                if isinstance(action, StepTask):
                    self._submit(action)
                elif isinstance(action, Response):
                    self._call.respond(action)
                elif isinstance(action, Skip):
                    add_skip(self._call.step, action)
                elif isinstance(action, BadCondition):
                    self._fail(bad_condition(self._call, action))
                elif call := self.step_calls.get(action.task):
                    call.pause(action.paused)
        finally:
            self._is_performing = False

    def _submit(self, task: StepTask) -> None:
        step, parent = task.step, self._call
        try:
            model = self._find_step(step.node)
        except Fault as fault:
            self._fail(fault.finding)
            return
        call = self.step_calls[task] = Call(
            parent.record,
            task.inputs,
            step.outputs,
            parent.options,
            _StepReceiver(self, task),
            parent,
            step.origin,
            task.lineage,
            parent.account,
        )
        model.submit(call)

    def _fail(self, finding: Finding) -> None:
        self._stop(cancellation(self._call.model.name, "another step failed"))
        self._call.fail(finding)

    def _stop(self, reason: Finding) -> None:
        calls, self.step_calls = self.step_calls, {}
        self._pending.clear()
        self._dataflow.close()
        for call in calls.values():
            call.cancel(reason)


class _StepReceiver(Struct, gc=False):
    run: EnsembleRun
    task: StepTask

    def respond(self, response: Response) -> None:
        self.run.step_responded(self.task, response)
