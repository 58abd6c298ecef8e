"""Deadlines, compression and unknown methods, mostly through gRPC's own library."""

import socket

import grpc
import pytest
from h2.errors import ErrorCodes as Code
from tritonclient.grpc import service_pb2

from e2e.grpc_transport.peer import ECHO, MIB, WINDOW, Peer, echo_request, framed, noise
from harness import TIMEOUT, Server, grpc_request, ints, probe, wait_until
from harness.server import CHANNEL_OPTIONS

MODELS = [ECHO, probe("probe")]
FLAGS = ["--grpc-infer-response-compression-level=low"]
GZIP = {"grpc-accept-encoding": "identity,gzip"}
SIZES = [0, 10, 3 * MIB, 20, 100_000, 30]


def why_cancelled(server, request_id):
    (entry,) = [t for t in server.debug("traces")["traces"] if t["request_id"] == request_id]
    return str(server.trace(entry["span_id"]))


@pytest.mark.parametrize("method", ["ModelInfer", "ModelStreamInfer"])
def test_the_server_keeps_a_deadline_that_the_client_does_not(server, gate, method):
    request = grpc_request("probe", {"IN": ints([1])}, gate.parameters, id=method)
    with Peer(server) as peer:
        assert peer.answer(peer.start(request, method, {"grpc-timeout": "200m"})).status == 4
    assert "its deadline passed" in why_cancelled(server, method)


def test_a_client_that_gives_up_cancels_the_model(server, gate):
    request = grpc_request("probe", {"IN": ints([1])}, gate.parameters, id="gave up")
    call = server.stub.ModelInfer.future(request, TIMEOUT)
    gate.wait_for("entered")
    call.cancel()
    gate.wait_for("cancelled")
    assert "the client cancelled it" in why_cancelled(server, "gave up")


def test_a_clients_own_deadline_is_recorded_as_one(server, gate):
    request = grpc_request("probe", {"IN": ints([1])}, gate.parameters, id="late")
    with pytest.raises(grpc.RpcError) as caught:
        server.stub.ModelInfer(request, 0.5)
    assert caught.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    wait_until(lambda: "its deadline passed" in why_cancelled(server, "late"), "it is recorded")


@pytest.mark.parametrize("is_ended", [False, True])
def test_a_deadline_frees_answers_that_are_not_read(server, is_ended):
    with Peer(server, {WINDOW: 0}) as peer:
        stream = peer.open("ModelStreamInfer", {"grpc-timeout": "500m"})
        peer.send(stream, framed(echo_request(b"unread", "missing")), end=is_ended)
        assert peer.answer(stream).reset == Code.CANCEL


@pytest.mark.parametrize("timeout", ["99999999H", "soon", "-1S"])
def test_an_odd_deadline_does_no_harm(server, timeout):
    with Peer(server) as peer:
        assert peer.echo(b"served", {"grpc-timeout": timeout}) == b"served"


@pytest.mark.parametrize("compression", list(grpc.Compression))
def test_messages_of_any_size_are_compressed_both_ways_and_keep_their_order(server, compression):
    sent = [noise(size // 2) + bytes(size // 2) for size in SIZES]
    requests = [echo_request(data) for data in sent]
    answers = [server.stub.ModelInfer(r, TIMEOUT, compression=compression) for r in requests]
    assert [answer.raw_output_contents[0] for answer in answers] == sent
    messages = server.stub.ModelStreamInfer(iter(requests), TIMEOUT, compression=compression)
    assert [message.infer_response.raw_output_contents[0] for message in messages] == sent


def test_an_answer_is_compressed_only_for_a_client_that_accepts_it(server):
    with Peer(server) as peer:
        plain, packed = (
            peer.answer(peer.start(echo_request(bytes(50_000)), metadata=metadata))
            for metadata in ({}, GZIP)
        )
    assert plain.echoed() == packed.echoed()
    assert "grpc-encoding" not in plain.headers and packed.headers["grpc-encoding"] == "gzip"
    assert len(packed.data) < 1000 < len(plain.data)


def test_a_call_may_be_cancelled_while_its_answer_is_compressed(server):
    with Peer(server) as peer:
        stream = peer.open("ModelStreamInfer", GZIP)
        peer.send(stream, framed(echo_request(noise(8 * MIB), id="large")), end=False)
        peer.flush()

        def is_answered():
            traces = server.debug("traces", model="echo")["traces"]
            return any((t["request_id"], t["status"]) == ("large", "ok") for t in traces)

        wait_until(is_answered, "the model has answered")
        peer.h2.reset_stream(stream, Code.CANCEL)
        assert peer.echo(noise(MIB), GZIP) == noise(MIB)
    assert not server.findings("internal_error")


@pytest.mark.parametrize("path", ["/inference.GRPCInferenceService/Nothing", "/other.Service/Go"])
def test_an_unknown_method_is_unimplemented(server, path):
    with (
        grpc.insecure_channel(server.address["grpc"], CHANNEL_OPTIONS) as channel,
        pytest.raises(grpc.RpcError, match=path) as caught,
    ):
        channel.unary_unary(path)(bytes(2 * MIB), TIMEOUT)
    assert caught.value.code() == grpc.StatusCode.UNIMPLEMENTED


def test_a_health_check_takes_no_large_message_and_blames_no_flag(server):
    with (
        grpc.insecure_channel(server.address["grpc"], CHANNEL_OPTIONS) as channel,
        pytest.raises(grpc.RpcError, match="a health check's message has 5000 bytes") as caught,
    ):
        channel.unary_unary("/inference.GRPCInferenceService/ServerLive")(bytes(5000), TIMEOUT)
    assert "--max" not in caught.value.details()


@pytest.mark.parametrize("address", ["0.0.0.0", "[::]"])
def test_every_address_means_both_families_as_in_triton(tmp_path, address):
    hosts = ["127.0.0.1", "::1"] if has_ipv6_loopback() else ["127.0.0.1"]
    address = address if len(hosts) > 1 else "0.0.0.0"
    with Server(tmp_path, [], [f"--grpc-address={address}", "--api-key=k"]) as server:
        for host in hosts:
            target = f"{f'[{host}]' if ':' in host else host}:{server.ports['grpc']}"
            with grpc.insecure_channel(target, CHANNEL_OPTIONS) as channel:
                live = channel.unary_unary("/inference.GRPCInferenceService/ServerLive")
                assert service_pb2.ServerLiveResponse.FromString(live(b"", TIMEOUT)).live


def has_ipv6_loopback():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize("entry", [("x-note", "padded "), ("connection", "close")])
def test_metadata_that_http2_forbids_fails_its_call_and_is_explained(server, entry):
    def times_found():
        found = server.findings("malformed_request")
        return sum(each["count"] for each in found if "PROTOCOL_ERROR" in each["message"])

    before = times_found()
    with pytest.raises(grpc.RpcError):
        server.stub.ServerLive(service_pb2.ServerLiveRequest(), TIMEOUT, metadata=[entry])

    assert server.stub.ServerLive(service_pb2.ServerLiveRequest(), TIMEOUT).live
    assert times_found() == before + 1
