"""Random ensembles with conditions against the reference: what they answer, and what check says."""

import random
from collections import Counter
from contextlib import suppress
from functools import partial

import pytest
from msgspec.structs import replace

from clearspan_engines.findings.finding import Fault
from clearspan_engines.protocol.frames import Response
from clearspan_engines.protocol.signature import TensorSpec
from clearspan_engines.protocol.tensors import Tensor
from harness.fake_process import tensors
from harness.random_branches import LEAVES, BranchingGraph, generate

OUTCOMES = generate(120)
SOUND = [graph for graph, outcomes in OUTCOMES.items() if not any(o.faults for o in outcomes)]


def typed(values):
    flags = [Tensor(name, "BOOL", (1,), bytes([values[name]])) for name in "CF" if name in values]
    return flags + tensors(**{name: v for name, v in values.items() if name not in "CF"})


class RandomSteps:
    """Answers for the leaves as the reference does, one response at a time."""

    def __init__(self, gateway, rng):
        self._rng, self._unsent, self._models = rng, {}, []
        for leaf in LEAVES:
            options = {"decoupled": leaf.streams, "optional": leaf.optional}
            start = partial(self._start, leaf)
            model = gateway.script(leaf.name, "AB", "XYC", on_start=start, **options)
            model.signature.outputs["C"] = TensorSpec("C", "BOOL", (1,))
            self._models.append(model)

    def respond_once(self):
        """Returns False if every step is paused, so that none is obliged to go on."""
        free = [call for model in self._models for call in model.running if not call.is_paused]
        if free:
            self._send_next(self._rng.choice(free))
        return bool(free)

    def _start(self, leaf, call):
        rows = leaf.run(call.inputs["A"], call.inputs.get("B"))
        ends_apart = not rows or (leaf.streams and self._rng.random() < 0.5)
        self._unsent[call] = [*rows, {}] if ends_apart else rows
        while self._unsent[call] and self._rng.random() < 0.2:  # It answers within `submit`.
            self._send_next(call)

    def _send_next(self, call):
        row = self._unsent[call].pop(0)
        outputs = typed({name: row[name] for name in call.call.outputs}) if row else None
        call.respond(replace(Response(0, outputs), final=not self._unsent[call]))


def assemble(gateway, graph):
    for each in graph.steps:
        if isinstance(each.model, BranchingGraph) and not gateway.core.has_model(each.model.name):
            assemble(gateway, each.model)
    gateway.assemble(graph.config())


def unset_outputs(outcomes):
    return {name for o in outcomes for row in o.rows for name in "XYC" if name not in row}


def test_the_graphs_have_every_shape_that_matters():
    faults = Counter(code for os in OUTCOMES.values() for code in {f for o in os for f in o.faults})
    assert faults["ensemble_wiring"] > 5 and faults["ensemble_streams"] > 1
    assert 20 < sum(bool(unset_outputs(OUTCOMES[graph])) for graph in SOUND) < len(SOUND) - 20
    steps = [each for graph in SOUND for each in graph.steps]
    assert sum(isinstance(each.model, BranchingGraph) for each in steps) > 20
    assert sum(each.model.streams and bool(each.condition) for each in steps) > 20
    assert sum(bool(each.condition) and each.condition[0] != "F" for each in steps) > 40


@pytest.mark.parametrize("graph", OUTCOMES, ids=lambda graph: graph.name)
def test_check_reports_exactly_what_some_branch_does(gateway, graph):
    RandomSteps(gateway, None)
    with suppress(Fault):
        assemble(gateway, graph)

    outcomes = OUTCOMES[graph]
    found = [finding for finding in gateway.findings if finding.context["model"] == graph.name]
    errors = {finding.code for finding in found if finding.severity == "error"}
    faults = {code for outcome in outcomes for code in outcome.faults}
    # Check stops at two writers. The reference stops where two streams meet, so it may miss those.
    if "ensemble_streams" in faults and errors == {"ensemble_wiring"}:
        faults.add("ensemble_wiring")
    assert errors == ({"ensemble_wiring"} if "ensemble_wiring" in faults else faults)
    if not faults:
        unset = {f.context["tensor"] for f in found if f.code == "output_unset"}
        assert unset == unset_outputs(outcomes)
        has_dead_step = any(not any(o.ran[each] for o in outcomes) for each in graph.steps)
        assert any(f.code == "ensemble_condition" for f in found) == has_dead_step


@pytest.mark.parametrize("graph", SOUND, ids=lambda graph: graph.name)
def test_responses_calls_and_skips_are_those_of_the_reference(gateway, graph):
    rng = random.Random(graph.name)
    steps = RandomSteps(gateway, rng)
    assemble(gateway, graph)
    gateway.findings.clear()
    cases = [
        ({"A": rng.randrange(999), "B": rng.randrange(999), "F": number % 2}, wanted)
        for number, wanted in enumerate(["XYC"] * 6 + ["X", "Y"])
    ]
    callers = [gateway.send(graph.name, typed(given), outputs=(*w,)) for given, w in cases]
    quitter = gateway.send(graph.name, typed({"A": 1, "B": 2, "F": 1}))

    while not all(caller.is_done for caller in callers):
        if rng.random() < 0.2:
            rng.choice(callers).pause(rng.random() < 0.5)
        if rng.random() < 0.1:
            quitter.cancel()
        if not steps.respond_once():
            for caller in (*callers, quitter):
                caller.pause(False)
            assert steps.respond_once(), "no caller is paused, and yet no step may go on"
    quitter.cancel()

    for caller, case in zip(callers, cases, strict=True):
        expected, by_position = graph.run(*case), graph.steps[::-1]
        assert [row for row in caller.rows if row] == [row for row in expected.rows if row]
        assert all(caller.rows) or len(caller.rows) == 1
        ran = Counter(by_position[child.origin.position] for child in caller.step.children or ())
        skipped = Counter()
        for fold in caller.step.folds or ():
            ran[by_position[fold.position]] += fold.count
        for skip in caller.step.skips or ():
            skipped[by_position[skip.position]] += skip.count
        assert (ran, skipped) == (expected.ran, expected.skipped)
    assert not any(model.open_calls for model in gateway.registry.models())
    assert gateway.codes() == []
