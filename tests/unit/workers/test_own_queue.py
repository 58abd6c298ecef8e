"""A wait in the model's own queue is queue time, in whichever order the frames come."""

import pytest

from clearspan.tracing.stage_times import stage_times
from clearspan_engines.findings.catalogue.lifecycles import MODEL_ERROR
from clearspan_engines.protocol.frames import Begun, Dequeued, Enqueued
from harness import DECOUPLED
from harness.memory_gateway import FakeAccount

SECOND = 10**9


class Stream:
    """One request, which the worker has begun."""

    def __init__(self, gateway):
        self.loop = gateway.loop
        (self.worker,) = gateway.load("m", DECOUPLED)
        self.model = gateway.model("m")
        self.caller = gateway.send("m", 1)
        self.step = self.caller.step
        (self.request,) = self.worker.begin()

    def announce(self):
        batch, begun_ns = self.worker.memory.begun
        self.worker.say(Begun(batch, begun_ns, begun_ns))

    def execute(self):
        self.worker.finish(None, secs=0)

    def enqueue(self):
        self.worker.say(Enqueued(self.request.call, self.loop.now_ns))

    def dequeue(self, secs_ago=0):
        self.worker.say(Dequeued(self.request.call, self.loop.now_ns - secs_ago * SECOND))

    def wait(self, secs=16):
        self.loop.advance(secs)

    def answer(self, answer=None):
        self.worker.respond(self.request, answer or {"OUT": 1}, final=True)

    def secs(self):
        """Return the seconds that the request has spent queued, and executing."""
        times = stage_times(self.caller.record, self.loop.now_ns)
        return times.queue_ms / 1000, times.execute_ms / 1000

    def histogram(self, name):
        """Return the count and the sum of the model's `queue` or `execute` histogram."""
        histogram = getattr(self.model.statistics.flushed().timings, name)
        histogram.flush()
        return histogram.count(), histogram._total_secs


@pytest.fixture
def stream(gateway):
    return Stream(gateway)


@pytest.fixture
def enqueued(stream):
    stream.announce()
    stream.enqueue()
    stream.execute()
    stream.wait()
    return stream


@pytest.mark.parametrize(
    "order",
    [
        "announce enqueue execute wait dequeue",
        "execute enqueue wait dequeue",
        "announce enqueue wait dequeue execute",
        "enqueue execute wait dequeue",
        "enqueue wait dequeue announce execute",
        "execute enqueue wait enqueue dequeue dequeue",
    ],
)
def test_only_the_wait_is_queue_time(stream, order):
    stream.wait(1)  # The model prepares the request.
    for action in order.split():
        getattr(stream, action)()
    stream.wait(2)
    stream.answer()

    assert stream.secs() == (16, 3)
    assert (stream.histogram("queue"), stream.histogram("execute")) == ((1, 16), (1, 3))
    statistics = stream.model.statistics
    assert (statistics.queue_ns, statistics.compute_infer_ns) == (16 * SECOND, 3 * SECOND)


def test_a_call_is_pending_until_it_is_dequeued(enqueued):
    model = enqueued.model
    assert (model.pending_count(), model.oldest_wait_ns()) == (1, 16 * SECOND)

    enqueued.dequeue()

    assert (model.pending_count(), model.oldest_wait_ns()) == (0, 0)


def test_a_call_that_its_own_client_holds_back_is_not_the_oldest_wait(gateway):
    gateway.load("m")
    gateway.send("m", 1, account=FakeAccount(is_blocked=True))
    gateway.loop.advance(16)

    assert (gateway.model("m").pending_count(), gateway.model("m").oldest_wait_ns()) == (1, 0)


@pytest.mark.parametrize(("secs_ago", "secs"), [(4, (12, 4)), (99, (0, 16)), (-99, (16, 0))])
def test_a_reported_start_is_held_between_the_enqueueing_and_now(enqueued, secs_ago, secs):
    enqueued.dequeue(secs_ago)

    assert enqueued.secs() == secs


def test_a_second_wait_counts_as_execution(enqueued):
    enqueued.dequeue()
    enqueued.enqueue()
    enqueued.wait(5)

    assert (enqueued.secs(), enqueued.model.pending_count()) == ((16, 5), 0)


def test_a_caller_that_gives_up_is_counted_in_the_queue_metric(enqueued):
    enqueued.caller.cancel()

    assert (enqueued.histogram("queue"), enqueued.histogram("execute")) == ((1, 16), (0, 0))
    assert (enqueued.model.pending_count(), enqueued.worker.cancelled()) == (0, [1])


def test_so_is_one_that_gives_up_in_the_gateways_queue_but_not_one_that_is_refused(stream):
    gateway = stream.caller._gateway
    waiting = gateway.send("m", 2)
    stream.wait()
    waiting.cancel()
    assert gateway.send("m", []).error

    assert stream.histogram("queue") == (1, 16)


@pytest.mark.parametrize(("secs_ago", "secs"), [(5, (12, 4)), (0, (16, 0))])
def test_a_late_report_mends_the_trace_if_the_call_began_before_it_was_cancelled(
    enqueued, secs_ago, secs
):
    enqueued.caller.cancel()
    enqueued.wait(1)
    enqueued.dequeue(secs_ago)
    enqueued.worker.respond(enqueued.request, final=True)

    assert enqueued.secs() == secs
    assert enqueued.step.begun_ns <= enqueued.step.end_ns
    assert enqueued.histogram("queue") == (1, 16)


def test_a_call_that_was_cancelled_before_it_was_enqueued_is_not_pending(stream):
    stream.wait(1)
    stream.caller.cancel()
    stream.enqueue()
    stream.execute()

    assert (stream.secs(), stream.model.pending_count()) == ((0, 1), 0)


def test_a_model_that_never_says_when_it_began_is_not_counted_as_queueing(enqueued):
    enqueued.answer()
    enqueued.dequeue()

    assert (enqueued.secs(), enqueued.histogram("execute")) == ((0, 16), (1, 16))


def test_a_call_that_the_model_refuses_while_it_waits_never_began(enqueued):
    enqueued.answer(MODEL_ERROR("it waited too long", ""))

    assert (enqueued.secs(), enqueued.model.statistics.failures) == ((16, 0), {"BACKEND": 1})


def test_an_enqueued_call_dies_with_its_worker_and_does_not_run_again(gateway, enqueued):
    enqueued.worker.crash()

    assert enqueued.caller.results == ["worker_crashed"]
    assert gateway.processes["m"][-1].inputs() == []
    assert (enqueued.model.pending_count(), enqueued.histogram("queue")) == (0, (1, 16))


def test_a_worker_is_abandoned_only_once_its_enqueued_callers_have_left(enqueued):
    instance = enqueued.model.pool.workers[0].instance
    instance.is_stalled = True
    assert not instance.is_abandoned()

    enqueued.caller.cancel()

    assert instance.is_abandoned()
