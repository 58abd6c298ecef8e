"""The HTTP port behind nginx and haproxy, with their default buffering and connection reuse."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from harness import DECOUPLED, NUMBERS, TIMEOUT, python_model, scale
from harness.launch import HOST, free_port
from harness.needs import program
from harness.openai_models import whole_request_model
from harness.services import service

TWO_EVENTS = """
import support

class TritonPythonModel:
    def execute(self, requests):
        sender = requests[0].get_response_sender()
        for number in (1, 2):
            tensor = pb_utils.Tensor("OUT", np.array([number], np.int32))
            sender.send(pb_utils.InferenceResponse([tensor]))
            support.wait_at(support.parameters(requests[0])["gate"])
        sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
MODELS = [
    scale("double", 2),
    python_model("events", NUMBERS + DECOUPLED, TWO_EVENTS),
    whole_request_model("llm"),
]
FLAGS = ["--api-key=right", "--max-request-bytes=16MiB"]
GENERATE = "/v2/models/double/generate"

# By default nginx speaks HTTP/1.0 to its upstream, with a new connection for each request.
NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {}
http {
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    client_max_body_size 0;
    upstream backend { server UPSTREAM; keepalive 4; }
    server { listen ADDRESS; location / { proxy_pass http://backend; OPTIONS } }
}
"""
REUSING = 'proxy_http_version 1.1; proxy_set_header Connection ""; proxy_request_buffering off;'
HAPROXY = """
defaults
    mode http
    timeout connect 60s
    timeout client 60s
    timeout server 60s
listen clearspan
    bind ADDRESS
    option httpchk GET /v2/health/ready
    server only UPSTREAM check
"""
RUN_NGINX = ["nginx", "-p", ".", "-e", "stderr", "-c"]
PROXIES = {
    "nginx": (RUN_NGINX, NGINX.replace("OPTIONS", "")),
    "nginx_reusing": (RUN_NGINX, NGINX.replace("OPTIONS", REUSING)),
    "haproxy": (["haproxy", "-db", "-f"], HAPROXY),
}


@pytest.fixture(scope="module", params=PROXIES)
def proxied(request, server, tmp_path_factory):
    """A client that reaches the server through the proxy."""
    (name, *arguments), config = PROXIES[request.param]
    directory, address = tmp_path_factory.mktemp(request.param), f"{HOST}:{free_port()}"
    file = directory / "proxy.conf"
    file.write_text(config.replace("ADDRESS", address).replace("UPSTREAM", server.address["http"]))
    url, key = f"http://{address}", {"Authorization": "Bearer right"}
    with (
        service(directory, [program(name), *arguments, file], f"{url}/v2/health/ready"),
        httpx.Client(base_url=url, headers=key, timeout=TIMEOUT, trust_env=False) as client,
    ):
        yield client


def double(client, number):
    return client.post(GENERATE, json={"IN": number}).json()["OUT"]


def test_concurrent_requests_on_kept_connections_get_their_own_answers(proxied):
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda number: double(proxied, number), range(100)))
    assert answers == list(range(0, 200, 2))


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_large_tensor_passes_both_ways(proxied, is_chunked):
    values = np.arange(3 << 20, dtype=np.int32)
    entry = {"name": "IN", "datatype": "INT32", "shape": [values.size]}
    entry["parameters"] = {"binary_data_size": values.nbytes}
    head = json.dumps({"inputs": [entry], "parameters": {"binary_data_output": True}}).encode()
    parts = [head, values.tobytes()]
    response = proxied.post(
        "/v2/models/double/infer",
        content=iter(parts) if is_chunked else b"".join(parts),
        headers={"Inference-Header-Content-Length": str(len(head)), "Expect": "100-continue"},
    )
    assert response.content.endswith((values * 2).tobytes())


@pytest.mark.parametrize(
    ("size", "headers", "code"),
    [
        (24 << 20, {}, "request_too_large"),
        (24 << 20, {"Expect": "100-continue"}, "request_too_large"),
        (12 << 20, {"Authorization": "Bearer wrong"}, "api_key_required"),
    ],
)
def test_an_early_refusal_arrives_and_the_next_request_is_served(proxied, size, headers, code):
    assert proxied.post(GENERATE, content=bytes(size), headers=headers).json()["code"] == code
    assert double(proxied, 1) == 2


def test_each_event_arrives_before_the_next_is_made(proxied, gate):
    path, fields = "/v2/models/events/generate_stream", {"IN": 0, **gate.parameters}
    with proxied.stream("POST", path, json=fields) as response:
        events = (json.loads(line[5:])["OUT"] for line in response.iter_lines() if line)
        assert next(events) == 1
        gate.open()
        assert list(events) == [2]


def test_each_chunk_of_a_chat_arrives_before_the_next_is_made(proxied, gate):
    pieces = ["data: 1\n\n", "data: [DONE]\n\n"]
    body = {"model": "llm", "type": "text/event-stream", "pieces": pieces, "gate": gate.path}
    with proxied.stream("POST", "/v1/chat/completions", json=body) as response:
        lines = filter(None, response.iter_lines())
        assert next(lines) == "data: 1"
        gate.open()
        assert list(lines) == ["data: [DONE]"]
