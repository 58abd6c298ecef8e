"""An exchange between a fake core and a client that only notes what it is sent."""

from concurrent.futures import Future
from functools import partial
from types import SimpleNamespace

import pytest

from clearspan.frontends.admission import Budget
from clearspan.frontends.exchange import Exchange
from clearspan.frontends.offload import catch_fault
from clearspan.settings import Settings
from clearspan.tracing.records import Record
from clearspan.transport.refusals import malformed
from clearspan_engines.protocol.frames import Options, Response
from clearspan_engines.protocol.signature import Signature
from clearspan_engines.protocol.tensors import Tensor


class FakeCore:
    def __init__(self):
        self.pauses, self.cancellations, self.ends = [], [], []

    def has_model(self, name):
        return name == "m"

    def submit(self, request, receiver, account):
        pass

    def pause(self, span_id, paused):
        self.pauses.append(paused)

    def cancel(self, span_id, reason):
        self.cancellations.append(reason)

    def end(self, record, status, error):
        self.ends.append((status, error and error.code))


class ManualOffloader:
    """Runs a job only when the test says so."""

    def __init__(self):
        self.jobs = []

    def submit(self, key, work, reservation):
        self.jobs.append((key, work, future := Future()))
        return future

    def run_next(self):
        _, work, future = self.jobs.pop(0)
        future.set_result(catch_fault(work))


class NotingExchange(Exchange):
    """Writes each response as its output's name. The name says how it is encoded."""

    is_behind = False

    def __init__(self):
        self.core, self.offloader = FakeCore(), ManualOffloader()
        self.budget = Budget(Settings(), {"m"})
        self.written, self.encoded = [], []
        context = SimpleNamespace(
            core=self.core, budget=self.budget, offloader=self.offloader, exchanges=set()
        )
        super().__init__(context, Record("span", "trace", "http", "/", "m", 0, 0, []))
        self.signature = Signature("m", "1", {}, {}, decoupled=True)

    def is_reader_behind(self):
        return self.is_behind

    def write_response(self, outputs, response):
        encode, write = partial(self._encode, outputs[0].name), partial(self._write, response.final)
        if outputs[0].name.startswith("large"):
            self.write_later(encode, write)
        else:
            write(encode())

    def write_error(self, finding, *, final):
        self.written.append(finding.code)
        if final:
            self.finish("error", finding)

    def _encode(self, name):
        self.encoded.append(name)
        if name.endswith("bad"):
            raise malformed("it cannot be encoded", "ask for another form")
        return name

    def _write(self, final, name):
        self.written.append(name)
        if final:
            self.finish("OK")


def send(exchange, *names, final=False):
    """Give the exchange a response for each name. `final` applies to the last."""
    for name in names:
        output = Tensor(name, "UINT8", (1,), b"x")
        exchange.respond(Response(0, [output], final=final and name == names[-1]))


@pytest.fixture
def exchange():
    exchange = NotingExchange()
    exchange.submit([Tensor("in", "UINT8", (100,), bytes(100))], Options(), streaming=True)
    return exchange


def test_the_end_frees_the_budget_and_closes_the_trace(exchange):
    assert exchange.budget.in_flight.by_model["m"] > 100

    send(exchange, "a", "b", final=True)

    assert (exchange.written, exchange.core.ends) == (["a", "b"], [("OK", None)])
    assert (exchange.budget.in_flight.total, exchange.context.exchanges) == (0, set())


def test_responses_wait_and_the_model_is_paused_while_one_is_encoded_off_the_loop(exchange):
    send(exchange, "large")
    assert exchange.core.pauses == []
    send(exchange, "a", "b")
    assert (exchange.written, exchange.core.pauses) == ([], [True])

    exchange.offloader.run_next()

    assert (exchange.written, exchange.core.pauses) == (["large", "a", "b"], [True, False])


def test_a_second_large_response_keeps_the_order_and_the_pause(exchange):
    send(exchange, "large 1", "a", "large 2", "b")
    exchange.offloader.run_next()
    assert (exchange.written, exchange.core.pauses) == (["large 1", "a"], [True])

    send(exchange, "c", final=True)
    exchange.offloader.run_next()

    assert exchange.written == ["large 1", "a", "large 2", "b", "c"]
    assert (exchange.core.ends, exchange.budget.in_flight.total) == ([("OK", None)], 0)


def test_the_model_stays_paused_if_the_client_has_fallen_behind_meanwhile(exchange):
    send(exchange, "large", "a")
    exchange.is_behind = True

    exchange.offloader.run_next()

    assert (exchange.written, exchange.core.pauses) == (["large", "a"], [True])


def test_an_error_waits_behind_the_responses_before_it(exchange):
    send(exchange, "large")
    exchange.respond(Response(0, None, malformed("no", "no").finding))

    exchange.offloader.run_next()

    assert exchange.written == ["large", "malformed_request"]


def test_abandoning_cancels_once_and_writes_nothing(exchange):
    exchange.abandon("the client left", "499")
    exchange.abandon("the client left", "499")
    send(exchange, "late")

    (reason,) = exchange.core.cancellations
    assert reason.context == {"model": "m"}
    assert (exchange.written, exchange.core.ends) == ([], [("499", "request_cancelled")])
    assert exchange.budget.in_flight.total == 0


def test_a_request_abandoned_before_it_is_submitted_blames_no_model():
    exchange = NotingExchange()

    exchange.abandon("the client left", "499")

    assert not exchange.core.cancellations[0].context


def test_a_request_abandoned_before_it_names_a_model_is_described_without_one():
    exchange = NotingExchange()
    exchange.identify("", "")

    exchange.abandon("the client left", "499")

    assert exchange.core.cancellations[0].message == "the request was cancelled: the client left"


def test_a_queued_job_keeps_its_bytes_after_an_abandon_and_is_then_skipped(exchange):
    send(exchange, "large", "a")
    exchange.abandon("the client left", "499")
    assert exchange.budget.in_flight.total > 100

    exchange.offloader.run_next()

    assert (exchange.encoded, exchange.written, exchange.budget.in_flight.total) == ([], [], 0)


@pytest.mark.parametrize("name", ["bad", "large bad"])
def test_a_response_that_cannot_be_encoded_fails_the_request_and_stops_the_model(exchange, name):
    send(exchange, name, "a")
    while exchange.offloader.jobs:
        exchange.offloader.run_next()

    assert exchange.written == ["malformed_request"]
    assert [reason.code for reason in exchange.core.cancellations] == ["malformed_request"]
    assert exchange.budget.in_flight.total == 0


def test_a_bug_is_told_to_the_client_once_as_an_internal_error(exchange):
    exchange.fail(KeyError("oops"))
    exchange.fail(KeyError("again"))

    assert exchange.written == ["internal_error"]
    assert exchange.core.ends == [("error", "internal_error")]


def test_requests_for_unknown_models_share_one_offload_queue():
    exchange = NotingExchange()
    for model in ("m", "made up", "also made up"):
        exchange.read_later(model, bytes, print)

    known, *unknown = (key for key, _, _ in exchange.offloader.jobs)

    assert known != unknown[0] == unknown[1]
