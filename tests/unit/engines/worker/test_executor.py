"""Batches, and the cancellations and pauses that overtake their requests."""

import pytest

from clearspan_engines.protocol.frames import Executed


def test_a_request_that_was_cancelled_in_the_socket_never_reaches_the_engine(worker):
    worker.executor.cancel(2)

    assert [call.id for call in worker.execute(1, 2, 3)] == [1, 3]
    assert [(each.call, each.final) for each in worker.responses()] == [(2, True)]


def test_frames_about_a_call_that_has_ended_leave_nothing_behind(worker):
    worker.send(*worker.execute(1), final=True)

    worker.executor.cancel(1)
    worker.executor.pause(1, True)

    assert not worker.executor._cancelled_early and not worker.executor._paused_early


def test_a_request_arrives_paused_unless_it_was_resumed_meanwhile(worker):
    for id, paused in [(1, True), (2, True), (2, False)]:
        worker.executor.pause(id, paused)

    assert [call.paused for call in worker.execute(1, 2)] == [True, False]


@pytest.mark.parametrize("error", [ValueError("bad"), SystemExit(3)])
def test_an_exception_fails_only_the_calls_that_are_still_open(worker, error):
    def engine(calls):
        worker.send(calls[0], final=True)
        raise error

    worker.execute(1, 2, engine=engine)

    assert worker.errors() == {2: "execute_raised"}
    assert len(worker.sent(Executed)) == 1 and worker.state.executing is None


def test_a_rescheduled_call_moves_to_its_next_batch_and_ends_when_cancelled(worker):
    def reschedule(calls):
        calls[0].rescheduled = True

    (first,) = worker.execute(1, engine=reschedule)
    old_batch = first.batch
    assert worker.execute(1, engine=reschedule) == [first] and not old_batch.calls

    worker.executor.cancel(1)

    assert [frame.rescheduled for frame in worker.sent(Executed)] == [[1], [1]]
    assert first.ended and worker.errors() == {}
