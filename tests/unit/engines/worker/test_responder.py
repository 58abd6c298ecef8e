"""Each call ends exactly once, whatever its model sends."""

import numpy as np
import pytest

from clearspan_engines.protocol import frames
from clearspan_engines.worker.responder import SendRefused
from clearspan_engines.worker.state import NamedArray
from harness.fake_worker import FakeWorker


@pytest.fixture
def unary():
    return FakeWorker(decoupled=False, max_response_bytes=100)


def test_a_returned_response_is_a_copy_and_leaves_with_the_end_of_its_batch(unary):
    array = np.int32([7])

    def engine(calls):
        unary.responder.answer(calls[0], [NamedArray("OUT", array)])
        array[0] = 0

    unary.execute(1, engine=engine)

    (executed,) = unary.link.frames
    assert executed.responses[0].outputs[0].data == np.int32([7]).tobytes()
    assert not unary.state.calls


def test_a_stream_that_begins_during_execute_is_announced_first(worker):
    worker.execute(1, engine=lambda calls: (worker.send(*calls), worker.send(*calls))[0])

    kinds = [type(frame) for frame in worker.link.frames]
    assert kinds == [frames.Begun, frames.Response, frames.Response, frames.Executed]


def test_a_model_that_is_not_decoupled_gives_one_reply_for_a_response_and_final(unary):
    (call,) = unary.execute(1)
    unary.send(call)
    assert unary.responses() == []

    unary.send(call, None, final=True)

    assert [(bool(each.outputs), each.final) for each in unary.responses()] == [(True, True)]


def test_it_may_not_send_two_responses(unary):
    (call,) = unary.execute(1)
    unary.send(call)

    with pytest.raises(SendRefused):
        unary.send(call)

    assert unary.errors() == {1: "too_many_responses"}


def test_it_may_not_send_none(unary):
    unary.send(*unary.execute(1), None, final=True)

    assert unary.errors() == {1: "no_response"}


def test_a_send_after_final_is_reported_and_reaches_no_client(worker):
    (call,) = worker.execute(1)
    worker.send(call, final=True)

    with pytest.raises(SendRefused):
        worker.send(call)

    assert len(worker.responses()) == 1
    assert [finding.code for finding in worker.reported()] == ["send_after_final"]


def test_a_refused_response_ends_the_call_once_and_looks_like_a_cancellation(unary):
    (call,) = unary.execute(1)
    with pytest.raises(SendRefused):
        unary.send(call, 1000)

    unary.send(call, None, final=True)

    assert call.cancelled
    assert [each.error.code for each in unary.responses()] == ["response_too_large"]


def test_a_cancelled_stream_sends_only_its_end(worker):
    (call,) = worker.execute(1)
    worker.executor.cancel(1)

    worker.send(call)
    worker.send(call, None, final=True)

    assert [(each.outputs, each.final) for each in worker.responses()] == [(None, True)]
