"""Random ensembles against the reference, with steps that finish and pause in a random order."""

import random
from functools import partial

import pytest

from harness.fake_process import tensors
from harness.random_ensembles import Fan, Graph, Mix, generate

ALL, CONFIGS = generate(120)
CONFIG_OF = dict(zip(ALL, CONFIGS, strict=True))


class RandomSteps:
    """Answers for `mix` and `fan` as the reference does, one response at a time."""

    def __init__(self, gateway, rng):
        self._rng = rng
        self._unsent = {}
        self.models = [
            gateway.script(
                each.name, "AB", "XY", decoupled=each.streams, on_start=partial(self._start, each)
            )
            for each in (Mix(), Fan())
        ]

    def respond_once(self):
        """Returns False if every step is paused, so that none is obliged to go on."""
        running = [call for model in self.models for call in model.running]
        free = [call for call in running if not (call.is_paused and self._streams(call))]
        if free:
            # A paused stream may still have a response on its way.
            self._send_next(self._rng.choice(running if self._rng.random() < 0.1 else free))
        return bool(free)

    def _start(self, reference, call):
        rows = reference.run(call.inputs["A"], call.inputs["B"], "XY")
        ends_apart = not rows or (reference.streams and self._rng.random() < 0.5)
        self._unsent[call] = [*rows, {}] if ends_apart else rows
        while self._unsent[call] and self._rng.random() < 0.2:  # It answers within `submit`.
            self._send_next(call)

    def _send_next(self, call):
        row = self._unsent[call].pop(0)
        call.send(final=not self._unsent[call], **row)

    def _streams(self, call):
        return call.call.model.signature.decoupled


def assemble(gateway, graph):
    for each in graph.steps:
        if isinstance(each.model, Graph) and not gateway.core.has_model(each.model.name):
            assemble(gateway, each.model)
    gateway.assemble(CONFIG_OF[graph])


def test_the_graphs_have_every_shape_that_matters():
    steps = [(graph, each) for graph in ALL for each in graph.steps]
    joins = [each for graph, each in steps if len({graph.chains[name] for name in each.reads}) > 1]
    assert len(joins) > 50
    assert sum(len(each.above) > 1 for _, each in steps) > 20
    assert sum(isinstance(each.model, Graph) and each.model.streams for _, each in steps) > 10
    assert sum(not graph.answers_in_full for graph in ALL) > 5


@pytest.mark.parametrize("graph", ALL, ids=lambda graph: graph.name)
def test_responses_are_those_of_the_reference_and_in_its_order(gateway, graph):
    rng = random.Random(graph.name)
    steps = RandomSteps(gateway, rng)
    assemble(gateway, graph)
    cases = [(rng.randrange(999), rng.randrange(999), w) for w in ("XY", "XY", "XY", "X", "Y")]
    callers = [gateway.send(graph.name, tensors(A=a, B=b), outputs=(*w,)) for a, b, w in cases]
    quitter = gateway.send(graph.name, tensors(A=1, B=2))

    while not all(caller.is_done for caller in callers):
        if rng.random() < 0.2:
            rng.choice(callers).pause(rng.random() < 0.5)
        if rng.random() < 0.1:
            quitter.cancel()
        if not steps.respond_once():
            for caller in callers:
                caller.pause(False)
            assert steps.respond_once(), "no caller is paused, and yet no step may go on"
    quitter.cancel()

    assert [caller.rows for caller in callers] == [graph.run(*case) for case in cases]
    assert not any(model.open_calls for model in gateway.registry.models())
    assert set(gateway.codes()) <= {"ensemble_wiring"}
