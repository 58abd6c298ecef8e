"""Conditional ensembles on scripted steps: what the random graphs do not reach."""

from itertools import pairwise

import pytest

from clearspan.tracing.spans import spans_of
from clearspan_engines.protocol.frames import Response
from clearspan_engines.protocol.signature import TensorSpec
from clearspan_engines.protocol.tensors import Tensor
from harness import NUMBERS, ensemble, inp, param, step
from harness.fake_process import tensors

FLAG = inp("FLAG", "BOOL", [-1], "optional: true")


def flag(name, *values):
    return Tensor(name, "BOOL", (len(values),), bytes(values))


def when(**conditions):
    return "".join(param(f"CLEARSPAN_WHEN:{model}", text) for model, text in conditions.items())


def call(model, reads="IN", writes="OUT"):
    return step(model, {"IN": reads}, {"OUT": writes})


def adding(number):
    return lambda running: running.finish(OUT=running.inputs["IN"] + number)


def answer(model, *outputs, final=True):
    model.running[0].respond(Response(0, list(outputs), None, final))


@pytest.fixture(autouse=True)
def judge(gateway):
    """The step whose output decides `routed`. `flagged` takes the same decision as an input."""
    model = gateway.script("judge")
    model.signature.outputs["OUT"] = TensorSpec("OUT", "BOOL", (-1,))
    gateway.script("yes", on_start=adding(10))
    gateway.script("no", on_start=adding(20))
    either = call("yes"), call("no")
    routing = NUMBERS + when(yes="c", no="!c")
    gateway.assemble(ensemble("routed", routing, call("judge", writes="c"), *either))
    gateway.assemble(ensemble("flagged", NUMBERS + FLAG + when(yes="FLAG", no="!FLAG"), *either))
    return model


def test_a_skipped_step_is_in_the_trace_but_is_no_call(gateway, judge):
    caller = gateway.send("routed", 1)
    answer(judge, flag("OUT", 0))

    spans = {span["name"]: span["attributes"] for span in spans_of(caller.record, private=False)}
    assert caller.results == [21] and gateway.codes() == []
    assert "yes" not in spans and caller.record.step_count == 3
    assert spans["no"]["clearspan.step.condition"] == "!c"
    assert spans["routed"]["clearspan.skipped"] == [
        {
            "model": "yes",
            "position": 1,
            "condition": "c",
            "reason": "condition",
            "tensor": "c",
            "producer_positions": [0],
            "count": 1,
        }
    ]


def test_an_optional_condition_that_is_not_sent_is_false(gateway):
    assert gateway.send("flagged", 1).results == [21]
    assert gateway.send("flagged", [*tensors(IN=1), flag("FLAG", 1)]).results == [11]


@pytest.mark.parametrize("values", [(), (1, 1)])
def test_a_condition_without_exactly_one_element_blames_its_producer(gateway, judge, values):
    caller = gateway.send("routed", 1)
    answer(judge, flag("OUT", *values))

    assert caller.results == gateway.codes() == ["ensemble_condition"]
    assert (caller.error.context["model"], caller.error.status) == ("judge", "INTERNAL")
    assert f"produced `OUT` with shape [{len(values)}]" in caller.error.message
    assert [child.model for child in caller.step.children] == ["judge"]


def test_a_bad_condition_from_the_client_is_the_clients_fault(gateway):
    error = gateway.send("flagged", [*tensors(IN=1), flag("FLAG", 1, 0)]).error
    assert (error.code, error.status) == ("ensemble_condition", "INVALID_ARG")
    assert "the request gives input `FLAG` with shape [2]" in error.message


def test_a_bad_condition_is_followed_out_of_a_nested_ensemble(gateway, judge):
    nested = step("flagged", {"IN": "IN", "FLAG": "c"}, {"OUT": "OUT"})
    gateway.assemble(ensemble("outer", NUMBERS, call("judge", writes="c"), nested))
    caller = gateway.send("outer", 1)

    answer(judge, flag("OUT", 1, 0))

    assert (caller.error.context["model"], caller.error.context["tensor"]) == ("judge", "OUT")


def test_a_condition_that_its_step_leaves_out_is_a_failure_and_no_skip(gateway, judge):
    caller = gateway.send("routed", 1)
    answer(judge)
    assert caller.results == ["output_missing"] and caller.error.context["model"] == "judge"


@pytest.mark.parametrize("requested", [(), ("OUT",)])
def test_an_unset_output_is_left_out_with_no_finding(gateway, requested):
    gateway.assemble(ensemble("maybe", NUMBERS + FLAG + when(yes="FLAG"), call("yes")))
    gateway.assemble(ensemble("outer", NUMBERS, call("maybe", writes="t"), call("no", "t")))
    gateway.findings.clear()

    for model in ("maybe", "outer"):
        assert gateway.send(model, 1, outputs=requested).rows == [{}]
    assert gateway.codes() == []


@pytest.mark.parametrize("is_read", [False, True])
def test_of_two_makers_the_one_that_ran_is_blamed_for_a_missing_output(gateway, is_read):
    mute = gateway.script("mute")
    made = "t" if is_read else "OUT"
    steps = [call("yes", writes=made), call("mute", writes=made), *[call("no", "t")] * is_read]
    gateway.assemble(ensemble("e", NUMBERS + FLAG + when(yes="FLAG", mute="!FLAG"), *steps))

    gateway.send("e", 1)
    answer(mute)

    assert [(f.code, f.context["model"]) for f in gateway.findings] == [("output_missing", "mute")]


def test_a_long_stream_of_skips_is_one_entry_and_does_not_hold_the_stream_up(gateway):
    fan = gateway.script("fan", outputs=("OUT", "KEEP"), decoupled=True)
    fan.signature.outputs["KEEP"] = TensorSpec("KEEP", "BOOL", (1,))
    source = step("fan", {"IN": "IN"}, {"OUT": "t", "KEEP": "keep"})
    gateway.assemble(ensemble("filter", NUMBERS + when(yes="keep"), source, call("yes", "t")))
    caller = gateway.send("filter", 1)

    for number in range(1000):
        answer(fan, *tensors(OUT=number), flag("KEEP", number % 400 == 0), final=False)

    assert caller.results == [10, 410, 810] and not fan.running[0].is_paused
    assert [(skip.model, skip.count) for skip in caller.step.skips] == [("yes", 997)]


def test_a_long_chain_below_a_skipped_step_is_skipped(gateway):
    names = [*(f"t{number}" for number in range(400)), "OUT"]
    chain = [call("no", *pair) for pair in pairwise(names)]
    config = NUMBERS + FLAG + when(yes="FLAG")
    gateway.assemble(ensemble("long", config, call("yes", writes="t0"), *chain))

    caller = gateway.send("long", 1)

    assert caller.rows == [{}] and len(caller.step.skips) == 401


def test_an_output_has_its_makers_labels_only_if_they_agree(gateway):
    gateway.model("yes").labels = {"OUT": ["cat", "dog"]}
    assert gateway.model("routed").labels_of("OUT") == []
    gateway.model("no").labels = {"OUT": ["cat", "dog"]}
    assert gateway.model("routed").labels_of("OUT") == ["cat", "dog"]


def test_an_ensemble_is_wired_again_when_a_nested_one_gains_a_condition(gateway):
    plain = gateway.assemble(ensemble("inner", NUMBERS + FLAG, call("yes")))
    outer = gateway.assemble(ensemble("outer", NUMBERS, call("inner")))
    gated = gateway.assemble(ensemble("inner", NUMBERS + FLAG + when(yes="FLAG"), call("yes")))

    assert plain.signature == gated.signature
    assert outer.is_made_of([plain]) and not outer.is_made_of([gated])
