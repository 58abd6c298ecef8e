"""When a worker dies, each caller learns what became of its own call, and the model comes back."""

import pytest

from clearspan.batching.dynamic import DynamicBatcher
from clearspan.metrics.custom import CustomMetrics
from clearspan.models.local import LocalModel
from clearspan_engines.findings.catalogue.workers import LOAD_FAILED
from clearspan_engines.protocol.frames import SEQUENCE_START
from harness import DECOUPLED, NUMBERS, ensemble, step

CANNOT_LOAD = LOAD_FAILED("its weights are gone", "")


def newest(gateway):
    return gateway.processes["m"][-1]


def restart_waits(gateway):
    return [fields["restart_in_s"] for event, fields in gateway.logged if event == "worker_lost"]


def test_a_begun_call_fails_and_those_sent_ahead_run_again_before_the_queued(gateway):
    (worker,) = gateway.load("m")
    callers = [gateway.send("m", value) for value in range(5)]
    worker.finish(secs=0.002)
    assert worker.inputs() == [[1], [2], [3]]
    worker.begin()

    worker.crash()
    order = [newest(gateway).finish()[0].inputs[0].data[0] for _ in range(3)]

    assert order == [2, 3, 4]
    assert [caller.results for caller in callers] == [[0], ["worker_crashed"], [20], [30], [40]]
    assert callers[1].error.context["signal"] == "SIGSEGV"


def test_an_unbegun_call_runs_again_only_once(gateway):
    gateway.load("m")
    caller = gateway.send("m", 1)

    newest(gateway).crash()
    assert (caller.results, newest(gateway).inputs()) == ([], [[1]])
    newest(gateway).crash()
    assert caller.results == ["worker_crashed"]


def test_a_bystanders_call_runs_again_each_time_even_if_it_had_begun(gateway):
    (culprit,) = gateway.load("other")
    gateway.load("m")
    caller = gateway.send("m", 1)

    for _ in range(2):
        newest(gateway).begin()
        newest(gateway).crash_beside(culprit)
        gateway.loop.advance(1)
    newest(gateway).finish()

    assert (caller.results, gateway.codes()) == ([10], [])


def test_a_restart_that_another_instance_cuts_short_is_not_a_failure(gateway, monkeypatch):
    (culprit,) = gateway.load("other")
    (worker,) = gateway.load("m")
    with monkeypatch.context() as patch:
        patch.setattr(type(worker), "send", lambda *_: None)  # The replacement is slow to load.
        worker.crash_beside(culprit)
    waiting = gateway.send("m", 1)

    newest(gateway).crash_beside(culprit)

    assert (waiting.results, gateway.codes()) == ([], [])
    newest(gateway).finish()
    assert waiting.results == [10]


def test_a_bystanders_sequence_step_is_never_run_twice(gateway):
    (culprit,) = gateway.load("other")
    (worker,) = gateway.load("m", "sequence_batching {}")
    caller = gateway.send("m", 1, sequence_id=1, flags=SEQUENCE_START)
    worker.begin()

    worker.crash_beside(culprit)

    assert (caller.results, newest(gateway).inputs()) == (["worker_crashed"], [])
    assert "was lost with `other_0_0`" in caller.error.message


def test_an_unbegun_call_goes_to_a_surviving_instance_and_keeps_its_pause(gateway):
    first, second = gateway.load("m", DECOUPLED, instances=2)
    gateway.load_errors["m"] = CANNOT_LOAD
    gateway.send("m", 1).pause()

    first.crash()

    assert (second.inputs(), second.pauses()) == ([[1]], [(second.begin()[0].call, True)])


def test_a_call_that_waits_to_run_again_can_be_cancelled(gateway):
    first, second = gateway.load("m", instances=2)
    gateway.load_errors["m"] = CANNOT_LOAD
    requeued, _ = gateway.send("m", 1), gateway.send("m", 2)
    first.crash()

    requeued.cancel()
    second.finish()

    assert (second.inputs(), gateway.model("m").open_calls) == ([], 0)


def test_a_stream_that_outlived_its_batch_ends_with_the_crash(gateway):
    (worker,) = gateway.load("m", DECOUPLED)
    caller = gateway.send("m", 1)
    worker.respond(worker.finish(None)[0], {"OUT": 5})

    worker.crash()

    assert caller.results == [5, "worker_crashed"] and caller.is_done


def test_a_crash_that_fails_no_request_is_still_reported(gateway):
    (worker,) = gateway.load("m")

    worker.crash()

    assert gateway.codes() == ["worker_crashed"] and gateway.model("m").is_up()


def test_one_crash_gives_each_caller_of_the_batch_its_own_call_path(gateway):
    batches = "max_batch_size: 3 dynamic_batching { max_queue_delay_microseconds: 1000000 }"
    (worker,) = gateway.load("m", batches)
    for name in ("north", "south"):
        only_step = step("m", {"IN": "IN"}, {"OUT": "OUT"})
        gateway.assemble(ensemble(name, NUMBERS + "max_batch_size: 1", only_step))
    callers = [gateway.send(name, 1) for name in ("north", "south", "m")]
    assert len(worker.begin()) == 3

    worker.crash()

    paths = [list(caller.error.context.get("call_path", ())) for caller in callers]
    assert paths == [["north", "m"], ["south", "m"], []]
    assert all(caller.record.findings == [caller.error] for caller in callers)


def test_the_wait_doubles_in_a_crash_loop_up_to_ten_seconds(gateway):
    gateway.load("m")
    for wait_secs in (0, 0.25, 0.5, 1, 2, 4, 8, 10, 10):
        newest(gateway).crash()
        if wait_secs:
            gateway.loop.advance(wait_secs - 0.001)
            assert not gateway.model("m").is_up()
            gateway.loop.advance(0.001)
        assert gateway.model("m").is_up() and restart_waits(gateway)[-1] == wait_secs


@pytest.mark.parametrize(("calls", "secs"), [(130, 0), (0, 31)])
def test_the_wait_ends_once_a_worker_has_served_or_lasted(gateway, calls, secs):
    gateway.load("m")
    newest(gateway).crash()
    for _ in range(calls):
        gateway.send("m", 1)
        newest(gateway).finish()
    gateway.loop.advance(secs)

    newest(gateway).crash()

    assert restart_waits(gateway) == [0, 0]


def test_while_restarts_fail_calls_are_refused_with_the_cause_and_the_tries_go_on(gateway):
    (worker,) = gateway.load("m")
    waiting = gateway.send("m", 1)
    gateway.load_errors["m"] = CANNOT_LOAD

    worker.crash()
    for caller in (waiting, gateway.send("m", 2)):
        assert caller.results == ["model_unavailable"]
        assert "its weights are gone" in caller.error.message

    del gateway.load_errors["m"]
    gateway.loop.advance(0.25)
    later = gateway.send("m", 3)
    newest(gateway).finish()
    assert later.results == [30]


def test_unloading_during_the_wait_starts_no_worker(gateway):
    gateway.load("m")
    newest(gateway).crash()
    newest(gateway).crash()

    gateway.unload("m")
    gateway.loop.advance(60)

    assert len(gateway.processes["m"]) == 2


@pytest.mark.parametrize("is_wanted", [True, False])
def test_a_silent_worker_is_replaced_only_if_its_caller_has_left(gateway, is_wanted):
    (worker,) = gateway.load("m")
    stuck, behind = gateway.send("m", 1), gateway.send("m", 2)
    worker.begin()
    if not is_wanted:
        stuck.cancel()

    gateway.loop.advance(gateway.settings.abandon_secs + 5)

    assert gateway.codes() == ([] if is_wanted else ["worker_hung"])
    assert (newest(gateway).inputs(), behind.results) == ([[1 if is_wanted else 2]], [])


@pytest.mark.parametrize(
    ("owner", "method"),
    [(DynamicBatcher, "put_back"), (LocalModel, "instance_lost"), (CustomMetrics, "release")],
)
def test_a_bug_in_the_clean_up_is_reported_and_stops_neither_answers_nor_the_restart(
    gateway, monkeypatch, owner, method
):
    (worker,) = gateway.load("m", "max_batch_size: 1 dynamic_batching {}")
    sent = gateway.send("m", 1)

    with monkeypatch.context() as patch:
        patch.setattr(owner, method, lambda *_: 1 / 0)
        worker.crash()
    later = gateway.send("m", 2)
    while newest(gateway).batches:
        newest(gateway).finish()

    assert sent.is_done and later.results == [20]
    assert "ZeroDivisionError" in gateway.take_bugs()[0]
