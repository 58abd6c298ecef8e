"""API keys and restricted APIs, on every route of both protocols."""

import json

import grpc
import pytest
from tritonclient.grpc import service_pb2

from clearspan.frontends.kserve_grpc.management import APIS
from harness import TIMEOUT, Server, Stream, grpc_request, inp, ints, out, python_model, wait_until

KEY, SECOND_KEY, ADMIN, CALLER = "key-0f3a9c", "key-77e1b2", "admin=5d:41", "caller-9b2c"
WRONG = "wrong-31c7aa"
TELLER = """
import os

class TritonPythonModel:
    def execute(self, requests):
        told = requests[0].parameters() + str(dict(os.environ))
        print(told)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", np.array([told], object))])]
"""
MODELS = [python_model("m", inp("IN", "INT32", [1]) + out("OUT", "STRING", [1]), TELLER)]
BODY = {"inputs": [{"name": "IN", "datatype": "INT32", "shape": [1], "data": [1]}]}
ROUTES = {
    "health": ["GET /v2/models/m/ready", "GET /v2/models/m/versions/1/ready"],
    "metadata": ["GET /v2", "GET /v2/models/m", "GET /v2/models/m/versions/1", "GET /v1/models"],
    "inference": [
        "POST /v2/models/m/infer",
        "POST /v2/models/m/versions/1/generate",
        "POST /v2/models/m/generate_stream",
        "POST /v1/chat/completions",
        "POST /v1/embeddings",
    ],
    "model-config": ["GET /v2/models/m/config"],
    "statistics": ["GET /v2/models/stats", "GET /v2/models/m/stats"],
    "model-repository": [
        "POST /v2/repository/index",
        "POST /v2/repository/models/x/load",
        "POST /v2/repository/models/x/%75nload",
    ],
    "shared-memory": ["GET /v2/systemsharedmemory/status", "POST /v2/cudasharedmemory/unregister"],
    "trace": ["GET /v2/trace/setting", "POST /v2/models/m/trace/setting"],
    "logging": ["POST /v2/logging", "GET /v2/logging"],
}
EVERY_ROUTE = [(api, route) for api, routes in ROUTES.items() for route in routes]
SERVICE = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
MANAGEMENT = [method.name for method in SERVICE.methods if "Infer" not in method.name]
FORWARD_ALL = ["--http-header-forward-pattern=.*", "--grpc-header-forward-pattern=.*"]


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    directory = tmp_path_factory.mktemp("keyed")
    (directory / "keys").write_text(f"#\n\n{SECOND_KEY}\r\n")
    flags = ["--api-key-file=keys", "--capture=all", "--log-verbose=1", *FORWARD_ALL]
    with Server(directory, MODELS, flags, env={"CLEARSPAN_API_KEY": KEY}) as server:
        yield server


@pytest.fixture(scope="module")
def restricted(tmp_path_factory):
    admin_apis = ",".join(api for api in ROUTES if api != "inference")
    flags = [
        f"--{flag}={group}"
        for flag in ("http-restricted-api", "grpc-restricted-protocol")
        for group in (f"{admin_apis}:Admin={ADMIN}", f"inference:caller={CALLER}")
    ]
    server = Server(tmp_path_factory.mktemp("restricted"), MODELS, flags + FORWARD_ALL)
    server.http.headers["admin"] = ADMIN
    with server:
        del server.http.headers["admin"]
        yield server


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def status(server, route, headers=None):
    return server.http.request(*route.split(), headers=headers).status_code


def code(server, method, metadata=None):
    request = getattr(service_pb2, SERVICE.methods_by_name[method].input_type.name)()
    try:
        getattr(server.stub, method)(request, TIMEOUT, list((metadata or {}).items()))
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


@pytest.mark.parametrize(("api", "route"), EVERY_ROUTE)
def test_every_http_route_needs_a_key(keyed, api, route):
    for headers in (None, bearer(WRONG), bearer(KEY[:-1]), {"authorization": f"Basic {KEY}"}):
        assert status(keyed, route, headers) == 401
    assert status(keyed, route, bearer(KEY)) != 401


@pytest.mark.parametrize("method", [*MANAGEMENT, "ModelInfer"])
def test_every_grpc_method_but_the_probes_needs_a_key(keyed, method):
    expected = "OK" if method in ("ServerLive", "ServerReady") else "UNAUTHENTICATED"
    assert code(keyed, method) == code(keyed, method, bearer(WRONG)) == expected
    assert code(keyed, method, bearer(SECOND_KEY)) != "UNAUTHENTICATED"


def test_a_missing_key_has_openais_form_under_its_routes(keyed):
    assert "API key" in keyed.http.get("/v1/models").json()["error"]["message"]


def test_a_stream_needs_a_key(keyed):
    with Stream(keyed) as stream, pytest.raises(grpc.RpcError) as caught:
        stream.read()
    assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
    with Stream(keyed, list(bearer(KEY).items())) as stream:
        stream.send("m", {"IN": ints([1])})
        assert "OUT" in stream.read().outputs


def test_probes_metrics_and_the_debug_api_do_not_take_the_key(keyed):
    assert status(keyed, "GET /v2/health/live") == status(keyed, "GET /v2/health/ready") == 200
    assert status(keyed, "GET /health") == 200
    assert keyed.scrape().status_code == 200
    assert status(keyed, "GET /debug/findings", bearer(KEY) | {"via": "1.1 proxy"}) == 401
    assert status(keyed, "GET /v2", bearer(keyed.token)) == 401


@pytest.mark.parametrize("route", ["GET /debug/findings", "GET /debug/traces"])
def test_the_debug_api_needs_its_token_even_on_loopback(keyed, route):
    """A stock nginx on the same machine sends nothing that tells it from a local caller."""
    assert status(keyed, route) == status(keyed, route, bearer(KEY)) == 401
    assert status(keyed, route, bearer(keyed.token)) == 200


def test_the_cli_finds_the_token_by_itself(keyed):
    assert keyed.cli("findings").returncode == 0


def test_a_comment_in_the_key_file_opens_nothing(keyed):
    assert status(keyed, "GET /v2", bearer("#")) == 401


def test_a_refused_request_is_traced(keyed):
    response = keyed.http.post("/v2/models/m/infer", json=BODY)
    assert response.headers["www-authenticate"] == "Bearer"
    (finding,) = keyed.trace(response.headers["x-span-id"])["findings"]
    assert finding["code"] == response.json()["code"] == "api_key_required"


def test_keys_reach_no_model_log_trace_or_capture(keyed):
    refusal = keyed.http.post("/v2/models/m/infer", json=BODY, headers=bearer(WRONG))
    answer = keyed.http.post("/v2/models/m/infer", json=BODY, headers=bearer(KEY) | {"tag": "seen"})
    request = grpc_request("m", {"IN": ints([1])})
    told = keyed.stub.ModelInfer(request, TIMEOUT, list(bearer(SECOND_KEY).items()))
    assert "seen" in answer.text
    traces = [keyed.trace(r.headers["x-span-id"]) for r in (refusal, answer)]
    wait_until(lambda: "seen" in keyed.log(), "the model's output is in the log")
    files = [path for path in (keyed.directory / ".clearspan").rglob("*") if path.is_file()]
    texts = [refusal.text, answer.text, str(told), json.dumps(traces), keyed.log()]
    for text in texts + [path.read_text(errors="replace") for path in files]:
        assert not any(secret in text for secret in (KEY, SECOND_KEY, WRONG))


@pytest.mark.parametrize(("api", "route"), EVERY_ROUTE)
def test_a_restricted_http_api_needs_its_own_header(restricted, api, route):
    own, other = {"admin": ADMIN}, {"caller": CALLER}
    if api == "inference":
        own, other = other, own
    for headers in (None, other, dict.fromkeys(own, WRONG)):
        assert status(restricted, route, headers) == 403
    assert status(restricted, route, own) != 403


@pytest.mark.parametrize("method", [*MANAGEMENT, "ModelInfer"])
def test_a_restricted_grpc_method_needs_its_own_header(restricted, method):
    own, other = {"triton-grpc-protocol-admin": ADMIN}, {"triton-grpc-protocol-caller": CALLER}
    if method not in APIS:
        own, other = other, own
    for metadata in (None, other, dict.fromkeys(own, WRONG)):
        assert code(restricted, method, metadata) == "PERMISSION_DENIED"
    assert code(restricted, method, own) != "PERMISSION_DENIED"


def test_a_restricted_stream_is_refused(restricted):
    with Stream(restricted) as stream, pytest.raises(grpc.RpcError, match="is restricted"):
        stream.read()


def test_the_value_of_a_restricted_header_is_not_forwarded(restricted):
    answer = restricted.http.post("/v2/models/m/infer", json=BODY, headers={"caller": CALLER})
    assert "user-agent" in answer.text
    assert CALLER not in answer.text + restricted.log()


def test_apis_outside_every_group_stay_open(tmp_path):
    flags = [
        f"--http-restricted-api=statistics:admin={ADMIN}",
        f"--grpc-restricted-protocol=logging:admin={ADMIN}",
    ]
    with Server(tmp_path, MODELS, flags) as server:
        refused = {api for api, route in EVERY_ROUTE if status(server, route) == 403}
        assert refused == {"statistics"}
        assert [m for m in MANAGEMENT if code(server, m) == "PERMISSION_DENIED"] == ["LogSettings"]
