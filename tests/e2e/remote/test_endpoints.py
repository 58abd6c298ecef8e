"""Endpoints that come, go and are not what the config says."""

import asyncio
import subprocess

import pytest

from clearspan.models.remote import endpoints
from harness import LENIENT, Client, Server, ints, probe, rejected, scale, wait_until
from harness.launch import CLEARSPAN, HOST, SERVICES, free_port
from harness.remotes import NUMBERS, remote

ONE = {"IN": ints([1])}


def test_a_model_is_ready_only_while_a_node_is(tmp_path):
    ports = {service: free_port() for service in SERVICES}
    model = remote("double", [f"{HOST}:{ports['grpc']}"], NUMBERS)

    with Server(tmp_path / "gateway", [model], LENIENT) as server, Client(server, "http") as client:
        for _ in range(2):
            wait_until(lambda: not server.model_ready("double"), "the model is down")
            with rejected(503, naming=f"{HOST}:{ports['grpc']}"):
                client.infer("double", ONE)
            with Server(tmp_path / "node", [scale("double", 2)], ports=ports):
                wait_until(lambda: server.model_ready("double"), "the model is up")
                assert client.infer("double", ONE).lists() == {"OUT": [2]}


def test_a_sequence_whose_node_is_lost_is_told_so(tmp_path):
    model = probe("probe", "sequence_batching { max_sequence_idle_microseconds: 60000000 }")
    with (
        Server(tmp_path / "node", [model]) as node,
        Server(tmp_path / "gateway", [remote("probe", [node])]) as server,
        Client(server, "http") as client,
    ):
        client.infer("probe", ONE, sequence_id=7, sequence_start=True)
        node.process.kill()
        wait_until(lambda: not server.model_ready("probe"), "the model is down")

        with rejected(400, naming="sequence 7"):
            client.infer("probe", ONE, sequence_id=7)


def test_a_load_that_needs_the_remotes_tensors_says_what_it_found(tmp_path):
    with Server(tmp_path / "node", []) as node:
        models = [
            remote("absent", [node], connect_secs="0.1"),
            remote("wrong_port", [node.address["http"]], connect_secs="0.1"),
        ]
        with Server(tmp_path / "gateway", models, LENIENT) as server:
            (absent,), (wrong_port,) = (server.findings(model=m.name) for m in models)

    assert absent["severity"] == "error" and "`absent` is not ready" in absent["message"]
    assert node.address["http"] in wrong_port["message"] and "gRPC" in wrong_port["hint"]


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (remote("m", []), "it names none"),
        (remote("m", ["http://engines:8001"]), "`http://engines:8001` is not HOST:PORT"),
        (remote("m", ["engines"]), "`engines` is not HOST:PORT"),
        (remote("m", ["engines:8001"], TLS="true"), "did you mean `tls`?"),
        (remote("m", ["engines:8001"], tls_client_key="key.pem"), "half of a client certificate"),
    ],
)
def test_check_finds_a_bad_parameter(tmp_path, model, expected):
    model.write(tmp_path)

    result = subprocess.run([CLEARSPAN, "check", tmp_path], capture_output=True, text=True)

    assert result.returncode == 1 and expected in result.stdout


def test_a_name_is_resolved_again_as_its_addresses_change(tmp_path, monkeypatch):
    """DNS is the one part that is not real: a test cannot make a name move."""
    addresses = set()

    async def resolve(_host, _port):
        return addresses.copy()

    async def follow(steps):
        found = endpoints.Endpoints(endpoints.Target((("engines", 8001),), "double"), print)
        try:
            for wanted in steps:
                addresses.clear()
                addresses.update(node.address["grpc"] for node in wanted)
                async with asyncio.timeout(60):
                    while {endpoint.address for endpoint in found.ready()} != addresses:
                        await asyncio.sleep(0.02)
                assert len(found) == len(wanted)
        finally:
            await found.close()

    monkeypatch.setattr(endpoints, "resolve", resolve)
    monkeypatch.setattr(endpoints, "_RESOLVE_SECS", 0.05)
    with (
        Server(tmp_path / "a", [scale("double", 2)]) as a,
        Server(tmp_path / "b", [scale("double", 2)]) as b,
    ):
        asyncio.run(follow([[a], [a, b], [b], [a]]))
