"""What probes and clients are told while a model loads, serves, and fails to restart."""

from pathlib import Path

import pytest

from clearspan_engines.protocol import llm
from harness import DECOUPLED, Server, inp, out, param, python_model, wait_until
from harness.remotes import remote

# Its load waits at a gate, and fails if the gate is marked as broken. A request kills it.
SOURCE = """
import json, os

import support

class TritonPythonModel:
    def initialize(self, args):
        gate = json.loads(args["model_config"])["parameters"]["gate"]["string_value"]
        if os.path.exists(f"{gate}.broken"):
            raise RuntimeError("its weights are gone")
        support.wait_at(gate)

    def execute(self, requests):
        os._exit(1)
"""
LLM_CONFIG = DECOUPLED + "".join(
    declare(name, datatype.replace("BYTES", "STRING"), [size], extra)
    for declare, tensors, extra in ((inp, llm.INPUTS, "optional: true"), (out, llm.OUTPUTS, ""))
    for name, (datatype, size) in tensors.items()
)
TENSOR = {"name": "text_input", "datatype": "BYTES", "shape": [1], "data": ["Hello"]}
REQUESTS = {
    "/v2/models/llm/infer": {"inputs": [TENSOR]},
    "/v2/models/llm/generate": {"text_input": "Hello"},
    "/v2/models/llm/generate_stream": {"text_input": "Hello"},
    "/v1/completions": {"model": "llm", "prompt": "Hello"},
    "/v1/chat/completions": {"model": "llm", "messages": [{"role": "user", "content": "Hello"}]},
}


@pytest.fixture
def loading(tmp_path, gate):
    """A server whose only model is held in its load."""
    model = python_model("llm", LLM_CONFIG + param("gate", gate.path), SOURCE)
    server = Server(tmp_path / "node", [model])
    try:
        server.wait_started("live")
        gate.wait_for("entered")
        yield server
    finally:
        gate.open()
        server.__exit__()


def assert_asks_to_retry(response, code):
    assert response.status_code == 503, response.text
    assert 1 <= int(response.headers["retry-after"]) <= 60
    assert f'"code":"{code}"' in response.text


def test_a_loading_model_is_not_healthy_and_every_route_says_when_to_retry(loading, gate):
    assert loading.http.get("/health").status_code == 503
    assert_asks_to_retry(loading.http.get("/v2/models/llm"), "model_unavailable")
    for path, body in REQUESTS.items():
        assert_asks_to_retry(loading.http.post(path, json=body), "model_unavailable")

    gate.open()
    loading.wait_started()

    assert loading.http.get("/health").status_code == 200


def test_so_does_a_model_whose_restart_failed_and_a_gateway_before_it(loading, gate, tmp_path):
    gate.open()
    loading.wait_started()
    path = "/v2/models/llm/generate"
    with Server(tmp_path / "gateway", [remote("llm", [loading])]) as gateway:
        Path(f"{gate.path}.broken").touch()
        crash = loading.http.post(path, json=REQUESTS[path])
        assert (crash.status_code, crash.headers.get("retry-after")) == (500, None)

        for each, body in REQUESTS.items():
            if not each.endswith("/infer"):  # That route takes no decoupled model.
                assert_asks_to_retry(loading.http.post(each, json=body), "model_unavailable")
        assert loading.http.get("/health").status_code == 503
        wait_until(lambda: gateway.http.get("/health").status_code == 503, "the gateway knows")
        assert_asks_to_retry(gateway.http.post(path, json=REQUESTS[path]), "remote_unavailable")
