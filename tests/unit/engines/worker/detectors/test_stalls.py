"""Silence is a stall, unless the batch waits for something that is not its model's fault."""

import pytest

from clearspan_engines.protocol.frames import Options, Response
from clearspan_engines.worker.detectors.stalls import StallDetector


@pytest.fixture
def stalls_after(worker, clock):
    detector = StallDetector(worker.state, worker.reporter, worker.stacks)

    def stalls_after(seconds):
        detector.tick(clock.advance(seconds))
        return len(worker.reported())

    return stalls_after


def test_a_stall_is_reported_once_and_again_only_after_progress(worker, stalls_after):
    (call,) = worker.execute(1)
    assert [stalls_after(4), stalls_after(2), stalls_after(60)] == [0, 1, 1]

    worker.send(call)

    assert [stalls_after(4), stalls_after(2)] == [1, 2]
    assert "no progress for 6.0 s" in worker.reported()[0].message


def test_waiting_for_a_slow_reader_is_no_stall(worker, stalls_after):
    worker.execute(1)
    worker.executor.pause(1, True)

    assert stalls_after(60) == 0


def test_waiting_for_another_model_is_no_stall_until_it_has_answered(worker, stalls_after):
    worker.execute(1)
    how = {"streaming": False, "blocking": True, "parent": None}
    bls_call = worker.bls.invoke("other", "", [], [], Options(), **how)
    assert stalls_after(60) == 0

    worker.bls.deliver(Response(bls_call.id, []))

    assert [stalls_after(4), stalls_after(2)] == [0, 1]


def test_an_idle_batch_may_be_queued_behind_one_that_makes_progress(worker, stalls_after):
    (busy,), _ = worker.execute(1), worker.execute(2)

    for _ in range(5):
        worker.send(busy)
        assert stalls_after(4) == 0


def test_a_load_that_stays_on_one_line_is_reported_until_it_moves_on(worker, stalls_after):
    worker.state.loading = True

    assert [stalls_after(0), stalls_after(6), stalls_after(1), stalls_after(1)] == [0, 1, 1, 2]
    assert "it is still loading" in worker.reported()[0].message


def test_a_call_in_the_models_own_queue_stalls_only_when_nothing_is_sent(
    worker, clock, stalls_after
):
    (waiting,), (busy,) = worker.execute(1), worker.execute(2)
    waiting.batch.executing = True  # Its own code still runs, so it is not merely idle.
    worker.responder.mark_enqueued(waiting, clock.now_ns)
    for _ in range(5):
        worker.send(busy)
        assert stalls_after(4) == 0
    worker.send(busy, final=True)

    assert [stalls_after(4), stalls_after(2)] == [0, 1]
