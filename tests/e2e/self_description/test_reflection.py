"""gRPC server reflection, with grpcurl, grpcio's own client, and one that shows every frame."""

import gzip
import json
import struct
import subprocess

import grpc
import pytest
from google.protobuf import descriptor_pool, message_factory
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest as Request
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionResponse as Response

from e2e.grpc_transport.peer import Peer, framed
from harness import DECOUPLED, NUMBERS, TIMEOUT, Model, Server, scale
from harness.certificates import AUTHORITY, SIGNED, make_certificate
from harness.needs import program
from harness.server import CHANNEL_OPTIONS
from parsers.http2 import prefixed

MODELS = [scale("double", 2), Model("repeat", "repeat.py", NUMBERS + DECOUPLED)]
FLAGS = ["--half-sent-secs=2"]
INFERENCE = "inference.GRPCInferenceService"
V1, V1ALPHA = (f"grpc.reflection.{version}.ServerReflection" for version in ("v1", "v1alpha"))
SERVICES = ["grpc.health.v1.Health", V1, V1ALPHA, INFERENCE]
LIST, DESCRIBE = Request(list_services=""), Request(file_containing_symbol=INFERENCE)
KEY = "authorization: Bearer key-51c0"
READER = "triton-grpc-protocol-reader: value-77ab"


def grpcurl(server, *arguments, options=("-plaintext",), data=None):
    options = [*options, *(["-d", json.dumps(data)] if data else [])]
    command = [program("grpcurl"), *options, server.address["grpc"], *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)


def numbers(model, *values):
    tensor = {"name": "IN", "datatype": "INT32", "shape": [len(values)]}
    return {"model_name": model, "inputs": [tensor | {"contents": {"int_contents": values}}]}


def open_call(peer, service=V1, **metadata):
    return peer.open(metadata={":path": f"/{service}/ServerReflectionInfo"} | metadata)


def ask(server, data, service=V1, **metadata):
    with Peer(server) as peer:
        stream = open_call(peer, service, **metadata)
        peer.send(stream, data)
        return peer.answer(stream)


def responses(answer):
    return [Response.FromString(message) for message in answer.messages()]


def compressed(data):
    packed = gzip.compress(data)
    return struct.pack(">BI", 1, len(packed)) + packed


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """A server with TLS, a key, restricted metadata, compression and two front ends."""
    folder = tmp_path_factory.mktemp("guarded")
    make_certificate(folder, "ca", AUTHORITY)
    make_certificate(folder, "server", f"{SIGNED} -addext subjectAltName=IP:127.0.0.1")
    flags = ["--grpc-use-ssl", "--grpc-server-cert=server.crt", "--grpc-server-key=server.key"]
    flags += ["--api-key=key-51c0", "--grpc-restricted-protocol=metadata:reader=value-77ab"]
    flags += ["--frontends=2", "--grpc-infer-response-compression-level=low"]
    with Server(folder, MODELS[:1], flags) as server:
        yield server


def test_grpcurl_lists_the_services_and_describes_each(server):
    assert grpcurl(server, "list").stdout.split() == SERVICES

    described = grpcurl(server, "describe").stdout
    assert all(f"{service} is a service" in described for service in SERVICES)
    assert "( stream .grpc.reflection.v1.ServerReflectionRequest )" in described


@pytest.mark.parametrize(
    ("symbol", "expected"),
    [
        (f"{INFERENCE}.ModelInfer", "( .inference.ModelInferRequest )"),
        ("inference.ModelInferRequest.InferInputTensor", "repeated int64 shape = 3"),
        ("inference.ModelConfig.max_batch_size", "int32 max_batch_size = 4"),
        ("inference.DataType", "TYPE_BF16"),
    ],
)
def test_grpcurl_describes_any_kind_of_symbol(server, symbol, expected):
    assert expected in grpcurl(server, "describe", symbol).stdout


def test_grpcurl_calls_inference_a_stream_and_the_health_service(server):
    unary = grpcurl(server, f"{INFERENCE}/ModelInfer", data=numbers("double", 21))
    stream = grpcurl(server, f"{INFERENCE}/ModelStreamInfer", data=numbers("repeat", 1, 2, 3))
    health = grpcurl(server, "grpc.health.v1.Health/Check")

    assert json.loads(unary.stdout)["rawOutputContents"] == ["KgAAAA=="]
    assert stream.stdout.count("rawOutputContents") == 3
    assert json.loads(health.stdout) == {"status": "SERVING"}
    assert server.findings("unknown_route") == []


def test_grpcurl_can_print_an_errors_details(server):
    failed = grpcurl(server, f"{INFERENCE}/ModelInfer", data=numbers("dobule", 1))

    assert '"reason": "unknown_model"' in failed.stderr


def test_grpcios_client_builds_messages_that_the_server_takes(server):
    with grpc.insecure_channel(server.address["grpc"], CHANNEL_OPTIONS) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        pool = descriptor_pool.DescriptorPool(database)
        method = pool.FindServiceByName(INFERENCE).methods_by_name["ModelConfig"]
        request, response = map(
            message_factory.GetMessageClass, (method.input_type, method.output_type)
        )
        call = channel.unary_unary(f"/{INFERENCE}/ModelConfig")
        answer = call(request(name="double").SerializeToString(), TIMEOUT)

        assert database.get_services() == SERVICES
        assert response.FromString(answer).config.backend == "python"


@pytest.mark.parametrize("service", [V1, V1ALPHA])
def test_what_is_unknown_is_answered_in_order_and_leaves_the_stream_open(server, service):
    requests = [
        Request(file_containing_symbol="inference.Nothing"),
        Request(file_containing_symbol="\0é."),
        Request(file_by_filename="nothing.proto"),
        # The server's process has loaded this file, but no service uses it.
        Request(file_by_filename="google/rpc/status.proto"),
        Request(file_containing_extension={"containing_type": "inference.ModelConfig"}),
        Request(all_extension_numbers_of_type="nothing"),
        Request(),
        Request(all_extension_numbers_of_type="inference.ModelConfig"),
        LIST,
    ]
    answer = ask(server, b"".join(map(framed, requests)), service)

    assert [each.error_response.error_code for each in responses(answer)] == [5] * 6 + [3, 0, 0]
    assert answer.status == 0


def test_a_call_with_no_request_ends_well(server):
    assert ask(server, b"").status == 0


def test_a_compressed_request_is_read(server):
    answer = ask(server, compressed(LIST.SerializeToString()), **{"grpc-encoding": "gzip"})

    assert len(responses(answer)[0].list_services_response.service) == len(SERVICES)


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (prefixed(b"\xff\xff"), "is not a ServerReflectionRequest"),
        (prefixed(b"\x22\x01\xff"), "is not a ServerReflectionRequest"),
        (framed(Request(file_by_filename="x" * 5000)), "has 5003 bytes, more than 4096"),
        (compressed(bytes(1 << 20)), "unpacks to more than 4096 bytes"),
        (b"\x01\0\0\0\x02no", "is not whole gzip"),
        (framed(DESCRIBE)[:-1], "ended in the middle of a message"),
    ],
    ids=["not protobuf", "not UTF-8", "long", "long when unpacked", "not gzip", "cut short"],
)
def test_a_bad_message_ends_the_call_after_the_earlier_answers(server, data, problem):
    answer = ask(server, framed(LIST) + data, **{"grpc-encoding": "gzip"})

    assert (answer.status, len(responses(answer))) == (3, 1)
    assert problem in answer.problem
    assert server.findings("internal_error") == []


def test_many_requests_at_once_are_all_answered(server):
    answer = ask(server, framed(DESCRIBE) * 150)

    assert (answer.status, len(list(answer.messages()))) == (0, 150)


def test_a_client_that_does_not_read_is_not_read_and_then_loses_its_call(server):
    """The bad message at the end would be recorded if the server read that far."""
    with Peer(server, is_generous=False) as peer:
        stream = open_call(peer)
        peer.send(stream, framed(DESCRIBE) * 100 + prefixed(b"\xff" * 77), end=False)

        assert peer.answer(stream).reset is not None
    assert not [finding for finding in server.findings() if "77 bytes" in finding["message"]]


@pytest.mark.parametrize("frontends", [0, 2])
def test_an_open_call_does_not_hold_up_a_server_that_stops(tmp_path, frontends):
    flags = ["--exit-timeout-secs=600", f"--frontends={frontends}"]
    with Server(tmp_path, [], flags) as server, Peer(server) as peer:
        stream = open_call(peer)
        peer.send(stream, framed(LIST), end=False)
        peer.wait(lambda: responses(peer.answers[stream]))
        server.terminate()

        answer = peer.answer(stream)
        assert answer.status == 14 and "the server is stopping" in answer.problem
        peer.last_words()
        assert server.process.wait(TIMEOUT) == 0


def test_it_needs_what_metadata_needs_and_works_with_tls_and_front_ends(guarded):
    def run(*headers):
        options = ["-cacert", guarded.directory / "ca.crt", *(f"-H={each}" for each in headers)]
        method, data = f"{INFERENCE}/ModelInfer", numbers("double", 21)
        return grpcurl(guarded, method, options=options, data=data)

    assert "Unauthenticated" in run(READER).stderr
    assert "the protocol `metadata` is restricted" in run(KEY).stderr
    assert "KgAAAA==" in run(KEY, READER).stdout
