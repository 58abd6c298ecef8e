"""Under --redact, a client's values go back to that client and are kept nowhere."""

import json

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper, save

from e2e.stores.samples import stored
from harness import (
    Server,
    ensemble,
    inp,
    json_tensor,
    out,
    python_model,
    step,
    strings,
    wait_until,
)
from harness.collector import Collector

SECRET, SECRET_NUMBER = "jane.doe@example.com", 731957
TEXT = inp("IN", "STRING", [1]) + out("OUT", "STRING", [1])
LEAKS = """
import logging, os, sys, threading
from opentelemetry import trace

def chained(value):
    try:
        int(value)
    except ValueError as error:
        raise RuntimeError("no good") from error

def in_thread(value):
    thread = threading.Thread(target=float, args=(value,))
    thread.start()
    thread.join()

def own_span(value):
    with trace.get_tracer("t").start_as_current_span("look up", attributes={"user": value}):
        raise LookupError(value)

def crash(value):
    os.write(2, value.encode() + b"\\n")
    os.abort()

def call_model(value):
    tensor = pb_utils.Tensor("IN", np.array([value.encode()], object))
    how = {"how": "refuse"}
    call = pb_utils.InferenceRequest(model_name="other", inputs=[tensor], parameters=how)
    raise pb_utils.TritonModelException(call.exec().error().message())

WAYS = {
    "convert": lambda value: np.array([value], object).astype(np.float32),
    "look_up": lambda value: {}[value],
    "prose": lambda value: sys.exit(f"there is no account for {value}"),
    "chained": chained,
    "own_span": own_span,
    "call_model": call_model,
    "print": print,
    "logger": pb_utils.Logger.log_error,
    "logging": logging.error,
    "native": lambda value: os.write(1, value.encode() + b"\\n"),
    "in_thread": in_thread,
    "crash": crash,
}

class TritonPythonModel:
    def execute(self, requests):
        import support
        (request,) = requests
        how, tensor = support.parameters(request)["how"], request.inputs()[0].as_numpy()
        if how == "refuse":
            return [pb_utils.InferenceResponse(error=pb_utils.TritonError(tensor[0].decode()))]
        WAYS[how](tensor[0].decode())
        return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", tensor)])]
"""
RAISING = ["convert", "look_up", "prose", "chained", "own_span", "call_model", "refuse"]
QUIET = ["print", "logger", "logging", "native", "in_thread", "crash"]
MODELS = [
    python_model("leaky", TEXT, LEAKS),
    python_model("other", TEXT, LEAKS),
    ensemble("pipeline", TEXT, step("leaky", {"IN": "IN"}, {"OUT": "OUT"})),
]


def write_embedding(folder):
    table = numpy_helper.from_array(np.zeros((4, 2), np.float32), "table")
    ids = helper.make_tensor_value_info("IN", TensorProto.INT64, [1])
    rows = helper.make_tensor_value_info("OUT", TensorProto.FLOAT, [1, 2])
    node = helper.make_node("Gather", ["table", "IN"], ["OUT"])
    graph = helper.make_graph([node], "embedding", [ids], [rows], [table])
    folder.mkdir(parents=True)
    opset = [helper.make_opsetid("", 17)]
    save(helper.make_model(graph, opset_imports=opset, ir_version=9), folder / "model.onnx")


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def server(tmp_path_factory, collector):
    directory = tmp_path_factory.mktemp("redaction")
    write_embedding(directory / "repository/embedding/1")
    with Server(directory, MODELS, ["--redact", "--log-verbose=1"], env=collector.env) as server:
        yield server


def infer(server, model, array, **parameters):
    body = {"inputs": [json_tensor("IN", array)], "parameters": parameters}
    return server.http.post(f"/v2/models/{model}/infer", json=body)


def kept_text(server, collector, reply):
    """All that the server has stored, logged or exported, once it has this request."""
    id = reply.headers["x-span-id"]
    collector.trace(reply.headers["x-trace-id"])
    wait_until(lambda: stored(server.directory / ".clearspan", id), "the request is stored")
    traces = [server.trace(each["span_id"]) for each in server.debug("traces")["traces"]]
    exported = [str(span.raw) for span in collector.spans]
    return json.dumps([traces, server.findings(), exported, server.log(), server.scrape().text])


@pytest.mark.parametrize("how", RAISING + QUIET)
def test_a_value_reaches_only_its_caller(server, collector, how):
    reply = infer(server, "pipeline", strings([SECRET.encode()]), how=how)

    assert how in QUIET or how == "chained" or SECRET in reply.json()["error"]
    assert "jane" not in kept_text(server, collector, reply)


def test_onnx_runtimes_own_message_is_masked(server, collector):
    reply = infer(server, "embedding", np.int64([SECRET_NUMBER]))

    kept = kept_text(server, collector, reply)
    assert f"idx={SECRET_NUMBER}" in reply.json()["error"]
    assert f"={SECRET_NUMBER}" not in kept
    assert "indices element out of data bounds" in kept


def test_the_cause_and_its_place_are_still_explained(server):
    reply = infer(server, "leaky", strings([SECRET.encode()]), how="convert")

    why = server.cli("why", reply.headers["x-span-id"]).stdout
    assert "ValueError: could not convert string to float" in why
    assert "leaky/1/model.py:" in why and ".astype(np.float32)" in why


def test_trace_as_otlp_has_what_a_model_printed_only_if_that_is_asked_for(server):
    id = infer(server, "leaky", strings([b"text"]), how="print").headers["x-span-id"]
    wait_until(lambda: '"stdout"' in json.dumps(server.trace(id)), "the print is recorded")

    assert '"stdout"' not in server.cli("trace", id, "--otlp").stdout
    assert '"stdout"' in server.cli("trace", id, "--otlp", "--logs").stdout
