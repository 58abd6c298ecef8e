"""An ensemble as a model: it finds its steps, which may be reloaded beneath it, and starts runs.

`plan.py` says which steps a request needs, `dataflow.py` decides when each of them runs, and
`run.py` makes the calls.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from clearspan_engines.findings.finding import Fault
from clearspan_engines.protocol.signature import Signature

from ...calls import Call
from ...tracing.recorder import Recorder
from ...tracing.records import Origin, Source
from ..model import Model
from .graph import Node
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
        self._plan_for = lru_cache(_MAX_PLANS)(partial(Plan, signature, nodes, max_inflight))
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
        """Say whether these models have the signatures that the ensemble was wired for."""
        return [step.signature for step in steps] == [node.signature for node in self.nodes]

    def producer_of(self, output: str) -> tuple[Model, str]:
        step, name = self._step_that_makes(output)
        return step.producer_of(name) if step else (self, output)

    def sources_of(self, step: Origin) -> Mapping[str, Source]:
        """Look into nested ensembles too, so that a finding names the real producer."""
        sources = dict(step.sources or {})
        for name, tensor in self.nodes[step.position].input_map.items():
            producer, output = self.producer_of(tensor)
            if producer is not self:
                sources[name] = Source(producer.name, output)
        return sources

    def labels_of(self, output: str) -> list[str]:
        """As in Triton, an output with no labels of its own has those of the step that makes it."""
        if labels := self.labels.get(output):
            return labels
        step, name = self._step_that_makes(output)
        return step.labels_of(name) if step else []

    def _step_that_makes(self, output: str) -> tuple[Model | None, str]:
        """Find the step that makes an output, and its own name for it. It is None if not loaded."""
        for node in self.nodes:
            for name, target in node.output_map.items():
                if target == output:
                    with suppress(Fault):
                        return self.step_at(node), name
        return None, ""

    def is_up(self) -> bool:
        try:
            return all(step.is_up() for step in self.steps())
        except Fault:
            return False

    async def is_ready(self) -> bool:
        return self.is_up() and all([await step.is_ready() for step in self.steps()])

    def _start(self, call: Call, now_ns: int) -> None:
        self.statistics.executions += 1
        call.execution = run = EnsembleRun(call, self._plan_for(call.outputs), self.step_at)
        run.start()
