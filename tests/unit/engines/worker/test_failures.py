"""A request that can never be answered is ended, and one that still can is left alone."""

from contextvars import copy_context

from clearspan_engines.worker.instrument.failures import CallHolder
from clearspan_engines.worker.state import current_batch
from harness.fake_worker import FakeWorker


class Sender(CallHolder):
    def __init__(self, worker, call):
        self.call = call
        worker.failures.watch_sender(call, self, ("/m/1/model.py", 7))

    def held_call(self):
        return self.call


def start(worker, batch, kind="task"):
    context = copy_context()
    context.run(current_batch.set, batch)
    return context.run(worker.ledger.open, kind, "work", None)


def crash(sender):
    raise KeyError("lost")


def die(worker, future, sender, **how):
    try:
        crash(sender)
    except KeyError as error:
        return worker.failures.add(future, error, **how)


def test_a_task_that_dies_holding_the_sender_fails_its_request_alone(worker):
    first, second = worker.execute(1, 2)
    senders = Sender(worker, first), Sender(worker, second)
    other_work = start(worker, worker.execute(3)[0].batch)

    die(worker, start(worker, first.batch), senders[0], unhandled=True)
    worker.run_deferred()

    assert worker.errors() == {1: "future_failed"}
    assert "KeyError: 'lost'" in worker.responses()[0].error.message
    assert other_work.state == "created" and not second.ended


def test_the_request_lives_while_other_code_of_its_batch_may_answer(worker):
    (call,) = worker.execute(1)
    sender, sibling = Sender(worker, call), start(worker, call.batch)
    die(worker, start(worker, call.batch), sender, unhandled=True)
    worker.run_deferred()
    assert not call.ended

    worker.ledger.close(sibling, "done")
    worker.failures.review()

    assert worker.errors() == {1: "future_failed"}


def test_a_failure_that_the_model_handles_is_no_fault(worker, clock):
    (call,) = worker.execute(1)
    sender, parent = Sender(worker, call), start(worker, call.batch)
    die(worker, start(worker, call.batch), sender)

    worker.send(call, final=True)
    worker.ledger.close(parent, "done")
    clock.advance(10)
    worker.run_deferred()

    assert worker.errors() == {} and worker.reported() == []


def test_the_model_has_a_second_to_read_the_failure_of_a_job(worker, clock):
    (call,) = worker.execute(1)
    sender = Sender(worker, call)
    start(worker, None, "thread")
    die(worker, start(worker, call.batch, "job"), sender).unread = True
    worker.run_deferred()
    assert not call.ended

    clock.advance(1.1)
    worker.failures.review()

    assert worker.errors() == {1: "future_failed"}


def test_a_dead_consumer_also_loses_the_requests_that_come_later(worker):
    (first,) = worker.execute(1)
    senders = [Sender(worker, first)]
    die(worker, start(worker, None), senders[0], unhandled=True)
    worker.run_deferred()

    senders.append(Sender(worker, *worker.execute(2)))
    worker.failures.review()

    assert worker.errors() == {1: "future_failed", 2: "future_failed"}


def test_a_dropped_sender_ends_its_stream_at_the_line_that_took_it(worker):
    (call,) = worker.execute(1)
    sender = Sender(worker, call)
    worker.send(call)

    del sender
    assert not call.ended  # A finalizer leaves the work to the watchdog.
    worker.run_deferred()

    error = worker.responses()[-1].error
    assert error.code == "sender_dropped" and error.context["responses"] == 1
    assert error.context["where"] == "m/1/model.py:7"


def test_dropping_the_sender_of_a_cancelled_request_is_no_fault(worker):
    Sender(worker, *worker.execute(1))
    worker.executor.cancel(1)

    worker.run_deferred()

    assert [(each.final, each.error) for each in worker.responses()] == [(True, None)]


def test_a_whole_answer_that_lacks_only_final_is_delivered_with_a_warning():
    worker = FakeWorker(decoupled=False)
    (call,) = worker.execute(1)
    Sender(worker, call)
    worker.send(call)

    worker.run_deferred()

    (response,) = worker.responses()
    assert response.outputs and response.final
    assert [(w.code, w.severity) for w in response.warnings] == [("sender_dropped", "warning")]
