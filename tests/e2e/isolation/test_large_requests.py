"""However large a request or its answer, the gateway keeps serving its other clients."""

import base64
import gzip
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from tritonclient.grpc import service_pb2

from harness import DECOUPLED, TIMEOUT, inp, out, python_model, scale
from harness.stalls import BYSTANDER, MAX_STALL_SECS, SMALL_BODY, peak_growth, worst_stall

MIB = 1 << 20
FLOATS = inp("IN", "FP32", [-1]) + out("OUT", "FP32", [-1])
COUNTS = """
class TritonPythonModel:
    def execute(self, requests):
        size = np.float32([requests[0].inputs()[0].as_numpy().size])
        return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", size)])]
"""
COUNTS_UP = """
class TritonPythonModel:
    def execute(self, requests):
        values = np.arange(requests[0].inputs()[0].as_numpy()[0], dtype=np.float32)
        response = pb_utils.InferenceResponse([pb_utils.Tensor("OUT", values)])
        final = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
        requests[0].get_response_sender().send(response, final)
"""
MODELS = [
    BYSTANDER,
    scale("copy", 1),
    python_model("sink", FLOATS, COUNTS),
    python_model("text_sink", inp("IN", "STRING", [-1]) + out("OUT", "FP32", [-1]), COUNTS),
    python_model("source", FLOATS, COUNTS_UP),
    python_model("streaming_source", FLOATS + DECOUPLED, COUNTS_UP),
]
FLAGS = ["--model-control-mode=explicit", "--load-model=*"]
MANY = 3_000_000
GZIP = {"Content-Encoding": "gzip"}


def infer_body(data, count, datatype="FP32", **fields):
    """`data` is JSON text, since encoding millions of values would take the test seconds."""
    entry = {"name": "IN", "datatype": datatype, "shape": [count], "data": "DATA"}
    return json.dumps({"inputs": [entry], **fields}).replace('"DATA"', data).encode()


def repeated(item, last, count=MANY):
    return "[" + f"{item}," * (count - 1) + last + "]"


def post_unnoticed(server, path, body, headers=None):
    replies = []

    def send():
        replies.append(server.http.post(path, content=body, headers=headers))

    assert worst_stall(server, send) < MAX_STALL_SECS
    return replies[0]


@pytest.mark.parametrize(
    ("model", "datatype", "item", "last"),
    [
        ("sink", "FP32", "0.1234", "NaN"),
        ("sink", "FP32", "[0.5]", "[-Infinity]"),
        ("text_sink", "BYTES", '"a,]"', '"z"'),
    ],
)
def test_large_json(server, model, datatype, item, last):
    body = infer_body(repeated(item, last), MANY, datatype)
    reply = post_unnoticed(server, f"/v2/models/{model}/infer", body)
    assert reply.json()["outputs"][0]["data"] == [MANY]


def test_large_json_with_a_fault_at_its_end(server):
    body = infer_body(repeated("0.1234", "null"), MANY)
    reply = post_unnoticed(server, "/v2/models/sink/infer", body)
    assert f"element {MANY - 1} of input `IN` is null" in reply.json()["error"]


@pytest.mark.parametrize(
    "path", ["/v2/models/sink/infer", "/v2/logging", "/v2/repository/index", "/v1/completions"]
)
def test_millions_of_values_that_are_no_tensor_are_refused(server, path):
    body = (
        b'{"model": "sink", "inputs": [], "parameters": {"a": %b}}' % repeated("{}", "{}").encode()
    )
    assert post_unnoticed(server, path, body).json() and server.findings("request_too_large")


def test_a_large_classification(server):
    wanted = [{"name": "OUT", "parameters": {"classification": 2}}]
    body = infer_body(f"[{MANY}]", 1, outputs=wanted)
    reply = post_unnoticed(server, "/v2/models/source/infer", body)
    classes = [int(entry.split(":")[1]) for entry in reply.json()["outputs"][0]["data"]]
    assert classes == [MANY - 1, MANY - 2]


@pytest.mark.parametrize("path", ["source/generate", "streaming_source/generate_stream"])
def test_a_large_answer_as_json(server, path):
    reply = post_unnoticed(server, f"/v2/models/{path}", b'{"IN": %d}' % MANY)
    assert len(json.loads(reply.text.removeprefix("data: "))["OUT"]) == MANY


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    ("model", "datatype", "field", "value"),
    [("sink", "FP32", "fp32_contents", 0.5), ("text_sink", "BYTES", "bytes_contents", b"a")],
)
def test_typed_grpc_contents(server, model, datatype, field, value, is_streamed):
    request = service_pb2.ModelInferRequest(model_name=model)
    contents = request.inputs.add(name="IN", datatype=datatype, shape=[MANY]).contents
    getattr(contents, field).extend([value] * MANY)
    responses = []

    def send():
        if is_streamed:
            (message,) = server.stub.ModelStreamInfer(iter([request]), TIMEOUT)
            responses.append(message.infer_response)
        else:
            responses.append(server.stub.ModelInfer(request, TIMEOUT))

    assert worst_stall(server, send) < MAX_STALL_SECS
    assert responses[0].raw_output_contents == [np.float32(MANY).tobytes()]


def test_a_large_binary_tensor_in_both_directions(server, client):
    values, results = np.arange(40 * MIB, dtype=np.int32), []

    stall = worst_stall(server, lambda: results.append(client.infer("copy", {"IN": values})))

    assert stall < MAX_STALL_SECS
    assert np.array_equal(results[0]["OUT"], values)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_model_upload(server, protocol):
    name = f"uploaded_over_{protocol}"
    config = json.dumps(server.http.get("/v2/models/sink/config").json() | {"name": name})
    files = {
        "file:1/model.py": (server.repository / "sink/1/model.py").read_bytes(),
        "file:1/weights": bytes(64 * MIB),
    }
    if protocol == "http":
        encoded = {key: base64.b64encode(data).decode() for key, data in files.items()}
        body = json.dumps({"parameters": {"config": config, **encoded}})
        post_unnoticed(server, f"/v2/repository/models/{name}/load", body)
    else:
        parameters = {key: {"bytes_param": data} for key, data in files.items()}
        parameters["config"] = {"string_param": config}
        request = service_pb2.RepositoryModelLoadRequest(model_name=name, parameters=parameters)
        stall = worst_stall(server, lambda: server.stub.RepositoryModelLoad(request, TIMEOUT))
        assert stall < MAX_STALL_SECS
    assert server.model_ready(name)


def test_one_models_flood_of_bad_json_leaves_threads_for_the_others(server):
    bad = infer_body(repeated("0.1234", "null", 300_000), 300_000)
    # The padding makes the bystander's own request large enough to need a thread.
    padded = gzip.compress(SMALL_BODY.ljust(100_000))

    def flood():
        with ThreadPoolExecutor(40) as pool:
            replies = pool.map(
                lambda _: server.http.post("/v2/models/sink/infer", content=bad), range(40)
            )
            assert {reply.status_code for reply in replies} == {400}

    # The bystander shares the GIL with forty requests, and the limit is for each of them.
    assert worst_stall(server, flood, padded, GZIP) < 4 * MAX_STALL_SECS


@pytest.mark.parametrize(
    ("path", "template"),
    [
        ("/v2/models/sink/generate", '{"IN": %s}'),
        ("/v2/models/sink/infer", '{"inputs": [], "parameters": {"a": %s}}'),
        ("/v2/logging", '{"a": %s}'),
        ("/v1/chat/completions", '{"model": "sink", "messages": %s}'),
    ],
)
def test_tiny_lists_are_decoded_in_a_small_multiple_of_their_size(server, path, template):
    text = (template % repeated("[0.5]", "[0]")).encode()
    body = gzip.compress(text)

    growth = peak_growth(server, lambda: server.http.post(path, content=body, headers=GZIP))

    assert growth < 10 * len(text)


def test_a_helper_process_that_is_killed_is_replaced(server):
    def helpers():
        children = psutil.Process(server.process.pid).children()
        return [child for child in children if "helper_main" in " ".join(child.cmdline())]

    def is_served():
        body = infer_body(repeated("0.1234", "1"), MANY)
        return server.http.post("/v2/models/sink/infer", content=body).is_success

    assert is_served() and helpers()
    for helper in helpers():
        helper.kill()
    assert is_served()
