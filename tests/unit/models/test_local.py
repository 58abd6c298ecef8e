"""How a local model feeds its instances: sending ahead, batching, cancelling and pausing."""

import weakref

import pytest

from clearspan.workers.instance import MAX_BATCHES_AHEAD
from clearspan_engines.findings.catalogue.lifecycles import MODEL_ERROR
from clearspan_engines.findings.catalogue.tensors import OUTPUT_UNDECLARED
from harness import DECOUPLED
from harness.memory_gateway import FakeAccount

DELAYED = "max_batch_size: 3 dynamic_batching { max_queue_delay_microseconds: 10000 }"
IN_ORDER = "max_batch_size: 1 dynamic_batching { preserve_ordering: true }"


def load_timed(gateway, secs, config="", **options):
    """Load a model `m`, and run one batch, from which the gateway learns how long they take."""
    workers = gateway.load("m", config, **options)
    for value in range(len(workers)):
        gateway.send("m", value)
    for worker in workers:
        worker.finish(secs=secs)
    return workers


def send_all(gateway, *values):
    callers = [gateway.submit("m", value) for value in values]
    gateway.loop.run_ready()
    return callers


def test_nothing_is_sent_ahead_until_a_batch_has_been_timed(gateway):
    (worker,) = gateway.load("m")
    callers = send_all(gateway, 1, 2, 3)
    assert worker.inputs() == [[1]]

    worker.finish()

    assert worker.inputs() == [[2], [3]]
    assert [caller.results for caller in callers] == [[10], [], []]


@pytest.mark.parametrize(("secs", "sent"), [(1e-6, MAX_BATCHES_AHEAD), (0.001, 6), (0.1, 1)])
def test_a_worker_is_sent_about_5_ms_of_work_ahead_in_order_of_arrival(gateway, secs, sent):
    (worker,) = load_timed(gateway, secs)

    send_all(gateway, *range(100))
    worker.begin()

    assert worker.inputs() == [[value] for value in range(sent)]
    assert gateway.model("m").pending_count() == 99


def test_with_several_instances_a_call_waits_for_whichever_is_free_first(gateway):
    first, second = load_timed(gateway, 0.001, instances=2)
    send_all(gateway, 1, 2, 3)
    assert (first.inputs(), second.inputs()) == ([[1]], [[2]])

    second.finish()

    assert (first.inputs(), second.inputs()) == ([[1]], [[3]])


def test_only_a_full_batch_is_sent_ahead_since_a_later_call_could_join_another(gateway):
    (worker,) = load_timed(gateway, 0.001, "max_batch_size: 2 dynamic_batching {}")

    send_all(gateway, 1, 2, 3, 4, 5)

    assert worker.inputs() == [[1, 2], [3, 4]]


def test_a_cancelled_call_leaves_the_queue_and_never_reaches_the_worker(gateway):
    (worker,) = gateway.load("m")
    _, queued, _ = send_all(gateway, 1, 2, 3)

    queued.cancel()
    worker.finish()

    assert (worker.inputs(), worker.cancelled(), queued.responses) == ([[3]], [], [])
    assert gateway.model("m").statistics.failures == {"CANCELED": 1}


def test_the_worker_is_told_of_a_cancelled_call_and_its_answer_is_dropped(gateway):
    (worker,) = gateway.load("m")
    caller = gateway.send("m", 1)

    caller.cancel()
    assert gateway.model("m").open_calls == 0
    (request,) = worker.finish()

    assert (worker.cancelled(), caller.responses) == ([request.call], [])


def test_a_cancelled_calls_trace_shows_it_as_begun_only_if_it_was(gateway):
    (worker,) = load_timed(gateway, 0.001)
    begun, ahead = send_all(gateway, 1, 2)
    worker.begin()

    begun.cancel()
    ahead.cancel()
    worker.finish()
    worker.finish()

    assert begun.step.begun_ns and not ahead.step.begun_ns


@pytest.mark.parametrize(("code", "is_reported"), [(OUTPUT_UNDECLARED, True), (MODEL_ERROR, False)])
def test_after_a_cancellation_a_fault_is_reported_but_a_models_own_error_is_not(
    gateway, code, is_reported
):
    (worker,) = gateway.load("m")
    gateway.send("m", 1).cancel()

    worker.finish(lambda _: code("it went wrong", ""))

    assert (code.name in gateway.codes()) == is_reported


def test_a_pause_after_sending_goes_to_the_worker_once(gateway):
    (worker,) = gateway.load("m", DECOUPLED)
    caller = gateway.send("m", 1)
    (request,) = worker.finish(None)

    for paused in (True, True, False):
        caller.pause(paused)

    assert worker.pauses() == [(request.call, True), (request.call, False)]


def test_a_pause_before_sending_goes_with_the_call_unless_it_has_ended_by_then(gateway):
    (worker,) = gateway.load("m", DECOUPLED)
    _, paused, resumed = send_all(gateway, 1, 2, 3)
    paused.pause()
    resumed.pause()
    resumed.pause(False)
    assert worker.pauses() == []

    worker.finish(None)

    assert worker.inputs() == [[2], [3]]
    assert worker.pauses() == [(worker.begin()[0].call, True)]


def test_streams_stay_open_after_execute_and_each_gets_its_own_responses(gateway):
    (worker,) = gateway.load("m", DECOUPLED)
    callers = send_all(gateway, 1, 2)
    first, second = worker.finish(None) + worker.finish(None)

    worker.respond(second, {"OUT": 20})
    worker.respond(first, {"OUT": 10})
    worker.respond(second, {"OUT": 21}, final=True)
    worker.respond(second, {"OUT": 22})

    assert [(c.results, c.is_done) for c in callers] == [([10], False), ([20, 21], True)]


def test_a_call_under_backpressure_is_passed_over_until_its_client_reads(gateway):
    (worker,) = load_timed(gateway, 0.001)
    gateway.send("m", 1, account=(account := FakeAccount(is_blocked=True)))
    gateway.send("m", 2)
    assert worker.inputs() == [[2]]

    account.unblock()
    gateway.loop.run_ready()

    assert worker.inputs() == [[2], [1]]


@pytest.mark.parametrize("event", ["answer", "cancellation", "crash"])
def test_with_preserve_ordering_an_answer_is_held_until_the_call_before_it_ends(gateway, event):
    first, second = gateway.load("m", IN_ORDER, instances=2)
    slow, quick = send_all(gateway, 1, 2)
    first.begin()
    second.finish()
    assert quick.results == []

    {"answer": first.finish, "cancellation": slow.cancel, "crash": first.crash}[event]()

    assert quick.results == [20]


def test_without_preserve_ordering_an_answer_may_overtake(gateway):
    _, second = gateway.load("m", "max_batch_size: 1 dynamic_batching {}", instances=2)
    slow, quick = send_all(gateway, 1, 2)

    second.finish()

    assert (slow.results, quick.results) == ([], [20])


def test_a_batch_leaves_when_its_oldest_call_has_waited_the_delay(gateway):
    (worker,) = gateway.load("m", DELAYED)
    early = gateway.send("m", 1)
    gateway.loop.advance(0.009)
    late = gateway.send("m", 2)
    gateway.loop.advance(0.000999)
    assert worker.inputs() == []

    gateway.loop.advance(0.000001)

    assert (worker.inputs(), early.step.batch.reason) == ([[1, 2]], "delay_elapsed")
    assert (early.step.batching_ns, late.step.batching_ns) == (10_000_000, 1_000_000)


def test_a_full_batch_does_not_wait_and_its_timer_does_not_hurry_the_next(gateway):
    (worker,) = gateway.load("m", DELAYED)
    gateway.send("m", 1)
    send_all(gateway, 2, 3)
    assert worker.inputs() == [[1, 2, 3]]
    worker.finish(secs=0.005)

    gateway.send("m", 4)
    gateway.loop.advance(0.009)
    assert worker.inputs() == []
    gateway.loop.advance(0.001)
    assert worker.inputs() == [[4]]


def test_each_queued_call_times_out_at_its_own_time_and_a_running_one_never(gateway):
    policy = "default_timeout_microseconds: 5000000 allow_timeout_override: true"
    gateway.load("m", f"max_batch_size: 1 dynamic_batching {{ default_queue_policy {{{policy}}} }}")
    callers = [gateway.send("m", 1, timeout_us=us) for us in (0, 0, 1_000_000)]

    gateway.loop.advance(1)
    assert [caller.results for caller in callers] == [[], [], ["queue_timeout"]]
    gateway.loop.advance(4)
    assert [caller.results for caller in callers] == [[], ["queue_timeout"], ["queue_timeout"]]


def test_a_full_queue_refuses_a_call_at_once_and_counts_it_as_rejected(gateway):
    policy = "default_queue_policy { max_queue_size: 1 }"
    gateway.load("m", f"max_batch_size: 1 dynamic_batching {{ {policy} }}")

    assert [gateway.send("m", 1).results for _ in range(3)] == [[], [], ["queue_full"]]
    assert gateway.model("m").statistics.failures == {"REJECTED": 1}


def test_a_request_that_cannot_be_encoded_fails_alone(gateway):
    (worker,) = gateway.load("m", DELAYED)
    callers = [gateway.send("m", 1, parameters={"size": size}) for size in (1, 2**70, 1)]

    worker.finish()

    assert [caller.results for caller in callers] == [[10], ["value_unencodable"], [10]]


def test_a_bug_in_one_receiver_does_not_cost_the_rest_of_the_batch_their_answers(gateway):
    (worker,) = gateway.load("m", DELAYED)
    faulty, *others = send_all(gateway, 1, 2, 3)
    faulty.on_response = lambda _: 1 / 0

    worker.finish()

    assert [caller.results for caller in others] == [[20], [30]]
    assert "ZeroDivisionError" in gateway.take_bugs()[0]


def test_unloading_answers_the_calls_that_are_left_and_starts_no_new_worker(gateway):
    (worker,) = gateway.load("m")
    callers = send_all(gateway, 1, 2)

    gateway.unload("m")

    assert [caller.results for caller in callers] == [["model_unavailable"]] * 2
    assert worker.exited.is_set() and gateway.processes["m"] == [worker]


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("config", ["", IN_ORDER])
@pytest.mark.parametrize("outcome", ["answers", "cancellations", "crash"])
def test_no_call_is_kept_alive_once_the_worker_is_through_with_it(gateway, config, outcome):
    class Watched(dict):
        """Parameters that can be weakly referenced, which a call itself cannot."""

    (worker,) = gateway.load("m", config)
    reference = weakref.ref(parameters := Watched(p=1))
    callers = [gateway.send("m", value, parameters=parameters) for value in (1, 2)]
    del parameters
    worker.begin()
    assert reference() is not None

    if outcome == "crash":
        worker.crash()
    for caller in callers[::-1] if outcome == "cancellations" else ():
        caller.cancel()
    while (worker := gateway.processes["m"][-1]).batches:
        worker.finish()
    for caller in callers:
        caller.end()

    assert reference() is None
