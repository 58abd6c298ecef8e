"""TLS and mutual TLS on both protocols, with real clients."""

import json
import socket
import ssl
import subprocess
import time

import grpc
import httpx
import numpy as np
import pytest
from tritonclient.grpc import service_pb2_grpc

from harness import LENIENT, TIMEOUT, Model, Server, grpc_request, inp, ints, out, wait_until
from harness.certificates import make_certificate, make_mutual_tls_certificates
from harness.launch import CLEARSPAN
from harness.remotes import remote
from harness.server import CHANNEL_OPTIONS

MODELS = [Model("echo", "echo.py", inp("IN_X", "INT32", [-1]) + out("OUT_X", "INT32", [-1]))]


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    """A CA, a server and a client that it signed, and a stranger that signed itself."""
    folder = tmp_path_factory.mktemp("pki")
    make_mutual_tls_certificates(folder)
    make_certificate(folder, "stranger")
    return folder


def tls_flags(pki, switch):
    flags = [switch, f"server-cert={pki}/server.crt", f"server-key={pki}/server.key"]
    flags += [f"root-cert={pki}/ca.crt"] if "mutual" in switch else []
    return [f"--{port}-{flag}" for port in ("http", "grpc") for flag in flags]


def context(pki, identity=None):
    made = ssl.create_default_context(cafile=pki / "ca.crt")
    if identity:
        made.load_cert_chain(pki / f"{identity}.crt", pki / f"{identity}.key")
    return made


def https(server, pki, identity=None):
    url = f"https://{server.address['http']}"
    return httpx.Client(
        base_url=url, verify=context(pki, identity), timeout=TIMEOUT, trust_env=False
    )


def start(directory, pki, switch, *flags):
    server = Server(directory, MODELS, [*tls_flags(pki, switch), *flags])
    server.plain_http, server.http = server.http, https(server, pki, "client")
    return server


@pytest.fixture(scope="module")
def secure(tmp_path_factory, pki):
    with start(tmp_path_factory.mktemp("secure"), pki, "use-ssl=true") as server:
        yield server


@pytest.fixture(scope="module")
def mutual(tmp_path_factory, pki):
    with start(tmp_path_factory.mktemp("mutual"), pki, "use-ssl-mutual=1") as server:
        yield server


def echo_over_grpc(server, pki, identity=None):
    files = ["ca.crt", *([f"{identity}.key", f"{identity}.crt"] if identity else [])]
    credentials = grpc.ssl_channel_credentials(*((pki / name).read_bytes() for name in files))
    with grpc.secure_channel(server.address["grpc"], credentials, CHANNEL_OPTIONS) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        reply = stub.ModelInfer(grpc_request("echo", {"IN_X": ints([7])}), TIMEOUT)
    return np.frombuffer(reply.raw_output_contents[0], np.int32).tolist()


def test_a_large_tensor_and_a_stream_pass_through_https(secure, pki):
    data = np.arange(3 << 20, dtype=np.int32).tobytes()
    with https(secure, pki) as client:
        raw = {"inference-header-content-length": "0", "accept-encoding": "identity"}
        answer = client.post("/v2/models/echo/infer", content=data, headers=raw)
        events = client.post("/v2/models/echo/generate_stream", json={"IN_X": [1, 2]})
    assert answer.content.endswith(data)
    assert json.loads(events.text.removeprefix("data:"))["OUT_X"] == [1, 2]


def test_grpc_is_served_over_tls(secure, pki):
    assert echo_over_grpc(secure, pki) == [7]


def test_plain_text_is_not_served(secure):
    refusal = secure.plain_http.get("/v2/health/live")
    assert refusal.status_code == 400 and "https://" in refusal.json()["hint"]
    with pytest.raises(grpc.RpcError, match="requires TLS"):
        secure.stub.ModelInfer(grpc_request("echo", {"IN_X": ints([7])}), TIMEOUT)
    assert not secure.findings("internal_error")
    assert "--grpc-use-ssl" in secure.findings("wrong_protocol")[0]["hint"]


def test_a_tls_client_on_the_other_tls_port_is_sent_to_its_own(secure, pki):
    refusal = secure.http.get(f"https://{secure.address['grpc']}/v2")
    assert refusal.json()["error"].endswith(f"HTTP is on port {secure.ports['http']}")

    credentials = grpc.ssl_channel_credentials((pki / "ca.crt").read_bytes())
    with grpc.secure_channel(secure.address["http"], credentials, CHANNEL_OPTIONS) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        with pytest.raises(grpc.RpcError):
            stub.ModelInfer(grpc_request("echo", {"IN_X": ints([7])}), TIMEOUT)
    found = secure.findings("wrong_protocol")[0]
    assert found["message"].endswith(f"gRPC is on port {secure.ports['grpc']}")


def test_mutual_tls_serves_a_client_that_the_ca_signed(mutual, pki):
    assert mutual.http.get("/v2/models/echo").json()["name"] == "echo"
    assert echo_over_grpc(mutual, pki, "client") == [7]
    assert not mutual.findings("wrong_protocol")


@pytest.mark.parametrize("identity", [None, "stranger"])
def test_mutual_tls_refuses_any_other(mutual, pki, identity):
    with https(mutual, pki, identity) as client, pytest.raises((httpx.HTTPError, ssl.SSLError)):
        client.get("/v2/health/live")
    with pytest.raises(grpc.RpcError):
        echo_over_grpc(mutual, pki, identity)


def test_the_cli_reads_over_https(secure, pki):
    span_id = secure.http.post("/v2/models/echo/generate", json={}).headers["x-span-id"]
    command = [CLEARSPAN, "why", span_id, "--url", f"https://{secure.address['http']}"]
    env = secure.env | {"SSL_CERT_FILE": str(pki / "ca.crt")}
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=TIMEOUT)
    assert "input_missing" in result.stdout, result.stderr


def test_a_remote_model_presents_its_certificate_and_its_key(tmp_path, pki):
    roots = {"tls_root_cert": pki / "ca.crt", "remote_model": "echo"}
    identity = {"tls_client_cert": pki / "client.crt", "tls_client_key": pki / "client.key"}
    config = inp("IN_X", "INT32", [-1]) + out("OUT_X", "INT32", [-1])
    with start(tmp_path / "node", pki, "use-ssl-mutual", "--api-key=right-key") as node:
        models = [
            remote("good", [node], config, **roots, **identity, api_key_env="RIGHT"),
            remote("wrong_key", [node], config, **roots, **identity, api_key_env="WRONG"),
            remote("anonymous", [node], config, **roots, api_key_env="RIGHT"),
        ]
        env = {"RIGHT": "right-key", "WRONG": "wrong-key"}
        with Server(tmp_path / "gateway", models, LENIENT, env=env) as gateway:
            wait_until(lambda: gateway.model_ready("good"), "the remote model is ready")
            answer = gateway.http.post("/v2/models/good/generate", json={"IN_X": 7})
            assert answer.json()["OUT_X"] == 7
            refused = wait_until(lambda: gateway.findings(model="wrong_key"), "it says why")
            wait_until(lambda: gateway.findings(model="anonymous"), "it says why")
            assert "API key" in refused[0]["message"]
            assert not gateway.model_ready("wrong_key") and not gateway.model_ready("anonymous")
            assert "right-key" not in gateway.log() and "wrong-key" not in gateway.log()


def test_idle_and_unfinished_tls_connections_do_not_hold_up_a_shutdown(tmp_path, pki):
    with start(tmp_path, pki, "use-ssl") as server:
        address = ("127.0.0.1", server.ports["http"])
        with (
            socket.create_connection(address),
            context(pki).wrap_socket(socket.create_connection(address), server_hostname=address[0]),
        ):
            began = time.monotonic()
            server.process.terminate()
            wait_until(lambda: server.process.poll() is not None, "the server exits")
            assert (server.process.returncode, time.monotonic() - began < 25) == (0, True)


@pytest.mark.parametrize(
    ("flag", "file", "complaint"),
    [
        ("--grpc-server-key", "client.key", "not a PEM certificate and its key"),
        ("--http-server-cert", "absent.crt", "No such file"),
        ("--grpc-root-cert", "ca.key", "no PEM certificate"),
    ],
)
def test_a_bad_file_stops_the_start_and_is_named(tmp_path, pki, flag, file, complaint):
    server = Server(tmp_path, [], [*tls_flags(pki, "use-ssl-mutual"), f"{flag}={pki / file}"])
    server.reap(TIMEOUT)
    assert server.process.returncode == 1
    assert f"{flag} {pki / file}" in server.log() and complaint in server.log()
