"""GET /openapi.json is valid, and true of what a real server takes, answers and refuses."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.shared_memory import SharedMemory

import pytest
from openapi_spec_validator import validate

from harness import DECOUPLED, NUMBERS, Model, Server, ensemble, probe, python_model, scale, step
from harness.openai_models import llm_config
from harness.openapi import Contract, closed, operations

# It has vLLM's tensors, so the gateway writes the OpenAI API's replies for it.
SPEAKS = """
class TritonPythonModel:
    def execute(self, requests):
        answer = {"text_output": "[0.5]", "finish_reason": "stop"}
        tensors = [pb_utils.Tensor(name, np.array([text], object)) for name, text in answer.items()]
        requests[0].get_response_sender().send(pb_utils.InferenceResponse(tensors), 1)
"""
FAILS = """
class TritonPythonModel:
    def execute(self, requests):
        raise ValueError("it broke")
"""
BATCHING = "max_batch_size: 4 dynamic_batching { priority_levels: 2 default_priority_level: 1 }"
MODELS = [
    scale("double", 2),
    probe("probe", BATCHING),
    Model("repeat", "repeat.py", NUMBERS + DECOUPLED),
    python_model("fails", NUMBERS, FAILS),
    python_model("llm", llm_config(lambda tensor: not tensor.startswith("openai_")), SPEAKS),
    ensemble("chain", NUMBERS, step("double", {"IN": "IN"}, {"OUT": "OUT"})),
]
FLAGS = ["--model-control-mode=explicit", "--load-model=*", "--capture=all"]
TENSOR = {"name": "IN", "datatype": "INT32", "shape": [1]}
INFER = {"inputs": [TENSOR | {"data": [3]}]}
CHAT = {"model": "llm", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
# Only vLLM itself answers these, and tests/e2e/llm checks its replies.
NEED_VLLM = {
    *("createResponse", "transcribe", "translate", "classify", "tokenize", "detokenize"),
    *("rerank", "rerankV1", "rerankV2", "score", "scoreV1"),
}
CREDENTIALS = {
    "apiKey": {"authorization": "Bearer key-4be1"},
    "debugToken": {"authorization": "Bearer token-90d3"},
    "restricted-admin": {"admin": "value-1c5f"},
    "restricted-caller": {"caller": "value-e27a"},
}


@pytest.fixture(scope="module")
def document(server):
    return server.http.get("/openapi.json").json()


@pytest.fixture
def contract(document):
    return Contract(closed(document))


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    flags = ["--api-key=key-4be1", "--debug-token=token-90d3", "--frontends=2"]
    flags += ["--http-restricted-api=metadata,model-repository,trace:admin=value-1c5f"]
    flags += ["--http-restricted-api=inference,logging:caller=value-e27a"]
    with Server(tmp_path_factory.mktemp("guarded"), [], flags) as server:
        yield server


@pytest.fixture
def region():
    memory = SharedMemory(create=True, size=64)
    yield memory
    memory.close()
    memory.unlink()


def url(server, document, path, **values):
    """Fill in a path's parameters, and choose the port that the document gives for it."""
    filled = re.sub(r"\{(\w+)\}", lambda match: values.get(match[1], "1"), path)
    for other in document["paths"][path].get("servers", ()):
        port = other["variables"]["port"]["default"]
        return other["url"].format(host="127.0.0.1", port=port) + filled
    return filled


def headers_for(*schemes):
    return {key: value for scheme in schemes for key, value in CREDENTIALS[scheme].items()}


def test_it_is_valid_and_self_contained(document):
    validate(document)

    assert all(
        ref.startswith("#/") for ref in re.findall(r'"\$ref": "(.*?)"', json.dumps(document))
    )
    assert all(operation["summary"] for *_, operation in operations(document))


def test_every_operation_succeeds_with_no_field_that_is_not_described(
    server, document, contract, region
):
    span_id = server.http.post("/v2/models/chain/infer", json=INFER).headers["x-span-id"]
    values = {"model": "double", "id": span_id, "span_id": span_id, "name": "llm"}
    bodies = {
        "infer": INFER | {"id": "a", "outputs": [{"name": "OUT"}], "parameters": {"mine": 1}},
        "generate": {"IN": [1, 2], "id": "b"},
        "generateStream": {"IN": 1},
        "createChatCompletion": CHAT,
        "createCompletion": {"model": "llm", "prompt": "Hi"},
        "createEmbeddings": {"model": "llm", "input": ["Hi"]},
        "repositoryIndex": {"ready": False},
        "registerRegion": {"key": f"/{region.name}", "byte_size": 64},
        "updateTraceSettings": {"trace_rate": "5", "trace_level": None},
        "updateLogSettings": {"log_info": True},
    }
    token = {"authorization": f"Bearer {server.token}"}

    def call(method, path, operation):
        id = operation["operationId"].removesuffix("ByVersion")
        needs_model = any(
            p["in"] == "query" and p["required"] for p in operation.get("parameters", ())
        )
        target = url(
            server, document, path, **values | ({"model": "probe"} if "oadModel" in id else {})
        )
        query = {"model": "chain"} if needs_model else {}
        response = server.http.request(
            method, target, json=bodies.get(id), params=query, headers=token
        )
        contract.check(response)

    # A region can be read only between its registration and its removal.
    order = {
        "registerRegion": -1,
        "unregisterRegions": 1,
        "unregisterRegion": 1,
        "unloadModel": 1,
        "loadModel": 2,
    }
    for each in sorted(operations(document), key=lambda each: order.get(each[2]["operationId"], 0)):
        call(*each)

    can_succeed = {o["operationId"] for *_, o in operations(document) if "200" in o["responses"]}
    assert contract.succeeded == can_succeed - NEED_VLLM


def test_every_operation_is_served_and_fails_as_described(server, document, contract):
    for method, path, operation in operations(document):
        target = url(server, document, path, model="none", name="none")
        body = {"json": ["not an object"]} if "requestBody" in operation else {}
        response = contract.check(server.http.request(method, target, **body))

        assert response.is_success or "there is no endpoint" not in response.text, path


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/chat/completions", CHAT | STREAM, 200),
        ("/v1/completions", {"prompt": "Hi"} | STREAM, 200),
        ("/v1/embeddings", {"input": "Hi", "encoding_format": "base64"}, 200),
        ("/v2/models/repeat/generate_stream", {"IN": [1, 2]}, 200),
        ("/v2/models/double/infer", INFER | {"parameters": {"binary_data_output": True}}, 200),
        ("/v2/models/fails/infer", INFER, 500),
        ("/v2/models/fails/generate_stream", {"IN": 1}, 500),
        ("/v1/chat/completions", CHAT | {"temprature": 1}, 400),
    ],
)
def test_streams_binary_tensors_and_models_errors(server, contract, path, body, status):
    response = server.http.post(path, json=body, headers={"accept": "text/event-stream"})

    assert contract.check(response).status_code == status


def test_the_debug_documents_of_a_failed_and_of_a_running_request(server, contract, gate):
    failed = server.http.post("/v2/models/fails/infer", json=INFER).json()["span_id"]
    held = {"inputs": [TENSOR | {"shape": [1, 1], "data": [1]}], "parameters": gate.parameters}
    paths = [f"/debug/traces/{failed}", "/debug/findings?bursts=true", "/debug/models?model=fails"]
    paths += ["/debug/running", "/debug/traces", "/debug/stats?by=step", "/v2/models/probe/config"]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(server.http.post, "/v2/models/probe/infer", json=held)
        try:
            gate.wait_for("entered")
            for path in paths:
                for headers in ({}, {"authorization": f"Bearer {server.token}"}):
                    assert contract.check(server.http.get(path, headers=headers)).is_success
        finally:
            gate.open()


def test_an_open_server_needs_credentials_only_where_it_says_so(server, document):
    for method, path, operation in operations(document):
        response = server.http.request(method, url(server, document, path, model="none"))

        assert (response.status_code != 401) == ({} in operation["security"]), path


def test_each_route_of_a_guarded_server_needs_just_the_credentials_that_it_lists(guarded):
    page = guarded.http.get("/openapi.json", headers=headers_for("apiKey", "restricted-admin"))
    document = page.json()
    contract = Contract(closed(document))
    validate(document)

    def status(method, path, schemes):
        target, headers = url(guarded, document, path), headers_for(*schemes)
        return contract.check(guarded.http.request(method, target, headers=headers)).status_code

    for method, path, operation in operations(document):
        (schemes,) = operation["security"]
        assert status(method, path, schemes) not in (401, 403), path
        for scheme in schemes:
            assert status(method, path, schemes.keys() - {scheme}) in (401, 403), (path, scheme)
    assert not re.search(r"key-4be1|token-90d3|value-1c5f|value-e27a", page.text)


def test_the_metrics_port_says_where_the_document_is(server):
    response = server.http.get(f"http://{server.address['metrics']}/openapi.json")

    assert f"HTTP is on port {server.ports['http']}" in response.json()["error"]
