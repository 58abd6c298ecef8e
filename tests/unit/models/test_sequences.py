"""Sequences on a local model, where they meet ordering, cancellation and lost instances."""

import pytest

from clearspan_engines.findings.catalogue.requests import QUEUE_FULL
from clearspan_engines.findings.catalogue.workers import LOAD_FAILED
from clearspan_engines.protocol.frames import SEQUENCE_END as END
from clearspan_engines.protocol.frames import SEQUENCE_START as START
from harness import DECOUPLED, NUMBERS, ensemble, step
from harness.fake_process import numbers
from harness.memory_gateway import FakeAccount

STATE = """state {
  input_name: "SUM" output_name: "NEXT" data_type: TYPE_INT32 dims: 1
  initial_state { name: "zero" data_type: TYPE_INT32 dims: 1 zero_data: true }
}"""
IN_ORDER = "oldest { max_candidate_sequences: 1 preserve_ordering: true }"
ITERATIVE = "iterative_sequence: true"


def load(gateway, settings=STATE, *, slots=1, instances=1, config=""):
    batching = f"sequence_batching {{ max_sequence_idle_microseconds: 5000000 {settings} }}"
    rows = f"max_batch_size: {slots}" if slots > 1 else ""
    return gateway.load("m", f"{rows} {batching} {config}", instances=instances)


def send(gateway, id, value, flags=0, **options):
    return gateway.send("m", value, sequence_id=id, flags=flags, **options)


def accumulate(request):
    given = numbers(request.inputs)
    return dict.fromkeys(("OUT", "NEXT"), given["SUM"] + given["IN"])


def finish_all(worker):
    while worker.batches:
        worker.finish(accumulate)


def test_each_sequence_has_its_own_state_which_clients_do_not_see(gateway):
    (worker,) = load(gateway, slots=2)
    requests = [(1, 1, START), (2, 100, START), (1, 2, 0), (2, 200, END), (1, 7, START)]
    callers = [send(gateway, *request) for request in requests]

    finish_all(worker)

    assert [caller.rows for caller in callers] == [[{"OUT": n}] for n in (1, 100, 3, 300, 7)]


def test_a_sequence_keeps_its_place_in_the_batch_and_a_filler_takes_an_idle_ones(gateway):
    (worker,) = load(gateway, slots=2)
    send(gateway, 1, 1, START)
    send(gateway, 2, 2, START)
    finish_all(worker)

    caller = send(gateway, 2, 5)

    assert worker.inputs() == [[0, 5]]
    finish_all(worker)
    assert caller.results == [7]


def test_sequences_spread_over_instances_and_each_stays_on_its_own(gateway):
    first, second = load(gateway, slots=2, instances=2)
    send(gateway, 1, 1, START)
    send(gateway, 2, 2, START)
    finish_all(first)

    send(gateway, 2, 3)

    assert (first.inputs(), second.inputs()) == ([], [[2]])
    second.finish(accumulate)
    assert (first.inputs(), second.inputs()) == ([], [[3]])


@pytest.mark.parametrize("strategy", ["", IN_ORDER])
def test_one_that_waits_for_a_slot_does_not_hold_up_the_one_in_it(gateway, strategy):
    (worker,) = load(gateway, STATE + strategy)
    send(gateway, 1, 1, START)
    waiting = send(gateway, 2, 5, START, account=(account := FakeAccount()))
    finish_all(worker)
    gateway.loop.advance(1)
    assert (waiting.results, account.slot_waits) == ([], 1)

    last = send(gateway, 1, 1, END)
    finish_all(worker)

    assert (last.results, waiting.results, account.slot_waits) == ([2], [5], 0)
    assert waiting.step.batching_ns == 0, "a wait for a slot is not a queue delay"


def test_a_sequence_is_dropped_if_one_of_its_requests_has_no_room_to_wait(gateway):
    load(gateway)
    send(gateway, 1, 1, START)
    waiting = send(gateway, 2, 1, START)

    refused = send(gateway, 2, 1, account=FakeAccount(slot_refusal=QUEUE_FULL("no room", "")))

    assert (refused.results, waiting.results) == (["queue_full"], ["sequence_expired"])


def test_a_sequence_goes_on_after_its_answer_was_held_for_order(gateway):
    first, second = load(gateway, STATE + IN_ORDER, instances=2)
    slow, held = send(gateway, 1, 1, START), send(gateway, 2, 1, START)
    finish_all(second)
    assert held.results == []
    finish_all(first)

    later = send(gateway, 2, 1)
    finish_all(second)

    assert [caller.results for caller in (slow, held, later)] == [[1], [1], [2]]


def test_a_decoupled_models_next_request_waits_for_the_state_of_the_last(gateway):
    (worker,) = load(gateway, config=DECOUPLED)
    send(gateway, 1, 4, START)
    send(gateway, 1, 5)
    (request,) = worker.finish(None)
    assert worker.inputs() == []

    worker.respond(request, accumulate(request), final=True)

    assert numbers(worker.begin()[0].inputs) == {"IN": 5, "SUM": 4}


def test_an_idle_sequence_gives_up_its_slot_and_its_client_is_told_why(gateway):
    (worker,) = load(gateway)
    send(gateway, 1, 1, START)
    send(gateway, 2, 2, START)
    worker.finish(accumulate, secs=60)  # The time in which it runs does not count.
    gateway.loop.advance(4.999)
    assert worker.inputs() == []

    gateway.loop.advance(0.001)

    assert worker.inputs() == [[2]]
    error = send(gateway, 1, 1).error
    assert error.code == "sequence_expired"
    assert "max_sequence_idle_microseconds (5000000)" in error.message and "raise" in error.hint


def test_each_request_restarts_the_idle_time(gateway):
    (worker,) = load(gateway)
    for flags in (START, 0, 0):
        caller = send(gateway, 1, 1, flags)
        finish_all(worker)
        gateway.loop.advance(4)

    assert caller.results == [3]


def test_a_request_before_the_start_or_after_the_end_is_refused(gateway):
    load(gateway)
    results = [send(gateway, 1, 1, flags).results for flags in (0, START | END, 0)]

    assert results == [["sequence_not_started"], [], ["sequence_not_started"]]


def test_cancelling_a_queued_request_fails_those_behind_it_but_not_the_running_one(gateway):
    (worker,) = load(gateway)
    running, cancelled, behind = (send(gateway, 1, 1, flags) for flags in (START, 0, 0))

    cancelled.cancel()
    finish_all(worker)

    assert [c.results for c in (running, cancelled, behind)] == [[1], [], ["sequence_expired"]]


def test_cancelling_a_running_request_ends_a_sequence_that_has_state(gateway):
    (worker,) = load(gateway)
    send(gateway, 1, 1, START).cancel()
    finish_all(worker)

    assert "one of its requests was cancelled" in send(gateway, 1, 1).error.message
    again = send(gateway, 1, 1, START)
    finish_all(worker)
    assert again.results == [1]


def test_a_sequence_without_state_outlives_the_cancellation_of_a_running_request(gateway):
    (worker,) = load(gateway, "")
    running, behind = send(gateway, 1, 1, START), send(gateway, 1, 2)

    running.cancel()
    worker.finish()
    worker.finish()

    assert behind.results == [20]


def test_cancelling_an_ensemble_ends_all_the_calls_that_its_sequence_holds(gateway):
    load(gateway)
    fan = gateway.script("fan", decoupled=True)
    steps = step("fan", {"IN": "IN"}, {"OUT": "one"}), step("m", {"IN": "one"}, {"OUT": "OUT"})
    gateway.assemble(ensemble("streamed", NUMBERS, *steps))
    caller = gateway.send("streamed", 1, sequence_id=1, flags=START)
    for value in range(4):
        fan.running[0].send(OUT=value)
    gateway.loop.run_ready()
    assert gateway.model("m").open_calls == 4

    caller.cancel()

    assert caller.responses == []
    assert not any(model.open_calls for model in gateway.registry.models())


def test_a_lost_instance_takes_its_own_sequences_with_it_and_no_others(gateway):
    first, second = load(gateway, instances=2)
    running, queued = send(gateway, 1, 1, START), send(gateway, 1, 1)
    send(gateway, 2, 5, START)
    first.begin()

    first.crash()
    survivor = send(gateway, 2, 1)
    finish_all(second)

    assert (running.results, queued.results) == (["worker_crashed"], ["sequence_expired"])
    assert "the worker that held its state was lost" in send(gateway, 1, 1).error.message
    assert survivor.results == [6]


def test_a_first_request_that_was_not_begun_runs_on_the_new_worker(gateway):
    (worker,) = load(gateway)
    callers = [send(gateway, 1, 1, START), send(gateway, 1, 2)]

    worker.crash()
    finish_all(gateway.processes["m"][-1])

    assert [caller.results for caller in callers] == [[1], [3]]


@pytest.mark.parametrize("strategy", ["direct {}", "oldest { max_candidate_sequences: 2 }"])
def test_a_model_restarts_after_a_crash_that_follows_a_cancellation(gateway, strategy):
    (worker,) = load(gateway, strategy)
    send(gateway, 1, 1, START)
    worker.finish()
    sent = send(gateway, 1, 2)
    send(gateway, 1, 3).cancel()

    worker.crash()
    later = send(gateway, 2, 4, START)
    gateway.processes["m"][-1].finish()

    assert (sent.results, later.results) == (["sequence_expired"], [40])
    assert "worker_crashed" in gateway.codes()


def test_new_sequences_avoid_an_instance_that_cannot_be_restarted(gateway):
    first, second = load(gateway, instances=2)
    gateway.load_errors["m"] = LOAD_FAILED("it cannot load", "")
    first.crash()

    callers = [send(gateway, id, id, START | END) for id in (2, 3)]
    finish_all(second)

    assert [caller.results for caller in callers] == [[2], [3]]


def test_a_rescheduled_request_runs_again_without_start_and_then_frees_its_slot(gateway):
    (worker,) = load(gateway, ITERATIVE, config=DECOUPLED)
    caller, _ = gateway.send("m", 1), gateway.send("m", 2)

    (first,) = worker.finish(None, reschedule=True)
    worker.respond(first, {"OUT": 7})
    (second,) = worker.finish()

    assert (second.call, first.options.flags, second.options.flags) == (first.call, START, 0)
    assert (caller.results, worker.inputs()) == ([7, 10], [[2]])


def test_a_cancelled_request_is_not_rescheduled(gateway):
    (worker,) = load(gateway, ITERATIVE, config=DECOUPLED)
    caller, _ = gateway.send("m", 1), gateway.send("m", 2)

    caller.cancel()
    worker.finish(None, reschedule=True)

    assert worker.inputs() == [[2]]


@pytest.mark.parametrize("is_sent_again", [True, False])
def test_a_rescheduled_request_counts_as_begun_when_its_worker_dies(gateway, is_sent_again):
    (worker,) = load(gateway, ITERATIVE, config=DECOUPLED)
    caller = gateway.send("m", 1, account=(account := FakeAccount()))
    account.is_blocked = not is_sent_again
    worker.finish(None, reschedule=True)
    assert bool(worker.batches) == is_sent_again

    worker.crash()
    account.unblock()
    gateway.loop.run_ready()

    assert (caller.results, gateway.processes["m"][-1].inputs()) == (["worker_crashed"], [])


def test_rescheduling_fails_the_request_unless_sequences_are_iterative(gateway):
    (worker,) = gateway.load("m", DECOUPLED)
    caller = gateway.send("m", 1)

    (request,) = worker.finish(None, reschedule=True)

    assert (caller.results, worker.cancelled()) == (["reschedule_refused"], [request.call])
