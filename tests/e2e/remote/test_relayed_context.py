"""What travels between a gateway and a node beside the tensors."""

from uuid import uuid4

import grpc
import pytest

from harness import (
    Server,
    Stream,
    ensemble,
    grpc_request,
    inp,
    ints,
    json_tensor,
    out,
    probe,
    python_model,
    scale,
    step,
)
from harness.collector import Collector
from harness.remotes import EACH, NUMBERS, model_spans, remote

ONE = {"IN": ints([1])}
PROBE_IO = inp("IN", "INT32", [-1]) + out("REPORT", "STRING", [1])
CALLS_PROBE = """
class TritonPythonModel:
    def execute(self, requests):
        return [pb_utils.InferenceRequest(model_name="probe", inputs=requests[0].inputs()).exec()]
"""


def then_double(first):
    return ensemble(
        f"after_{first}",
        NUMBERS,
        step(first, {"IN": "IN"}, {"OUT": "between"}),
        step("double", {"IN": "between"}, {"OUT": "OUT"}),
    )


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def node(tmp_path_factory, collector):
    models = [scale("double", 2), probe("probe"), EACH, then_double("double"), then_double("each")]
    directory = tmp_path_factory.mktemp("node")
    flags = ["--grpc-header-forward-pattern=baggage|tracestate"]
    with Server(directory, models, flags, env=collector.env) as node:
        yield node


@pytest.fixture(scope="module")
def server(tmp_path_factory, node):
    models = [
        *(remote(name, [node]) for name in ("probe", "after_double", "after_each")),
        ensemble("wraps", PROBE_IO, step("probe", {"IN": "IN"}, {"REPORT": "REPORT"})),
        python_model("calls", PROBE_IO, CALLS_PROBE),
    ]
    with Server(tmp_path_factory.mktemp("gateway"), models, ["--client-header=X-Tenant"]) as server:
        yield server


def post(server, model, headers, **fields):
    body = {"inputs": [json_tensor("IN", ONE["IN"])], **fields}
    return server.http.post(f"/v2/models/{model}/infer", json=body, headers=headers)


def root(server, id):
    return server.trace(id)["spans"][0]["attributes"]


def served_by(server, id):
    listed = model_spans(server.trace(id))[0]["attributes"]["clearspan.served_by"]
    return [(entry["model"], entry["version"], entry["hash"]) for entry in listed]


def models_run(node, id):
    spans = [span["attributes"] for span in model_spans(node.trace(id))]
    fields = ("clearspan.model", "clearspan.model.version", "clearspan.model.hash")
    return {span["clearspan.model"]: tuple(span[field] for field in fields) for span in spans}


def test_the_node_knows_the_client_and_the_gateway_knows_the_models(server, node):
    id = uuid4().hex
    post(server, "after_double", {"x-tenant": "Zoë 100%".encode(), "x-request-id": id})

    here, there, ran = root(server, id), root(node, id), models_run(node, id)
    assert here["clearspan.request.client"] == there["clearspan.request.client"] == "Zoë 100%"
    assert there["clearspan.request.caller"] == here["clearspan.server"]
    assert "clearspan.request.caller" not in here
    assert served_by(server, id) == [ran["after_double"], ran["double"]]


@pytest.mark.parametrize("values", [[1, 2], [1, -1]], ids=["ok", "failed"])
def test_the_same_holds_for_a_stream(server, node, values):
    id = uuid4().hex
    with Stream(server, [("x-tenant", "shop")]) as stream:
        stream.send("after_each", {"IN": ints(values)}, id=id)
        stream.finish()

    ran = models_run(node, id)
    assert root(node, id)["clearspan.request.client"] == "shop"
    assert served_by(server, id) == [ran["after_each"], ran["double"], ran["each"]]


def test_a_failed_call_says_which_model_failed(server, node):
    id = uuid4().hex
    response = post(server, "probe", {}, id=id, parameters={"fail": "INVALID_ARG"})

    assert response.status_code == 400
    assert served_by(server, id) == [models_run(node, id)["probe"]]


def test_an_ordinary_client_is_not_told_which_models_ran(node):
    _, call = node.stub.ModelInfer.with_call(grpc_request("after_double", ONE))
    with Stream(node) as stream:
        stream.send("after_each", ONE)
        stream.finish()

    assert call.code() == grpc.StatusCode.OK
    assert "clearspan-served-by" not in dict(call.trailing_metadata())
    assert "clearspan-served-by" not in dict(stream.call.trailing_metadata())


@pytest.mark.parametrize("model", ["probe", "wraps", "calls"])
def test_tracestate_and_baggage_reach_the_node(server, collector, model):
    trace_id, state = uuid4().hex, "rojo=1,congo=t6"
    headers = {
        "traceparent": f"00-{trace_id}-00f067aa0ba902b7-01",
        "tracestate": state,
        "baggage": b"email=jane%40example.com,raw=\xff",
    }
    report = post(server, model, headers).json()["outputs"][0]["data"][0]

    assert "email=jane%40example.com" in report
    assert state in report
    assert "jane" not in str(server.trace(trace_id))
    assert {span.raw.trace_state for span in collector.trace(trace_id)} == {state}
