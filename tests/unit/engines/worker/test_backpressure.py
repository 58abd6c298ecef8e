"""A sender waits for a slow reader only where that holds up no other request."""

import asyncio
import threading

import pytest

from clearspan_engines.worker import backpressure
from harness.fake_worker import FakeWorker


@pytest.fixture
def worker():
    return FakeWorker(max_stream_buffer_bytes=2000)


@pytest.fixture
def waits(monkeypatch):
    """The lengths of the waits, each of which times out at once."""
    waits = []
    monkeypatch.setattr(backpressure.Backpressure, "_wait", lambda _, __, secs: waits.append(secs))
    return waits


def paused_call(worker):
    (call,) = worker.execute(1)
    worker.executor.pause(1, True)
    return call


def test_an_event_loop_never_waits_and_its_request_fails_at_the_limit(worker, waits):
    call = paused_call(worker)

    async def stream():
        while not call.cancelled:
            worker.send(call, 100)

    asyncio.run(stream())

    assert waits == [] and call.response_count == 4
    assert worker.errors() == {1: "reader_too_slow"}


def test_the_thread_of_execute_waits_once_for_each_pause(worker, waits):
    call = paused_call(worker)
    for _ in range(2):
        for _ in range(3):
            worker.send(call, 100)
        worker.executor.pause(1, False)
        worker.executor.pause(1, True)

    assert waits == [2.0, 2.0] and worker.errors() == {}


@pytest.mark.parametrize("release", ["resume", "cancel"])
def test_a_thread_of_the_requests_own_waits_until_it_is_released(worker, release):
    call = paused_call(worker)
    future = worker.ledger.open("thread", "produce", None, call)

    def produce():
        worker.ledger.start(future)
        worker.send(call, 1000)

    thread = threading.Thread(target=produce, daemon=True)
    thread.start()
    thread.join(0.05)
    assert thread.is_alive()

    worker.executor.pause(1, False) if release == "resume" else worker.executor.cancel(1)
    thread.join(5)

    assert not thread.is_alive() and worker.errors() == {}
