"""Wrong ports and failed management calls are recorded, and hints reach every kind of client."""

import socket
import ssl

import grpc
import httpx
import numpy as np
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from harness import (
    NUMBERS,
    TIMEOUT,
    Client,
    Server,
    grpc_request,
    ints,
    param,
    python_model,
    rejected,
    scale,
    wait_until,
)
from harness.server import CHANNEL_OPTIONS

SEQUENCES = """sequence_batching { control_input {
  name: "FIRST" control { kind: CONTROL_SEQUENCE_START int32_false_true: [0, 1] }
} }"""
MODELS = [
    scale("double", 2),
    scale("counter", 1, SEQUENCES),
    python_model("reader", NUMBERS, 'open("vocab.txt")', files={"1/vocab.txt": ""}),
    scale("packed", 1, param("EXECUTION_ENV_PATH", "env.tar.gz"), files={"env.tar.gz": ""}),
]
PROTOCOLS = pytest.mark.parametrize("protocol", ["http", "grpc"])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--model-control-mode=explicit", "--strict-readiness=false"]
    flags += ["--load-model=double", "--load-model=counter"]
    with Server(tmp_path_factory.mktemp("outside"), MODELS, flags) as server:
        yield server


def count(server, code=None):
    return sum(finding["count"] for finding in server.findings(code))


def latest(server):
    return server.findings()[0]


def grpc_client(server, port, **options):
    address = server.address[port]
    return tritonclient.grpc.InferenceServerClient(address, channel_args=CHANNEL_OPTIONS, **options)


@pytest.mark.parametrize("port", ["http", "metrics"])
def test_a_grpc_client_on_another_port_is_told_the_right_one(server, port):
    right, before = f"gRPC is on port {server.ports['grpc']}", count(server, "wrong_protocol")
    tensor = tritonclient.grpc.InferInput("IN", [1 << 20], "INT32")
    tensor.set_data_from_numpy(np.zeros(1 << 20, np.int32))

    with grpc_client(server, port) as client:
        with rejected("UNAVAILABLE", naming=right):
            client.is_server_live(client_timeout=TIMEOUT)
        with rejected("UNAVAILABLE", naming=right):
            client.infer("double", [tensor], client_timeout=TIMEOUT)

    assert count(server, "wrong_protocol") == before + 2
    assert right in latest(server)["message"] and latest(server)["context"]["peer"]


@pytest.mark.parametrize(
    ("port", "path", "status", "right"),
    [
        ("grpc", "/v2/models/double/infer", 400, "http"),
        ("grpc", "/metrics", 400, "metrics"),
        ("metrics", "/v2/models/double/infer", 404, "http"),
        ("http", "/metrics", 404, "metrics"),
    ],
)
def test_an_http_client_on_another_port_is_told_the_right_one(server, port, path, status, right):
    response = server.http.post(f"http://{server.address[port]}{path}", content=bytes(1 << 20))

    assert (response.status_code, response.json()["code"]) == (status, "wrong_protocol")
    assert response.json()["error"].endswith(f"is on port {server.ports[right]}")
    assert latest(server)["message"] == response.json()["error"]


def test_tls_on_a_plain_port_names_the_flag(server):
    with pytest.raises(httpx.ConnectError):
        server.http.get(f"https://{server.address['http']}/v2")
    assert "--http-use-ssl" in latest(server)["hint"]

    with grpc_client(server, "grpc", ssl=True) as client, rejected("UNAVAILABLE"):
        client.is_server_live(client_timeout=TIMEOUT)
    assert "--grpc-use-ssl" in latest(server)["hint"]


def test_repeats_are_one_entry_and_a_client_that_stays_is_dropped(server):
    def connect():
        connection = socket.create_connection(("127.0.0.1", server.ports["metrics"]), TIMEOUT)
        with pytest.raises(ssl.SSLError):
            ssl.create_default_context().wrap_socket(connection.dup(), server_hostname="host")
        return connection

    def is_dropped():
        try:
            lingering.send(b"x")
        except OSError:
            return True

    with connect() as lingering:
        entries = len(server.findings())
        for _ in range(5):
            connect().close()
        assert len(server.findings()) == entries and latest(server)["count"] == 6
        wait_until(is_dropped, "the server closes the connection")


def test_probes_and_polling_are_silent(server):
    before = count(server)

    for port in server.ports.values():
        socket.create_connection(("127.0.0.1", port), TIMEOUT).close()
    for port in ("http", "metrics"):
        assert server.http.get(f"http://{server.address[port]}/healthz").status_code == 404
    for protocol in ("http", "grpc"):
        with Client(server, protocol) as client:
            assert client.raw.is_server_ready() and not client.raw.is_model_ready("absent")
            client.raw.unregister_system_shared_memory("absent")
            client.raw.unregister_cuda_shared_memory()
            client.raw.unload_model("absent")
            for ask in ("model_metadata", "model_config", "inference_statistics", "trace_settings"):
                with rejected():
                    getattr(client.raw, f"get_{ask}")("absent")
            with rejected():
                client.raw.get_system_shared_memory_status("absent")

    assert count(server) == before


@PROTOCOLS
@pytest.mark.parametrize(
    ("method", "arguments", "code"),
    [
        ("register_system_shared_memory", ("frames", "/absent-key", 8), "shared_memory_invalid"),
        ("register_cuda_shared_memory", ("frames", b"AAAA", 0, 8), "feature_unavailable"),
        ("load_model", ("doubel",), "unknown_model"),
        ("load_model", ("reader",), "load_failed"),
        ("update_trace_settings", ("double", {"trace_rate": "often"}), "malformed_request"),
        ("update_log_settings", ({"log_format": "xml"},), "malformed_request"),
    ],
)
def test_a_failed_management_call_is_recorded_once(server, protocol, method, arguments, code):
    before = count(server)
    if method == "register_cuda_shared_memory" and protocol == "http":
        arguments = ("frames", "AAAA", 0, 8)

    with Client(server, protocol) as client, pytest.raises(InferenceServerException) as caught:
        getattr(client.raw, method)(*arguments)

    assert (count(server), latest(server)["code"]) == (before + 1, code)
    assert protocol == "http" or latest(server)["hint"] in str(caught.value)


@pytest.mark.parametrize(
    ("model", "advice"),
    [
        ("reader", "repository/reader/1/vocab.txt"),
        ("packed", "$$TRITON_MODEL_DIRECTORY/env.tar.gz"),
    ],
)
def test_a_relative_path_leads_to_the_file_in_the_models_folder(server, model, advice):
    response = server.http.post(f"/v2/repository/models/{model}/load")

    assert advice in response.json()["hint"] and "working directory" in response.text
    assert str(server.repository) not in response.text


def test_a_control_sent_as_a_tensor_leads_to_the_parameters_on_calls_and_streams(server):
    request = grpc_request("counter", {"IN": ints([1]), "FIRST": ints([1])})

    with pytest.raises(grpc.RpcError) as caught:
        server.stub.ModelInfer(request, TIMEOUT)
    (streamed,) = server.stub.ModelStreamInfer(iter([request]), TIMEOUT)

    for text in (caught.value.details(), streamed.error_message):
        assert "`sequence_start`" in text.partition("; hint: ")[2].partition(" (clearspan why")[0]


def test_another_unknown_tensor_is_not_taken_for_a_control(server):
    with pytest.raises(grpc.RpcError) as caught:
        server.stub.ModelInfer(grpc_request("counter", {"INN": ints([1])}), TIMEOUT)

    assert "hint: did you mean `IN`?" in caught.value.details()
