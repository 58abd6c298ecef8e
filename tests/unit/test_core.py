"""The five messages between a front end and the models."""

import pytest

from clearspan.calls import cancellation
from clearspan_engines.findings.catalogue.lifecycles import MODEL_ERROR
from clearspan_engines.findings.finding import Fault
from clearspan_engines.protocol.frames import Response
from harness.fake_process import tensors
from harness.memory_gateway import FakeAccount

BROKEN = MODEL_ERROR("it broke", "")


def test_a_request_reaches_its_model_whole_and_the_answer_comes_back(gateway):
    model = gateway.script("m", ["IN"], ["OUT", "EXTRA"])
    caller = gateway.send("m", 4, outputs=("OUT",), id="mine", deadline_ns=77)
    (running,) = model.running

    assert (running.inputs, running.call.options.id) == ({"IN": 4}, "mine")
    assert running.call.deadline_ns() == 77
    running.finish(OUT=5, EXTRA=6)
    assert caller.rows == [{"OUT": 5}] and caller.is_done and model.open_calls == 0


def test_describing_an_unknown_model_is_a_fault(gateway):
    gateway.script("known")

    assert gateway.core.has_model("known") and not gateway.core.has_model("other")
    with pytest.raises(Fault, match="there is no model `other`"):
        gateway.core.describe("other", "")


def test_a_request_that_does_not_fit_is_refused_before_the_model_sees_it(gateway):
    model = gateway.script("m")

    assert gateway.submit("m", tensors(INN=1)).results == ["unknown_tensor"]
    assert model.running == [] and model.open_calls == 0


def test_after_a_cancellation_the_receiver_gets_nothing_not_even_the_end(gateway):
    model = gateway.script("m", decoupled=True)
    caller = gateway.send("m", 1)
    call = model.running[0].call

    caller.cancel()
    caller.cancel()
    call.respond(Response(0, tensors(OUT=1)))

    assert caller.responses == [] and caller.step.error == "request_cancelled"
    assert (model.cancelled, model.open_calls) == (1, 0)


def test_a_pause_reaches_the_model_and_its_length_is_recorded(gateway):
    model = gateway.script("m", decoupled=True)
    caller = gateway.send("m", 1)
    (running,) = model.running

    for paused, secs in [(True, 1), (True, 2), (False, 40), (True, 4)]:
        caller.pause(paused)
        assert running.is_paused == paused
        gateway.loop.advance(secs)
    running.finish()

    assert caller.step.paused_ns == 7 * 10**9


def test_the_trace_is_stored_when_the_front_end_ends_the_request_and_not_before(gateway):
    gateway.script("m", on_start=lambda running: running.fail(BROKEN))
    caller = gateway.send("m", 1)
    assert gateway.stored == []

    caller.end()

    assert gateway.stored == [caller.record] and caller.record.outcome == "error"


def test_cancelling_or_pausing_a_request_that_has_no_call_does_nothing(gateway):
    record = gateway.core.begin("http", "/infer", "m")

    gateway.core.pause(record.span_id, True)
    gateway.core.cancel(record.span_id, cancellation("m"))
    gateway.core.end(record, "200", None)

    assert record.outcome == "ok"


def test_a_large_answer_counts_against_the_budget_and_a_small_one_does_not(gateway):
    gateway.script("m", on_start=lambda running: running.finish(OUT=[0] * running.inputs["IN"]))
    small, large = FakeAccount(), FakeAccount()

    gateway.send("m", 10, account=small)
    gateway.send("m", 100_000, account=large)

    assert (small.expected_bytes, large.expected_bytes) == (0, 400_000)


@pytest.mark.parametrize("sent", [[], [5]])
def test_a_unary_call_to_a_decoupled_model_gets_one_response_which_is_the_end(gateway, sent):
    model = gateway.script("m", decoupled=True)
    caller = gateway.send("m", 1, streaming=False)

    for value in sent:
        model.running[0].send(OUT=value)
    assert caller.responses == []
    model.running[0].finish()

    assert caller.results == sent and len(caller.responses) == 1 and caller.is_done


def test_a_second_response_fails_a_unary_call_and_stops_the_stream(gateway):
    model = gateway.script("m", decoupled=True)
    caller = gateway.send("m", 1, streaming=False)

    model.running[0].send(OUT=1)
    model.running[0].send(OUT=2)

    assert caller.results == ["unary_call_to_stream"] and caller.is_done
    assert (model.cancelled, model.open_calls) == (1, 0)


@pytest.mark.parametrize("streaming", [True, False])
def test_an_error_in_mid_stream_ends_only_a_unary_call(gateway, streaming):
    model = gateway.script("m", decoupled=True)
    caller = gateway.send("m", 1, streaming=streaming)

    model.running[0].respond(Response(0, None, BROKEN, final=False))

    assert caller.results == ["model_error"]
    assert caller.is_done == (not streaming) == (model.running == [])
