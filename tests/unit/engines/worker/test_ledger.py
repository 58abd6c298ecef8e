"""Every future is entered once and closed once, and shows in the traces of its requests."""

from contextvars import copy_context

from clearspan_engines.protocol.frames import Noted
from clearspan_engines.worker.state import current_batch


def states(worker):
    return [(frame.calls, frame.event.attributes["state"]) for frame in worker.sent(Noted)]


def open_for(worker, batch, kind="task"):
    context = copy_context()
    context.run(current_batch.set, batch)
    return context.run(worker.ledger.open, kind, "work", None)


def test_a_future_shows_in_the_trace_of_each_member_of_its_batch(worker):
    batch = worker.execute(1, 2)[0].batch
    future = open_for(worker, batch)
    worker.ledger.start(future)
    assert not batch.is_idle()

    worker.ledger.close(future, "done")

    assert states(worker) == [((1, 2), "created"), ((1, 2), "running"), ((1, 2), "done")]
    assert batch.is_idle() and not worker.ledger.live


def test_only_the_first_close_counts_and_a_closed_future_never_starts(worker):
    future = open_for(worker, worker.execute(1)[0].batch)

    worker.ledger.close(future, "failed")
    worker.ledger.close(future, "done")
    worker.ledger.start(future)

    assert states(worker) == [((1,), "created"), ((1,), "failed")]


def test_a_bls_call_runs_no_code_so_its_batch_is_idle(worker):
    batch = worker.execute(1)[0].batch

    open_for(worker, batch, "call")

    assert batch.is_idle() and not worker.ledger.live


def test_past_the_limit_only_futures_that_end_badly_are_shown(worker):
    batch = worker.execute(1)[0].batch
    *_, fine, broken = [open_for(worker, batch) for _ in range(66)]

    worker.ledger.close(fine, "done")
    worker.ledger.close(broken, "failed")

    assert [state for _, state in states(worker)] == ["created"] * 64 + ["failed"]


def test_code_that_outlives_its_batch_works_for_the_instance(worker, clock):
    (call,) = worker.execute(1)
    worker.send(call, final=True)
    clock.advance(2)

    future = open_for(worker, call.batch)

    assert future.batch is None and future.id in worker.ledger.live
    assert states(worker) == []
