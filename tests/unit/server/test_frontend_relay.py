"""A front end's core and the scheduler's, joined by links whose bytes move when a test says so."""

import os
import socket
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from clearspan.frontends.admission import Reservation
from clearspan.frontends.exchange import Exchange
from clearspan.frontends.kserve_http.exchanges import Generate, HttpRoute, RequestHeaders
from clearspan.server.frontend_processes import messages
from clearspan.server.frontend_processes.core_client import CoreClient
from clearspan.server.frontend_processes.core_server import CoreServer, SchedulerParts
from clearspan.server.frontend_processes.counters import CounterTable, FrontendBudget, SharedBudget
from clearspan.server.frontend_processes.descriptors import DescriptorSender
from clearspan.server.frontend_processes.lending import BlockBorrower, BlockLender
from clearspan.server.frontend_processes.link import ProcessLink
from clearspan.server.frontend_processes.mirror import MirroredDirectory, MirrorSource
from clearspan.server.frontend_processes.pings import STUCK_AFTER_CHECKS, PingTracker
from clearspan.transport.refusals import malformed
from clearspan_engines.findings.finding import Fault
from clearspan_engines.protocol.frames import Options, Response
from clearspan_engines.protocol.shared_memory import SharedMemory, create_file
from clearspan_engines.protocol.tensors import Tensor
from harness.fake_process import numbers, tensors

MIB = 1 << 20
REASON = malformed("it went wrong", "").finding
UNENCODABLE = "\ud800"


class Wire:
    """A transport that keeps what is written until `deliver`."""

    def __init__(self, sender, receiver):
        self._receiver, self._packets = receiver, []
        self.write = self._packets.append
        sender.connection_made(self)

    def is_closing(self):
        return False

    def deliver(self):
        had_packets = bool(self._packets)
        while self._packets:
            self._receiver.data_received(self._packets.pop(0))
        return had_packets


class Request(Exchange):
    """Notes the value of OUT in each response, or its error's code."""

    def __init__(self, context, model):
        super().__init__(context, context.core.begin("http", "/infer", model))
        self.signature = context.core.describe(model, "")
        self.results = []

    def write_response(self, outputs, response):
        self.results.append(numbers(outputs)["OUT"])
        if response.final:
            self.finish("200")

    def write_error(self, finding, *, final):
        self.results.append(finding.code)
        self.finish("500", finding)


class Relay:
    """Both processes' parts, connected as `pool` and `main` connect them."""

    def __init__(self, gateway, memory, counters):
        self.gateway, self.stuck = gateway, []
        settings, registry = gateway.settings, gateway.registry
        near = self.link = ProcessLink(SharedMemory(memory, is_worker=False), messages.ToScheduler)
        far = ProcessLink(SharedMemory(memory, is_worker=True), messages.ToFrontend)
        self.to_frontend, self.to_scheduler = Wire(near, far), Wire(far, near)
        tables = [CounterTable(counters, 2, row) for row in range(2)]

        self.mirror = MirrorSource(registry, near.send)
        self.budget = SharedBudget(settings, registry.entries, tables[0], self.mirror.numbers)
        self.pings = PingTracker(near, lambda: self.stuck.append(True))
        self.lender = BlockLender(near, os.close)
        parts = SchedulerParts(gateway.core, gateway.recorder, self.budget, self.mirror)
        self.server = CoreServer(near, self.lender, self.pings, parts)

        self.directory = directory = MirroredDirectory()
        core = CoreClient(far, BlockBorrower(far, lambda: None), directory, "server")
        budget = FrontendBudget(settings, directory, tables[1], directory.numbers)
        budget.on_room = core.note_room
        self.context = SimpleNamespace(settings=settings, core=core, budget=budget, exchanges=set())
        far.handlers[messages.ModelsChanged] = directory.apply
        far.handlers[messages.Ping] = lambda ping: far.send(messages.Pong(ping.number))

    def serve(self, name, **options):
        self.gateway.registry.ensure_entry(name)
        model = self.gateway.script(name, **options)
        self.flush()
        return model

    def flush(self):
        """Let both sides run until neither has more to say."""
        self.gateway.loop.run_ready()
        while self.to_scheduler.deliver() | self.to_frontend.deliver():
            self.gateway.loop.run_ready()

    def submit(self, model="m", inputs=None, id="", streaming=False):
        request = Request(self.context, model)
        request.submit(inputs or tensors(IN=1), Options(id), streaming=streaming)
        return request

    def send(self, *arguments, **options):
        request = self.submit(*arguments, **options)
        self.flush()
        return request

    def holds_nothing(self):
        held = self.budget.in_flight.total, self.budget.answers.total
        return not (any(held) or len(self.server) or self.gateway.recorder.running)


@pytest.fixture
def relay(gateway):
    with ExitStack() as stack:
        files = create_file(), create_file()
        for descriptor in files:
            stack.callback(os.close, descriptor)
        yield Relay(gateway, *files)


def large_response(size):
    return Response(0, [Tensor("OUT", "INT32", (size // 4,), bytes(size))], None, False)


def test_a_request_is_answered_and_recorded_once(relay, gateway):
    model = relay.serve("m")
    request = relay.send()
    assert relay.budget.in_flight.of("m") > 0

    model.running[0].finish(OUT=7)
    relay.flush()

    assert request.results == [7] and relay.holds_nothing()
    assert [(r.span_id, r.status) for r in gateway.stored] == [(request.record.span_id, "200")]


def test_a_request_has_left_the_budget_before_its_client_has_the_answer(relay):
    """The client's next request may go to another front end, which would refuse it."""
    relay.serve("m", on_start=lambda call: call.finish(OUT=7))
    seen = []
    connection = SimpleNamespace(
        respond=lambda status, *_: seen.append((status, relay.budget.in_flight.total))
    )
    route = HttpRoute(Generate, "/generate", "m", "")
    headers = RequestHeaders(route, {}, None, None, None, False, None)

    Generate(relay.context, headers, connection).start([b'{"IN": 1}'], 9)
    relay.flush()

    assert seen == [(200, 0)]


def test_a_request_that_is_still_arriving_is_listed_and_learns_its_id_later(relay, gateway):
    relay.serve("m")
    request = Request(relay.context, "m")
    relay.flush()
    (running,) = gateway.recorder.running.values()

    request.identify("m", "late")
    request.fail(REASON)
    relay.flush()

    assert gateway.stored == [running] and running.request_id == "late"
    assert relay.holds_nothing()


def test_a_cancellation_that_crosses_the_answer_ends_the_request_once(relay, gateway):
    model = relay.serve("m")
    request = relay.send()

    model.running[0].finish(OUT=7)
    request.abandon("it left", "499")
    relay.flush()

    assert request.results == [] and relay.holds_nothing()
    assert [record.status for record in gateway.stored] == ["499"]


def test_a_request_to_a_model_that_has_just_gone_is_refused(relay, gateway):
    relay.serve("m")
    request = relay.submit()
    gateway.unload("m")
    relay.flush()

    assert request.results == ["unknown_model"] and not request.is_submitted
    assert relay.holds_nothing()
    with pytest.raises(Fault, match="not loaded"):
        relay.directory.find("m", "")


def test_the_mirror_sends_only_real_changes_and_forgets_a_removed_model(relay, gateway):
    relay.serve("m")
    generation = relay.directory.generation
    gateway.registry.scan()
    relay.flush()
    assert relay.directory.generation == generation

    newcomer = MirroredDirectory()
    newcomer.apply(relay.mirror.everything())
    assert newcomer.entries == relay.directory.entries

    gateway.unload("m")
    gateway.registry.scan()
    relay.flush()
    assert "m" not in relay.directory


def test_the_requests_of_a_process_that_has_gone_are_cancelled_and_recorded(relay, gateway):
    model = relay.serve("m")
    Request(relay.context, "m")
    relay.send()

    relay.server.end_all(REASON)

    assert model.cancelled == 1 and not gateway.recorder.running
    assert [(r.status, r.error) for r in gateway.stored] == [("503", REASON)] * 2


def test_a_stream_stays_paused_while_its_client_or_its_link_is_behind(relay):
    model = relay.serve("m", decoupled=True)
    request = relay.send(streaming=True)
    (call,) = model.running

    relay.link.pause_writing()
    assert call.is_paused
    request.pause_producer(True)
    relay.flush()
    relay.link.resume_writing()
    assert call.is_paused
    request.pause_producer(False)
    relay.flush()
    assert not call.is_paused


def test_large_responses_do_not_pile_up_for_a_front_end_that_has_stopped(relay, gateway):
    """They travel in shared memory, so the link's socket never fills."""
    model = relay.serve("m", decoupled=True)
    request = relay.send(streaming=True)
    (call,) = model.running

    sent = 0
    while not call.is_paused:
        assert (sent := sent + 1) < 10
        call.respond(large_response(4 * MIB))
        gateway.loop.run_ready()
    relay.flush()

    assert not call.is_paused and len(request.results) == sent


def test_a_response_that_cannot_be_encoded_fails_its_request_alone(relay, gateway):
    model = relay.serve("m", decoupled=True)
    spoiled, other = relay.send(streaming=True), relay.send(streaming=True)

    model.running[0].respond(Response(0, tensors(OUT=1), None, False, 0, {"a": UNENCODABLE}))
    model.running[1].finish(OUT=2)
    relay.flush()

    assert (spoiled.results, other.results) == (["internal_error"], [2])
    assert model.cancelled == 1 and relay.holds_nothing() and len(gateway.take_bugs()) == 1


@pytest.mark.parametrize("has_left", [False, True])
def test_a_request_that_cannot_be_encoded_is_ended(relay, gateway, has_left):
    relay.serve("m")
    request = relay.submit(id=UNENCODABLE)
    if has_left:
        request.abandon("it left", "499")
    relay.flush()

    assert request.results == ([] if has_left else ["value_unencodable"])
    assert len(gateway.stored) == 1 and relay.holds_nothing()


def test_an_end_that_cannot_be_encoded_still_stops_the_work(relay, gateway):
    model = relay.serve("m")
    relay.send().fail(REASON.with_context(value=2**70))
    relay.flush()

    assert model.cancelled == 1 and relay.holds_nothing() and gateway.take_bugs()


def test_answers_that_are_read_in_a_front_end_resume_the_queues_oldest_first(relay, gateway):
    relay.serve("m")
    size, resumed = gateway.settings.max_model_inflight_bytes, []
    relay.context.budget.answers.add("m", size)
    for number in range(50):
        assert Reservation(relay.budget, "m").must_wait(lambda n=number: resumed.append(n))

    relay.context.budget.release_answer("m", size)
    relay.flush()

    assert resumed == list(range(50))


def test_a_process_that_stops_with_an_open_request_is_found_stuck(relay, gateway):
    relay.serve("m")
    relay.send()
    for _ in range(2 * STUCK_AFTER_CHECKS):
        gateway.loop.advance(1)
        relay.flush()
    assert not relay.pings.is_late

    gateway.loop.advance(3)
    assert relay.pings.is_late and not relay.stuck
    gateway.loop.advance(STUCK_AFTER_CHECKS)
    assert relay.stuck == [True]


def test_an_idle_process_is_not_pinged(relay, gateway):
    relay.serve("m", on_start=lambda call: call.finish(OUT=1))
    relay.send()

    gateway.loop.advance(2 * STUCK_AFTER_CHECKS)

    assert not relay.to_frontend.deliver() and not relay.stuck


def test_nobody_waits_long_for_a_late_process_and_an_answer_restores_it(relay, gateway):
    gateway.loop.run_until_complete(relay.pings.wait_for(relay.pings.ping()))
    assert relay.pings.is_late

    relay.flush()
    assert not relay.pings.is_late


def test_no_block_is_lent_to_a_process_that_has_gone(relay):
    worker_file = create_file()
    worker, ours = (SharedMemory(worker_file, is_worker=side) for side in (True, False))
    os.close(worker_file)
    block = ours.open_block(1, worker.reserve(MIB)[0].data)
    outputs = [Tensor("OUT", "UINT8", (MIB,), block)]
    assert relay.lender.outbound(outputs)[1]

    relay.link.connection_lost(None)

    assert not relay.lender.outbound(outputs)[1]


def test_a_descriptor_for_a_process_that_has_gone_is_closed(gateway):
    (near, far), (given, peer) = socket.socketpair(), socket.socketpair()
    with far, peer:
        sender = DescriptorSender(near)
        sender.close()

        sender.send(given.detach())

        assert peer.recv(1, socket.MSG_DONTWAIT) == b""
