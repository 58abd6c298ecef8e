"""Whole ensembles on scripted steps: errors, cancellation, re-entrance and what is left after."""

import weakref
from contextlib import suppress

import pytest

from clearspan_engines.findings.catalogue.lifecycles import MODEL_ERROR
from clearspan_engines.protocol.frames import Response
from clearspan_engines.protocol.tensors import Tensor
from harness import NUMBERS, ensemble, inp, out, step
from harness.fake_process import tensors

BROKEN = MODEL_ERROR("it broke", "")


def chain(name, *models):
    names = ["IN", *(f"t{index}" for index in range(1, len(models))), "OUT"]
    steps = (step(m, {"IN": names[i]}, {"OUT": names[i + 1]}) for i, m in enumerate(models))
    return ensemble(name, NUMBERS, *steps)


def add_one(running):
    running.finish(OUT=running.inputs["IN"] + 1)


@pytest.fixture
def fan(gateway):
    return gateway.script("fan", decoupled=True)


@pytest.fixture
def after(gateway, fan):
    """The second step of `pipeline`, below `fan`. The ensemble `outer` wraps `pipeline`."""
    model = gateway.script("after")
    gateway.assemble(chain("pipeline", "fan", "after"))
    gateway.assemble(chain("outer", "pipeline"))
    return model


def test_the_first_error_ends_the_request_and_cancels_the_other_steps(gateway, fan, after):
    caller = gateway.send("outer", 1)
    for value in range(3):
        fan.running[0].send(OUT=value)

    after.running[1].fail(BROKEN)

    assert caller.results == ["model_error"] and gateway.codes() == ["model_error"]
    assert list(caller.error.context["call_path"]) == ["outer", "pipeline", "after"]
    assert (fan.cancelled, after.cancelled) == (1, 2)
    assert not any(model.open_calls for model in gateway.registry.models())


def test_an_error_in_mid_stream_ends_the_request_and_cancels_that_stream(gateway, fan, after):
    caller = gateway.send("pipeline", 1)

    fan.running[0].respond(Response(0, None, BROKEN, final=False))

    assert caller.results == ["model_error"] and caller.is_done and fan.cancelled == 1


def test_a_pause_and_a_cancellation_reach_the_steps_of_a_nested_ensemble(gateway, fan, after):
    caller = gateway.send("outer", 1)
    fan.running[0].send(OUT=1)

    caller.pause()
    assert fan.running[0].is_paused and not after.running[0].is_paused
    caller.cancel()
    assert (fan.cancelled, after.cancelled, caller.responses) == (1, 1, [])


def test_steps_that_answer_within_submit_do_not_deepen_the_stack(gateway):
    gateway.script("quick", on_start=add_one)
    gateway.assemble(chain("long", *["quick"] * 200))

    assert gateway.submit("long", 0).results == [200]


def test_a_step_that_fails_within_submit_keeps_its_sibling_from_starting(gateway):
    gateway.script("refuser", on_start=lambda running: running.fail(BROKEN))
    sibling = gateway.script("sibling")
    steps = (
        step("refuser", {"IN": "IN"}, {"OUT": "OUT"}),
        step("sibling", {"IN": "IN"}, {"OUT": "Y"}),
    )
    gateway.assemble(ensemble("both", NUMBERS + out("Y", "INT32", [-1]), *steps))

    assert gateway.submit("both", 1).results == ["model_error"]
    assert (sibling.running, sibling.cancelled) == ([], 0)


def test_a_caller_that_cancels_on_a_response_gets_none_of_those_behind_it(gateway, fan, after):
    caller = gateway.send("pipeline", 1)
    caller.on_response = lambda _: caller.cancel()
    for value in range(3):
        fan.running[0].send(OUT=value)

    for running in after.running[::-1]:
        add_one(running)

    assert caller.results == [1] and fan.cancelled == 1


def test_a_stream_goes_on_after_its_receiver_has_raised(gateway, fan, after):
    caller = gateway.send("pipeline", 1)
    fan.running[0].send(OUT=1)
    fan.running[0].finish(OUT=2)

    caller.on_response = lambda _: 1 / 0
    with suppress(ZeroDivisionError):  # An instance would report it as a bug.
        add_one(after.running[0])
    caller.on_response = None
    add_one(after.running[0])

    assert caller.results == [2, 3] and caller.is_done


def test_a_step_that_was_unloaded_fails_the_request(gateway, fan, after):
    caller = gateway.send("pipeline", 1)
    gateway.unload("after")

    fan.running[0].send(OUT=1)

    assert caller.results == ["unknown_model"] and fan.cancelled == 1


def test_a_retired_ensemble_finishes_on_the_steps_that_it_began_with(gateway, fan, after):
    caller = gateway.send("pipeline", 1)
    gateway.model("pipeline").retire()
    gateway.script("after", on_start=lambda running: running.fail(BROKEN))

    fan.running[0].finish(OUT=1)
    add_one(after.running[0])

    assert caller.results == [2] and after.holders == 1


def test_a_required_input_that_is_absent_is_blamed_on_the_step_that_left_it_out(gateway):
    gateway.script("silent", on_start=lambda running: running.finish())
    gateway.script("needy")
    gateway.assemble(chain("inner", "silent"))
    gateway.assemble(chain("pipeline", "inner", "needy"))

    error = gateway.send("pipeline", 1).error

    assert (error.code, error.status) == ("output_missing", "INTERNAL")
    assert (error.context["model"], error.context["consumer"]) == ("silent", "needy")


def test_a_missing_output_of_the_ensemble_is_a_warning_about_its_step(gateway):
    gateway.script("silent", on_start=lambda running: running.finish())
    gateway.assemble(chain("pipeline", "silent"))

    (finding,) = gateway.send("pipeline", 1).record.findings

    assert (finding.code, finding.severity) == ("output_missing", "warning")
    assert finding.context["model"] == "silent"


def test_growth_below_a_stream_is_blamed_on_the_step_that_grows(gateway, fan, after):
    after.on_start = lambda running: running.finish(OUT=[0] * 2 ** running.inputs["IN"])
    caller = gateway.send("outer", 1)

    for value in range(8):
        fan.running[0].send(OUT=value, final=value == 7)

    (finding,) = caller.record.findings
    assert (finding.code, finding.context["model"]) == ("runaway_growth", "after")


def test_a_batch_of_one_is_added_and_dropped_around_a_step_that_batches(gateway):
    io = inp("IN", "INT32", [1]) + out("OUT", "INT32", [1])
    (worker,) = gateway.load("batches", "max_batch_size: 4", io=io)
    gateway.assemble(ensemble("plain", io, step("batches", {"IN": "IN"}, {"OUT": "OUT"})))
    caller = gateway.send("plain", 1)

    (request,) = worker.finish()

    assert (request.inputs[0].shape, caller.responses[0].outputs[0].shape) == ((1, 1), (1,))


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("streaming", [True, False])
@pytest.mark.parametrize("outcome", ["success", "failure", "refusal", "cancellation"])
def test_nothing_is_kept_alive_once_a_request_has_ended(gateway, fan, after, outcome, streaming):
    # Calls cannot be weakly referenced, but each of them refers to the request's options.
    watched = [memoryview(bytes(4)) for _ in range(3)]
    references = [weakref.ref(each) for each in watched]
    inputs = [Tensor("IN", "INT32", (1,), watched.pop())]
    caller = gateway.send("outer", inputs, streaming=streaming, parameters={"p": watched.pop()})
    fan.running[0].respond(Response(0, [Tensor("OUT", "INT32", (1,), watched.pop())], None, False))
    del inputs
    assert all(reference() is not None for reference in references)

    if outcome == "success":
        add_one(after.running[0])
        fan.running[0].finish()
    elif outcome == "failure":
        after.running[0].fail(BROKEN)
    elif outcome == "refusal":
        fan.running[0].respond(Response(0, tensors((1, 1), OUT=1), None, False))
    else:
        caller.cancel()
    caller.end()

    assert [reference() for reference in references] == [None] * 3
