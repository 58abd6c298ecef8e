"""Under --error-text=plain, clients get a model's own text and nothing about the server."""

import grpc
import pytest

from harness import (
    DECOUPLED,
    LENIENT,
    NUMBERS,
    TIMEOUT,
    Server,
    ensemble,
    grpc_request,
    ints,
    python_model,
    sse_events,
    step,
)
from harness.launch import HOST
from harness.remotes import remote

REFUSES = """
import support

class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            text = support.parameters(request).get("text") or open(__file__ + ".missing")
            response = pb_utils.InferenceResponse(error=pb_utils.TritonError(text))
            final = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
            request.get_response_sender().send(response, final)
"""
RELAYS = """
import support

class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        call = pb_utils.InferenceRequest(
            model_name="refuses", inputs=request.inputs(), parameters=support.parameters(request)
        )
        text = call.exec().error().message()
        return [pb_utils.InferenceResponse(error=pb_utils.TritonError(text))]
"""
MODELS = [
    python_model("refuses", NUMBERS, REFUSES),
    python_model("streams", NUMBERS + DECOUPLED, REFUSES),
    python_model("relays", NUMBERS, RELAYS),
    python_model("unloadable", NUMBERS, "open(__file__ + '.weights')"),
    ensemble("pipeline", NUMBERS, step("refuses", {"IN": "IN"}, {"OUT": "OUT"})),
]
FLAGS = ["--error-text=plain", *LENIENT]
TEXTS = {
    "json": '{"code": 7, "file": "/srv/a.txt"}',
    "odd": " 100% größe\n\tsecond line ",
    "long": "word " * 800 + "end",
}
ONE = {"IN": ints([1])}


def http_error(server, model, **parameters):
    return server.http.post(f"/v2/models/{model}/generate", json={"IN": 1, **parameters})


def grpc_error(server, model, **parameters):
    with pytest.raises(grpc.RpcError) as caught:
        server.stub.ModelInfer(grpc_request(model, ONE, parameters), TIMEOUT)
    return caught.value


@pytest.mark.parametrize("text", TEXTS.values(), ids=TEXTS)
@pytest.mark.parametrize("model", ["refuses", "pipeline", "relays"])
def test_a_models_error_arrives_verbatim_with_its_ids_apart(server, stream, model, text):
    reply, error = http_error(server, model, text=text), grpc_error(server, model, text=text)
    stream.send(model, ONE, {"text": text})

    assert reply.json()["error"] == error.details() == stream.read().error == text
    assert reply.json()["span_id"] == reply.headers["x-span-id"]
    assert server.trace(dict(error.trailing_metadata())["x-span-id"])["status"] == "error"


def test_so_does_the_error_of_a_stream_of_events(server):
    reply = server.http.post(
        "/v2/models/streams/generate_stream",
        json={"IN": 1, "text": TEXTS["odd"]},
        headers={"Accept": "text/event-stream"},
    )
    assert [event["error"] for event in sse_events(reply.text.split("\n"))] == [TEXTS["odd"]]


@pytest.mark.parametrize("model", ["refuses", "pipeline", "relays", "unloadable"])
def test_no_error_shows_a_path(server, model):
    error = grpc_error(server, model)
    index = server.http.post("/v2/repository/index")
    shown = str(
        [http_error(server, model).text, error.details(), error.trailing_metadata(), index.text]
    )

    assert "FileNotFoundError" in shown
    assert "model.py" not in shown and str(server.directory) not in shown


def test_the_operator_still_sees_the_place(server):
    id = http_error(server, "refuses").headers["x-span-id"]
    assert "refuses/1/model.py:8" in server.cli("why", id).stdout


@pytest.mark.parametrize("behind", ["full", "plain"])
def test_a_gateway_passes_a_remote_models_text_on_and_hides_its_address(tmp_path, behind):
    with (
        Server(tmp_path / "node", MODELS[:1], [f"--error-text={behind}"]) as node,
        Server(tmp_path / "gateway", [remote("refuses", [node], NUMBERS)], FLAGS) as gateway,
    ):
        replies = [
            http_error(gateway, "refuses", text=TEXTS["json"]),
            http_error(gateway, "refuses"),
        ]
        node.process.kill()
        replies.append(http_error(gateway, "refuses"))

    assert replies[0].json()["error"] == TEXTS["json"]
    for reply in replies:
        assert reply.is_server_error
        assert HOST not in reply.text and "model.py" not in reply.text
