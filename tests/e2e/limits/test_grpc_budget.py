"""What a gRPC call holds is charged for as long as it is held, and no longer."""

import re
import socket
import time
from pathlib import Path

import pytest
from h2.errors import ErrorCodes as Code
from hyperframe import frame as wire

from e2e.grpc_transport.peer import ECHO, LARGEST, MIB, WINDOW, Peer, echo_request, framed, noise
from harness import TIMEOUT, Server, grpc_request, inp, ints, out, python_model, wait_until

ZEROS = """
class TritonPythonModel:
    def execute(self, requests):
        size = pb_utils.get_input_tensor_by_name(requests[0], "IN").as_numpy()[0]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", np.zeros(size, np.uint8))])]
"""
MODELS = [ECHO, python_model("zeros", inp("IN", "INT32", [1]) + out("OUT", "UINT8", [-1]), ZEROS)]
FLAGS = ["--max-model-inflight-bytes=2MiB"]
LARGE = framed(echo_request(bytes(6 * MIB), id="large"))


def zeros(size):
    return grpc_request("zeros", {"IN": ints([size])})


def is_full(server, model="echo"):
    response = server.http.post(f"/v2/models/{model}/generate", json={"IN": 1})
    return response.status_code == 503 and response.json()["code"] == "overloaded"


def send(peer, stream, data):
    peer.send(stream, data, end=False)
    peer.sync()


@pytest.fixture(autouse=True)
def nothing_stays_charged(server):
    yield
    for model in MODELS:
        wait_until(lambda name=model.name: not is_full(server, name), "the bytes are freed")
    assert not server.findings("internal_error")


@pytest.mark.parametrize("method", ["ModelInfer", "ModelStreamInfer"])
def test_bytes_are_charged_as_they_arrive_and_freed_by_a_cancellation(server, method):
    with Peer(server) as peer:
        stream = peer.open(method)
        send(peer, stream, LARGE[:MIB])
        assert not is_full(server)
        send(peer, stream, LARGE[MIB : 3 * MIB])
        assert is_full(server) and not is_full(server, "zeros")
        peer.h2.reset_stream(stream, Code.CANCEL)
        peer.sync()
        assert not is_full(server)


def test_a_call_that_is_cancelled_while_a_thread_reads_it_is_freed(server):
    with Peer(server) as peer:
        stream = peer.open()
        send(peer, stream, LARGE[:-1])
        peer.send(stream, LARGE[-1:])
        peer.h2.reset_stream(stream, Code.CANCEL)
        peer.sync()
        wait_until(lambda: not is_full(server), "the bytes are freed")
        assert peer.echo(b"next") == b"next"


def test_a_message_that_finds_no_room_is_refused_before_it_has_all_arrived(server):
    with Peer(server) as peer:
        send(peer, peer.open(), LARGE[: 3 * MIB])
        unary, stream = peer.open(), peer.open("ModelStreamInfer")
        send(peer, unary, LARGE[:10_000])
        assert peer.answer(unary).status == 14
        send(peer, stream, LARGE[:10_000])
        peer.wait(peer.answers[stream].streamed)
        (refusal,) = peer.answers[stream].streamed()
        assert refusal.infer_response.id == "large"
        assert "--max-model-inflight-bytes" in refusal.error_message
        peer.send(stream, LARGE[10_000:] + framed(zeros(3)))
        _, served = peer.answer(stream).streamed()
        assert served.infer_response.raw_output_contents == [bytes(3)]


def test_a_stream_that_stops_being_read_still_pays_for_the_message_that_has_begun(server):
    with Peer(server, {WINDOW: 0}) as peer:
        stream = peer.open("ModelStreamInfer")
        send(peer, stream, framed(zeros(33 * MIB)) + LARGE[:100])
        wait_until(lambda: not server.debug("traces", status="running")["traces"], "it is answered")
        peer.h2.increment_flow_control_window(1, stream)
        peer.wait(lambda: peer.answers[stream].data)
        send(peer, stream, LARGE[100 : 3 * MIB])
        assert is_full(server)


def test_small_answers_that_are_not_read_add_up(server):
    with Peer(server, {WINDOW: 0}) as peer:
        for _ in range(40):
            stream = peer.start(zeros(60_000))
            peer.wait(lambda stream=stream: peer.answers[stream].headers)
        assert is_full(server, "zeros")


def test_large_messages_that_are_refused_do_not_stay_in_memory(server):
    def resident_mib():
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        return int(re.search(r"VmRSS:\s*(\d+)", status)[1]) >> 10

    request, before_mib = echo_request(bytes(40 * MIB), "missing"), resident_mib()
    for _ in range(6):
        assert "missing" in server.stub.ModelInfer.future(request, TIMEOUT).exception().details()
    assert resident_mib() - before_mib < 120


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("impatient"), MODELS, ["--half-sent-secs=0.5"]) as server:
        yield server


def test_what_stops_halfway_is_dropped_and_what_is_idle_is_not(impatient):
    address = ("127.0.0.1", impatient.ports["grpc"])
    with (
        socket.create_connection(address, TIMEOUT) as no_preface,
        Peer(impatient) as no_block,
        Peer(impatient, {WINDOW: 0}) as peer,
    ):
        no_block.inject(wire.HeadersFrame(1, b""))
        idle, half_sent = peer.open("ModelStreamInfer"), peer.open("ModelStreamInfer")
        peer.h2.increment_flow_control_window(1, half_sent)  # Trailers need an open window.
        send(peer, half_sent, LARGE[:100])
        unread = peer.start(zeros(10))
        assert "--half-sent-secs" in peer.answer(half_sent).problem
        assert peer.answer(unread).reset == Code.CANCEL
        no_block.wait(lambda: no_block.is_closed)
        assert no_preface.recv(1) == b"" and not peer.answers[idle].is_over


def test_a_header_block_that_is_always_open_hides_no_other_call(impatient):
    with Peer(impatient) as peer:
        stream = number = peer.open()
        peer.inject(wire.HeadersFrame(number := number + 2, b""))
        peer.bypass_h2()
        while not [f for f in peer.seen(wire.HeadersFrame) if f.stream_id == stream]:
            assert number < 200_000
            last = wire.ContinuationFrame(number, b"", flags=["END_HEADERS"])
            peer.inject(last, wire.HeadersFrame(number := number + 2, b""))
            peer.read()


def test_an_answer_that_waits_its_turn_on_a_slow_connection_is_not_taken_for_unread(impatient):
    with Peer(impatient, {WINDOW: LARGEST}, is_generous=False) as peer:
        streams = [peer.start(echo_request(noise(70_000))) for _ in range(20)]
        peer.wait(lambda: peer.answers[streams[-1]].headers)
        for _ in streams:  # a slow reader, which gives each a turn in two seconds
            peer.h2.increment_flow_control_window(1)
            peer.flush()
            time.sleep(0.1)
        peer.h2.increment_flow_control_window(2 * MIB)
        assert [peer.answer(stream).reset for stream in streams] == [None] * 20
