"""An ensemble as a model: it finds its steps, which may be reloaded beneath it, and starts runs.

`plan.py` says which steps a request needs, `dataflow.py` decides when each of them runs, and
`run.py` makes the calls.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from clearspan_engines.findings.finding import Fault
from clearspan_engines.protocol.signature import Signature

from ...calls import Call
from ...tracing.recorder import Recorder
from ...tracing.records import Source, Step
from ..model import Model
from .branches import sometimes_unset
from .branching_dataflow import BranchingDataflow
from .branching_plan import BranchingPlan
from .dataflow import Dataflow
from .graph import Node, has_branches
from .plan import Plan
from .run import EnsembleRun

# This takes a name and a version, and raises Fault if there is no such model.
FindModel = Callable[[str, str], Model]

_MAX_PLANS = 256


class Ensemble(Model):
    """A model that runs other models. It looks each step up when it runs, so it follows reloads."""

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
        max_inflight = config.ensemble_scheduling.max_inflight_requests
        self.has_branches = has_branches(nodes)
        self._sometimes_unset = sometimes_unset(nodes) if self.has_branches else set()
        make_plan = BranchingPlan if self.has_branches else Plan
        self._plan_for = lru_cache(_MAX_PLANS)(partial(make_plan, signature, nodes, max_inflight))
        self._held_steps: dict[Node, Model] = {}  # `retire` fills this.
        self._latest_steps: dict[Node, Model] = {}
        self.note_steps()

    def note_steps(self) -> None:
        """Remember the steps' models, for `retire`. One that is gone or no longer fits is kept."""
        for node in self.nodes:
            with suppress(Fault):
                step = self._find_model(node.signature.model, node.version)
                if step.signature == node.signature:
                    self._latest_steps[node] = step

    def retire(self) -> None:
        """Keep the steps' models open for the remaining requests, even if they are unloaded."""
        for node, step in self._latest_steps.items():
            if not step.is_closed:
                self._held_steps[node] = step
                step.holders += 1

    async def close(self) -> None:
        while self._held_steps:
            self._held_steps.popitem()[1].holders -= 1

    def steps(self) -> list[Model]:
        """List the steps' models. Raises Fault if one is not loaded."""
        return [self.step_at(node) for node in self.nodes]

    def step_at(self, node: Node) -> Model:
        """Find the model of one step. Raises Fault if it is not loaded."""
        return self._held_steps.get(node) or self._find_model(node.signature.model, node.version)

    def parts(self) -> list[Model]:
        return [self, *(part for step in self.steps() for part in step.parts())]

    def is_made_of(self, steps: Sequence[Model]) -> bool:
        """Say whether these models have the signatures and branches that it was wired for."""
        wired_for = [(node.signature, node.inner) for node in self.nodes]
        return [(step.signature, branching_nodes(step)) for step in steps] == wired_for

    def producer_of(self, output: str, step: Step | None) -> tuple[Model, str] | None:
        makers = self._makers_of(output)
        # The record tells which maker ran. The latest call is the likeliest to be the one meant.
        for child in reversed(step.children or ()) if step else ():
            if child.origin and child.origin.position in makers:
                model, name = makers[child.origin.position]
                return model.producer_of(name, child)
        if len(makers) > 1 or output in self._sometimes_unset:
            return None
        # A cached response ran no step.
        for model, name in makers.values():
            return model.producer_of(name, None)
        return self, output

    def first_source(self, source: Source, step: Step) -> Source:
        for child in reversed(step.children or ()):
            if child.model == source.model and child.origin:
                with suppress(Fault):
                    model = self.step_at(self.nodes[child.origin.position])
                    if made_by := model.producer_of(source.tensor, child):
                        return Source(made_by[0].name, made_by[1])
                break
        return source

    def labels_of(self, output: str) -> list[str]:
        """As in Triton, an output with no labels of its own has those of the step that makes it.

        If several steps make it, they must agree, or one's classes would get another's names.
        """
        if labels := self.labels.get(output):
            return labels
        each = [model.labels_of(name) for model, name in self._makers_of(output).values()]
        return each[0] if each and each.count(each[0]) == len(each) else []

    def _makers_of(self, output: str) -> dict[int, tuple[Model, str]]:
        """Map the position of each loaded step that makes an output to its model and its name."""
        makers = {}
        for node in self.nodes:
            for name, target in node.output_map.items():
                if target == output:
                    with suppress(Fault):
                        makers[node.position] = self.step_at(node), name
        return makers

    def has_open_sequences(self) -> bool:
        """A step's sequence may run through this ensemble, and then needs all the other steps."""
        return any(step.has_open_sequences() for step in self._latest_steps.values())

    def is_up(self) -> bool:
        try:
            return all(step.is_up() for step in self.steps())
        except Fault:
            return False

    async def is_ready(self) -> bool:
        return self.is_up() and all([await step.is_ready() for step in self.steps()])

    def _start(self, call: Call, now_ns: int) -> None:
        self.statistics.executions += 1
        plan = self._plan_for(call.outputs)
        if isinstance(plan, BranchingPlan):
            is_nested = call.origin is not None and call.origin.kind == "step"
            dataflow: Dataflow = BranchingDataflow(plan, call.inputs, is_nested=is_nested)
        else:
            dataflow = Dataflow(plan, call.inputs)
        call.execution = run = EnsembleRun(call, dataflow, self.step_at)
        run.start()


def branching_nodes(model: Model) -> Sequence[Node]:
    """Return the steps of a model that is an ensemble with branches. Any other has none."""
    return model.nodes if isinstance(model, Ensemble) and model.has_branches else ()
