"""A connection that is old, or whose server stops, loses no call and no answer."""

from concurrent.futures import ThreadPoolExecutor

from h2.errors import ErrorCodes as Code
from hyperframe import frame as wire

from e2e.grpc_transport.peer import ECHO, LARGEST, MIB, WINDOW, Peer, echo_request, noise
from harness import TIMEOUT, Server, grpc_request, ints, probe, wait_until

MODELS = [ECHO, probe("probe")]
FLAGS = ["--grpc-max-connection-age=100"]


def goaways(peer):
    return [(frame.last_stream_id, frame.error_code) for frame in peer.seen(wire.GoAwayFrame)]


def held(peer, gate):
    stream = peer.start(grpc_request("probe", {"IN": ints([1])}, gate.parameters))
    gate.wait_for("entered")
    return stream


def test_a_call_that_crosses_the_warning_is_served_and_a_later_one_may_go_elsewhere(server, gate):
    with Peer(server) as peer:
        peer.answers_pings = False
        peer.wait(peer.pings)
        assert goaways(peer) == [(LARGEST, Code.NO_ERROR)]
        crossing = peer.start(grpc_request("probe", {"IN": ints([1])}, gate.parameters))
        peer.inject(wire.PingFrame(flags=["ACK"], opaque_data=peer.pings()[0].opaque_data))
        peer.answers_pings = True
        late = peer.start(echo_request(b"late"))
        peer.wait(lambda: len(goaways(peer)) == 2)
        assert goaways(peer)[1:] == [(crossing, Code.NO_ERROR)]
        gate.open()
        assert peer.answer(crossing).status == 0
        assert peer.last_words().last_stream_id == crossing
        assert not peer.answers[late].headers


def test_a_silent_client_is_let_go_but_not_while_its_answer_is_on_the_way(server):
    """The silent one comes second, so it shows when the slow one would have been closed."""
    data = noise(200_000)
    with Peer(server, {WINDOW: MIB}, receive_bytes=4096) as slow:
        slow.h2.increment_flow_control_window(MIB)
        stream = slow.start(echo_request(data))
        with Peer(server) as silent:
            silent.answers_pings = False
            assert silent.last_words().error_code == Code.NO_ERROR
        # Sent to a closed socket, this would lose what the server's kernel still holds.
        slow.inject(wire.PingFrame(opaque_data=b"still on"))
        assert slow.answer(stream).echoed() == data


def test_a_busy_client_loses_no_call_to_its_connections_age(server):
    def call(number):
        data = noise(number % 7 * 10_000)
        return server.stub.ModelInfer(echo_request(data), TIMEOUT).raw_output_contents[0] == data

    def keep_calling(_):
        count = 0
        while not is_done:
            count += 1
            assert call(count)
        return count

    is_done = False
    with ThreadPoolExecutor(4) as pool:
        counts = pool.map(keep_calling, range(4))
        try:
            for _ in range(3):  # each lasts until the server has retired its old connections
                with Peer(server) as clock:
                    clock.last_words()
        finally:
            is_done = True
        assert all(counts)


def test_a_call_that_outlasts_the_grace_is_dropped_and_the_trace_says_why(tmp_path, gate):
    flags = ["--grpc-max-connection-age=900", "--grpc-max-connection-age-grace=100"]
    with Server(tmp_path, MODELS[1:], flags) as server, Peer(server) as peer:
        held(peer, gate)
        peer.last_words()
        gate.wait_for("cancelled")
        (finding,) = server.findings("request_cancelled")
        assert "--grpc-max-connection-age-grace" in finding["message"]


def test_a_server_that_stops_says_goodbye_and_finishes_its_answers(tmp_path, gate):
    with Server(tmp_path, MODELS[1:]) as server, Peer(server) as peer:
        stream = held(peer, gate)
        server.process.terminate()
        peer.wait(lambda: len(goaways(peer)) == 2)
        assert goaways(peer) == [(LARGEST, Code.NO_ERROR), (stream, Code.NO_ERROR)]
        gate.open()
        assert peer.answer(stream).status == 0
        peer.last_words()
        assert server.process.wait(TIMEOUT) == 0


def test_the_keepalive_flags_reach_the_connection(tmp_path):
    flags = [
        "--grpc-keepalive-time=100",
        "--grpc-keepalive-timeout=100",
        "--grpc-http2-max-ping-strikes=3",
    ]
    with Server(tmp_path, [], flags) as server, Peer(server) as dead, Peer(server) as eager:
        dead.answers_pings = False
        dead.open()
        for _ in range(4):
            eager.h2.ping(b"too soon")
        goodbye = eager.last_words()
        assert goodbye.error_code == Code.ENHANCE_YOUR_CALM
        assert goodbye.additional_data == b"too_many_pings"
        dead.wait(lambda: dead.is_closed)
        assert len(dead.pings()) == 1
        (finding,) = wait_until(lambda: server.findings("request_cancelled"), "the call has ended")
        assert "--grpc-keepalive-timeout" in finding["message"]
