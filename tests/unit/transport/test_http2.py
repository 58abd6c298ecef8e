"""An HTTP/2 connection's flow control, time limits and shutdown, in memory."""

import gc
import threading
import time
import weakref

import hpack
import pytest
from h2.errors import ErrorCodes as Code
from hyperframe import frame as wire
from hypothesis import given, settings
from hypothesis import strategies as st

from clearspan.frontends.kserve_grpc import status
from clearspan.transport.grpc.reader import Inbox
from clearspan.transport.grpc.writer import GzipOutbox
from clearspan.transport.http2.connection import PREFACE
from clearspan.transport.http2.keepalive import KeepalivePolicy
from e2e.grpc_transport.peer import LARGEST, MIB, WINDOW, noise
from parsers.http2 import REQUEST_FIELDS, Socket, connect, feed, prefixed, run, settle
from unit.transport.memory_peer import LIMIT_SECS, MemoryPeer, MemoryServer

BYTES = st.binary(max_size=40)
SIZES = st.sampled_from([1, 2, 100, 16_384, 16_385, 65_535, 600_000])
STEPS = st.sampled_from(["send", "send", "widen", "widen all", "initial", "pause", "read", "read"])


@pytest.fixture
def server():
    return MemoryServer()


@pytest.fixture
def peer(server):
    with MemoryPeer(server) as peer:
        yield peer


def open_call(server, peer):
    """Returns a new stream's id, and the server's call on it."""
    before, stream = set(server.calls.open_calls), peer.open()
    peer.sync()
    (call,) = server.calls.open_calls - before
    return stream, call


def goaways(peer):
    return [(frame.last_stream_id, frame.error_code) for frame in peer.seen(wire.GoAwayFrame)]


def pieces(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


@given(st.lists(st.tuples(BYTES, st.booleans())), st.integers(1, 200), st.sets(st.integers(0, 9)))
def test_messages_come_back_from_pieces_of_any_size_but_for_those_dropped(sent, size, unwanted):
    inbox, taken = Inbox(40), []
    for piece in pieces(b"".join(prefixed(*message) for message in sent), size):
        inbox.add(piece)
        while message := inbox.take():
            taken.append(message)
        if inbox.missing_bytes and len(taken) in unwanted:
            inbox.drop()
            taken.append(None)
    assert inbox.is_between_messages
    for message, expected in zip(taken, sent, strict=True):
        assert message is None or (bytes(message.data), message.is_compressed) == expected


def read_everything(server, peer):
    peer.flush()
    while server.do(lambda: server.transport.written):
        peer.read()
        peer.flush()


@settings(deadline=None, max_examples=60)
@given(st.lists(st.tuples(STEPS, st.sampled_from([1, 3, 5]), SIZES), max_size=25))
def test_the_writer_keeps_within_every_window_and_leaves_none_unused(steps):
    """The client's library raises if a window is overrun."""
    server = MemoryServer()
    with MemoryPeer(server, is_generous=False) as peer:
        calls = dict(open_call(server, peer) for _ in range(3))
        sent, is_paused = dict.fromkeys(calls, b""), False
        for number, (step, stream, size) in enumerate(steps):
            if step == "send":
                sent[stream] += prefixed(message := bytes([number]) * size)
                server.do(calls[stream].outbox.put, [message])
            elif step == "initial":
                peer.h2.update_settings({WINDOW: size})
                peer.sync()
            elif step == "pause":
                connection, is_paused = server.connection, not is_paused
                server.do(connection.pause_writing if is_paused else connection.resume_writing)
            elif step != "read":
                peer.h2.increment_flow_control_window(size, stream if step == "widen" else None)
            else:
                read_everything(server, peer)
                waiting = [each for each in sent if sent[each] != peer.answers[each].data]
                assert is_paused or all(peer.h2.remote_flow_control_window(s) <= 0 for s in waiting)
        server.do(server.connection.resume_writing)
        peer.h2.increment_flow_control_window(1 << 30)
        for stream, call in calls.items():
            peer.h2.increment_flow_control_window(1 << 30, stream)
            server.do(call.end, status.OK)
        assert {stream: peer.answer(stream).data for stream in sent} == sent
        assert server.connection.is_idle


def test_a_call_is_not_over_while_its_trailers_wait_for_the_connections_window(server):
    with MemoryPeer(server, {WINDOW: LARGEST}, is_generous=False) as peer:
        (first, ending), (second, waiting), (_, greedy) = (open_call(server, peer) for _ in "abc")
        for call in (ending, waiting):
            server.do(call.outbox.open)
        server.do(lambda: (ending.end(status.OK), greedy.outbox.put([bytes(MIB)])))
        assert peer.answer(first).status == 0
        read_everything(server, peer)
        assert peer.h2.inbound_flow_control_window == 0
        server.do(waiting.end, status.OK)
        assert waiting in server.calls.open_calls
        for _ in range(2):
            peer.h2.increment_flow_control_window(1)
            peer.sync()
        assert peer.answer(second).status == 0


def test_a_status_that_the_client_gives_no_window_runs_out_of_time(server):
    with MemoryPeer(server, {WINDOW: 0}) as peer:
        stream, call = open_call(server, peer)
        call._must_be_read = lambda: False  # as on a stream that holds up no other client
        server.do(call.outbox.open)
        server.do(call.end, status.OK)
        for _ in range(2):
            server.sweep(LIMIT_SECS + 1)
        assert peer.answer(stream).reset == Code.CANCEL


def send_until_blocked(server, peer, stream):
    """Returns how many messages of 16 KiB the server's flow control let through."""
    count, message = 0, prefixed(bytes(16_379))
    while peer.h2.local_flow_control_window(stream) >= len(message):
        peer.send(stream, message, end=False)
        read_everything(server, peer)
        count += 1
        assert count < 200
    return count


def test_a_call_that_is_not_reading_holds_its_client_back_and_no_other(server, peer):
    stream, call = open_call(server, peer)
    call.set_reading(False)
    assert send_until_blocked(server, peer, stream) == 64
    assert peer.echo(noise(2 * MIB)) == noise(2 * MIB)
    server.do(call.set_reading, True)
    peer.send(stream, prefixed(b"last"))
    assert len(list(peer.answer(stream).messages())) == 65


def test_a_large_message_gets_a_large_window_and_the_next_ones_do_not(server, peer):
    stream, call = open_call(server, peer)
    message = prefixed(bytes(8 * MIB))
    peer.send(stream, message[:100], end=False)
    peer.sync()
    peer.sync()
    assert peer.h2.local_flow_control_window(stream) >= 8 * MIB
    peer.send(stream, message[100:], end=False)
    peer.wait(lambda: list(peer.answers[stream].messages()))
    call.set_reading(False)
    assert send_until_blocked(server, peer, stream) <= 64


def test_a_backlog_of_tiny_messages_holds_the_client_back(server, peer):
    stream, _ = open_call(server, peer)
    peer.send(stream, prefixed(b"") * 200_000, end=False)
    peer.sync()
    assert peer.h2.local_flow_control_window(stream) < 100_000


def test_a_full_socket_gets_control_frames_only_and_not_without_end(server, peer):
    server.do(server.connection.pause_writing)
    stream = peer.start(b"waits")
    peer.sync()
    assert not peer.answers[stream].headers
    peer.inject(wire.PingFrame().serialize() * 70_000)
    assert server.transport.is_closed and not server.calls.open_calls


def test_an_early_answer_is_followed_by_a_reset_only_after_a_while(server, peer):
    """A proxy may drop an answer that a reset follows at once."""
    stream, call = open_call(server, peer)
    server.do(call.end, status.OK)
    peer.send(stream, bytes(3 * MIB), end=False)
    server.sweep(0)
    peer.sync()
    assert peer.answers[stream].is_over and peer.answers[stream].reset is None
    server.sweep(2)
    peer.sync()
    assert peer.answers[stream].reset == Code.NO_ERROR


def test_a_request_that_ends_after_its_answer_is_not_reset(server, peer):
    stream, call = open_call(server, peer)
    server.do(call.end, status.OK)
    peer.send(stream, b"the rest")
    peer.sync()
    server.sweep(2)
    peer.sync()
    assert not peer.seen(wire.RstStreamFrame)


def test_a_shutdown_warns_before_it_pings(server, peer):
    stream = peer.start(b"last")
    peer.answer(stream)
    server.do(server.connection.close_when_idle)
    peer.last_words()
    assert [type(frame) for frame in peer.frames[-3:]] == [
        wire.GoAwayFrame,
        wire.PingFrame,
        wire.GoAwayFrame,
    ]
    assert goaways(peer) == [(LARGEST, Code.NO_ERROR), (stream, Code.NO_ERROR)]


@pytest.mark.parametrize("client", ["ends", "resets", "is silent"])
def test_a_shutdown_keeps_the_socket_open_until_an_answered_stream_has_ended(server, peer, client):
    """A gRPC client would discard an answer that it reads together with the socket's end."""
    stream, call = open_call(server, peer)
    server.do(server.connection.close_when_idle)
    peer.wait(lambda: len(goaways(peer)) == 2)
    server.do(call.end, status.OK)
    assert peer.answer(stream).status == 0
    assert not server.transport.is_half_closed
    if client == "ends":
        peer.h2.end_stream(stream)
    elif client == "resets":
        peer.h2.reset_stream(stream)
    else:
        server.sweep(2)
    peer.last_words()
    assert peer.answers[stream].reset == (Code.NO_ERROR if client == "is silent" else None)


def test_a_closing_connection_waits_for_as_long_as_its_client_keeps_reading(server, peer):
    transport = server.transport
    server.do(server.connection.close_when_idle)
    server.sweep(2)
    assert transport.is_half_closed
    for transport.undelivered_bytes in (3, 2, 1, 1):
        server.sweep(LIMIT_SECS - 1)
        server.sendall(b"ignored")
    assert not transport.is_closed
    server.sweep(2)
    assert transport.is_closed


def test_a_client_that_says_goodbye_still_gets_its_answer(server, peer):
    stream, _ = open_call(server, peer)
    peer.inject(wire.GoAwayFrame())
    peer.send(stream, prefixed(b"last"))
    assert peer.echoed(stream) == b"last"
    assert server.transport.is_half_closed


def test_headers_that_trickle_in_are_no_activity_and_run_out_of_time(server, peer):
    peer.inject(wire.HeadersFrame(1, b""))
    active_at = server.connection.active_at
    for _ in range(3):
        assert not server.transport.is_closed
        peer.inject(wire.ContinuationFrame(1, b""))
        server.sweep(LIMIT_SECS * 0.6)
    assert server.transport.is_closed and server.connection.active_at == active_at


def test_a_client_that_pings_too_often_can_read_why_it_is_dropped():
    server = MemoryServer(KeepalivePolicy(max_ping_strikes=1))
    with MemoryPeer(server) as peer:
        peer.inject(wire.PingFrame(), wire.PingFrame())
        goodbye = peer.last_words()
        assert not server.transport.is_closed
    assert goodbye.error_code == Code.ENHANCE_YOUR_CALM
    assert goodbye.additional_data == b"too_many_pings"


def test_settings_are_cheap_however_many_streams_are_open(server, peer):
    block = hpack.Encoder().encode([hpack.NeverIndexedHeaderTuple(*f) for f in REQUEST_FIELDS])
    peer.inject(*(wire.HeadersFrame(n, block, flags=["END_HEADERS"]) for n in range(1, 20_000, 2)))
    changes = [wire.SettingsFrame(settings={WINDOW: 70_000 + n % 2}) for n in range(1000)]
    before = time.thread_time()
    peer.inject(*changes)
    assert time.thread_time() - before < 0.5


def test_a_flood_of_frames_is_read_over_several_turns_of_the_loop():
    async def converse():
        connection, _ = connect(socket := Socket())
        connection.data_received(PREFACE + wire.SettingsFrame().serialize() * 200_000)
        assert not socket.is_reading
        while not socket.is_reading:
            await settle()
        await settle()
        assert socket.written.count(wire.SettingsFrame(flags=["ACK"]).serialize()) == 200_000

    run(converse())


def test_a_large_message_is_compressed_off_the_loop(server, peer):
    threads = []

    class Watched(GzipOutbox):
        def _compress(self, parts):
            threads.append(threading.current_thread())
            return super()._compress(parts)

    async def answer():
        call.outbox = Watched(call._stream, 1)
        for size in (10, 100_000, 10):
            call.outbox.put([bytes(size)])
        call.end(status.OK)
        while server.calls.open_calls:
            await settle()

    stream, call = open_call(server, peer)
    run(answer())
    assert [len(message) for message in peer.answer(stream).messages()] == [10, 100_000, 10]
    assert call.outbox.count_gone() == 3
    assert [thread is threading.main_thread() for thread in threads] == [True, False, True]


@pytest.mark.parametrize("is_shut_down", [False, True])
def test_a_closed_connection_and_its_calls_are_freed_without_the_collector(is_shut_down):
    async def converse():
        connection, context = connect(socket := Socket())
        block = hpack.Encoder().encode([*REQUEST_FIELDS, ("grpc-timeout", "9H")])
        frames = [
            wire.SettingsFrame(settings={WINDOW: 3}),
            wire.HeadersFrame(1, block, flags=["END_HEADERS"]),
            wire.DataFrame(1, prefixed(b"whole") + prefixed(bytes(9000))[:-1]),
        ]
        await feed(socket, connection, PREFACE + b"".join(f.serialize() for f in frames), 999)
        if is_shut_down:
            connection.close_when_idle()
        parts = (connection, connection._streams, connection._session, *context.open_calls)
        watched = [weakref.ref(part) for part in parts]
        socket.close()
        connection.connection_lost(None)
        await settle()
        return watched

    gc.disable()
    try:
        assert [each() for each in run(converse())] == [None] * 4
    finally:
        gc.enable()
