"""A model's calls to other models (BLS): answers, cancellation, deadlock and limits."""

import weakref
from dataclasses import replace

import pytest

from clearspan_engines.findings.catalogue.lifecycles import MODEL_ERROR
from clearspan_engines.protocol import frames
from harness import DECOUPLED, NUMBERS, ensemble, step

PAIRS = "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 1000000 }"


def executing(gateway, name="m", config=""):
    """Load a model and begin a request. Returns its worker, the caller and the batch."""
    (worker,) = gateway.load(name, config)
    return worker, gateway.send(name, 1), worker.begin()


def test_a_call_is_answered_under_its_own_id_and_shows_below_its_caller(gateway):
    callee = gateway.script("callee")
    worker, caller, batch = executing(gateway)
    first, second = (worker.invoke(batch, "callee", value) for value in (5, 6))
    assert [running.inputs for running in callee.running] == [{"IN": 5}, {"IN": 6}]

    callee.running[1].finish(OUT=60)
    callee.running[0].fail(MODEL_ERROR("it broke", ""))

    assert (worker.answers(first), worker.answers(second)) == (["model_error"], [{"OUT": 60}])
    assert [child.origin.where for child in caller.step.children] == ["model.py:7"] * 2
    assert caller.responses == [], "the calling model decides what an error means"


@pytest.mark.parametrize(
    ("streaming", "answers"),
    [(True, [{"OUT": 1}, {"OUT": 2}]), (False, ["unary_call_to_stream"])],
)
def test_a_stream_is_forwarded_only_to_a_call_that_asked_for_one(gateway, streaming, answers):
    callee = gateway.script("callee", decoupled=True)
    worker, _, batch = executing(gateway)
    id = worker.invoke(batch, "callee", 1, streaming=streaming)

    callee.running[0].send(OUT=1)
    callee.running[0].finish(OUT=2)

    assert worker.answers(id) == answers


def test_the_calling_model_can_pause_and_cancel_its_call(gateway):
    callee = gateway.script("callee", decoupled=True)
    worker, _, batch = executing(gateway)
    id = worker.invoke(batch, "callee", 1, streaming=True)

    worker.say(frames.Pause(id, True))
    assert callee.running[0].is_paused
    worker.say(frames.Cancel(id), frames.Cancel(id))
    assert (callee.cancelled, worker.answers(id)) == (1, ["request_cancelled"])


def test_a_batchs_call_is_in_each_trace_and_is_cancelled_with_the_last_of_its_callers(gateway):
    callee = gateway.script("callee")
    (worker,) = gateway.load("m", PAIRS)
    first, second = gateway.send("m", 1), gateway.send("m", 2)
    id = worker.invoke(worker.begin(), "callee", 1)
    assert first.step.children == second.step.children != []

    first.cancel()
    assert callee.cancelled == 0
    second.cancel()
    assert (callee.cancelled, worker.answers(id)) == (1, ["request_cancelled"])


def test_a_dead_workers_calls_are_cancelled(gateway):
    callee = gateway.script("callee")
    worker, caller, batch = executing(gateway)
    worker.invoke(batch, "callee", 1)

    worker.crash()

    assert (callee.cancelled, caller.results) == (1, ["worker_crashed"])


def test_a_call_from_outside_any_request_gets_a_trace_of_its_own(gateway):
    gateway.script("callee", on_start=lambda running: running.finish(OUT=2))
    (worker,) = gateway.load("m")

    assert worker.answers(worker.invoke([], "callee", 1)) == [{"OUT": 2}]
    assert [(r.kind, r.route) for r in gateway.stored] == [("internal", "call from m")]


@pytest.mark.parametrize("has_request", [True, False])
@pytest.mark.parametrize(
    ("model", "code"), [("gone", "unknown_model"), ("other", "unknown_tensor")]
)
def test_a_refusal_points_at_the_line_that_made_the_call(gateway, has_request, model, code):
    gateway.script("other", ["TEXT"])
    worker, _, batch = executing(gateway)

    id = worker.invoke(batch if has_request else [], model, 1)

    assert worker.answers(id) == [code]
    assert [finding.context.get("where") for finding in gateway.findings] == ["model.py:7"]


def test_a_model_whose_only_instance_waits_for_itself_is_told_of_the_deadlock(gateway):
    worker, _, batch = executing(gateway)

    assert worker.answers(worker.invoke(batch, "m", 1)) == ["bls_deadlock"]
    assert gateway.model("m").pending_count() == 0


def test_a_cycle_through_an_ensemble_and_another_model_is_a_deadlock(gateway):
    worker, _, batch = executing(gateway)
    (other,) = gateway.load("other")
    gateway.assemble(ensemble("wrapper", NUMBERS, step("other", {"IN": "IN"}, {"OUT": "OUT"})))
    worker.invoke(batch, "wrapper", 1)

    id = other.invoke(other.begin(), "m", 1)

    assert other.answers(id) == ["bls_deadlock"]
    assert "m > wrapper > other > m" in gateway.findings[0].message


def test_a_model_may_call_itself_until_every_instance_waits(gateway):
    first, second = gateway.load("m", instances=2)
    gateway.send("m", 1)

    outer = first.invoke(first.begin(), "m", 2)
    inner = second.invoke(second.begin(), "m", 3)
    second.finish()

    assert (second.answers(inner), first.answers(outer)) == (["bls_deadlock"], [{"OUT": 20}])


def test_an_instance_that_waits_for_another_model_is_not_deadlocked(gateway):
    gateway.load("callee")
    worker, _, batch = executing(gateway)
    worker.invoke(batch, "callee", 1)

    assert gateway.send("m", 2).results == []


def test_a_call_that_does_not_hold_its_instance_may_wait_for_it(gateway):
    worker, _, batch = executing(gateway, config=DECOUPLED)
    id = worker.invoke(batch, "m", 2, blocking=False)

    worker.finish(None)
    worker.finish()

    assert worker.answers(id) == [{"OUT": 20}]


def test_recursion_ends_at_max_call_depth(gateway):
    gateway.settings = replace(gateway.settings, max_call_depth=3)
    worker, _, _ = executing(gateway, config=DECOUPLED)

    ids = [worker.invoke(worker.finish(None), "m", 1, blocking=False) for _ in range(3)]

    assert [worker.answers(id) for id in ids] == [[], [], ["bls_too_deep"]]


def test_max_call_fanout_counts_only_the_calls_that_are_open(gateway):
    gateway.settings = replace(gateway.settings, max_call_fanout=2)
    callee = gateway.script("callee")
    worker, _, batch = executing(gateway)

    ids = [worker.invoke(batch, "callee", 1) for _ in range(3)]
    callee.running[0].finish(OUT=1)
    ids.append(worker.invoke(batch, "callee", 1))

    assert [worker.answers(id) for id in ids] == [[{"OUT": 1}], [], ["call_fanout"], []]


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("is_cancelled", [True, False])
def test_a_call_is_freed_as_soon_as_it_has_ended(gateway, is_cancelled):
    callee = gateway.script("callee", decoupled=True)
    worker, caller, batch = executing(gateway)
    reference = weakref.ref(watched := memoryview(b""))
    worker.invoke(batch, "callee", 1, parameters={"p": watched})
    del watched
    assert reference() is not None

    if is_cancelled:
        caller.cancel()
    else:
        callee.running[0].finish(OUT=1)

    assert reference() is None
