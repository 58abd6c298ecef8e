"""Requests of different lengths in one batch, on real workers. test_torch.py has PyTorch's."""

import json

import numpy as np
import pytest

from clearspan.testing import load_model
from harness import DECOUPLED, Stream, ensemble, inp, ints, out, param, python_model, step
from harness.gpus import ON_CPU
from harness.saved_models import IN_FOURS, graph, onnx_model
from harness.spans import batch_size, spans_named

ROWS = [[[1, 2, 3]], [[4]], [[5, 6], [7, 8]]]
IO = inp("x", "INT32", [-1]) + out("y", "INT32", [-1])
PADS = param("CLEARSPAN_PAD", "x=-1") + param("CLEARSPAN_TRIM", "y=x")
SEEN = out("seen", "INT32", [1])
# `seen` is the least value of a row, which shows whether the model got the padding.
DOUBLE = graph("""(int32[N, L] x) => (int32[N, L] y, int32[N, 1] seen) <int64[1] a = {1}>
    { y = Add(x, x)  seen = ReduceMin(x, a) }""")
IN_PYTHON = """
class TritonPythonModel:
    def execute(self, requests):
        inputs = [request.inputs()[0].as_numpy() for request in requests]
        assert len({x.shape[1] for x in inputs}) == 1
        return [
            pb_utils.InferenceResponse(
                [pb_utils.Tensor("y", x * 2), pb_utils.Tensor("seen", x.min(1, keepdims=True))]
            )
            for x in inputs
        ]
"""
# `why` speaks of the step that took the most time.
SLOW = "import time" + IN_PYTHON.replace("return [", "time.sleep(0.3)\n        return [")
STREAMS = """
class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            sender, x = request.get_response_sender(), request.inputs()[0].as_numpy()
            for factor in (1, 2):
                sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("y", x * factor)]))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
FLAT = inp("x", "INT32", [-1], "allow_ragged_batch: true") + out("y", "INT32", [-1])
SCATTER = 'batch_output { target_name: "y" source_input: "x" }\n'
SHAPES = """batch_input {
    kind: BATCH_ITEM_SHAPE target_name: "shapes" source_input: "x" data_type: TYPE_INT32 }\n"""
FLAT_DOUBLE = graph("""(int32[T] x, int32[N, 1] shapes) => (int32[T] y, int32[N, 1] seen)
    { y = Add(x, x)  seen = Identity(shapes) }""")
MODELS = [
    onnx_model("onnx", DOUBLE, IN_FOURS + ON_CPU + PADS),
    python_model("python", IN_FOURS + IO + SEEN + PADS, IN_PYTHON),
    python_model(
        "cached", IN_FOURS + IO + SEEN + PADS + "response_cache { enable: true }", IN_PYTHON
    ),
    python_model("slow", IN_FOURS + IO + SEEN + PADS, SLOW),
    python_model("streams", IN_FOURS + IO + PADS + DECOUPLED, STREAMS),
    python_model("halves", IN_FOURS + IO + SEEN + PADS, IN_PYTHON.replace("x * 2", "x[:, ::2]")),
    ensemble(
        "outer",
        "max_batch_size: 4 " + IO + SEEN,
        step("onnx", {"x": "x"}, {"y": "y", "seen": "seen"}),
    ),
    onnx_model("flat", FLAT_DOUBLE, IN_FOURS + ON_CPU + FLAT + SEEN + SHAPES + SCATTER),
]
FLAGS = ["--cache-config", "local,size=1048576", "--capture", "all"]


def together(client, model, **options):
    return [client.submit(model, {"x": ints(rows)}, **options) for rows in ROWS]


def doubled(rows):
    return (ints(rows) * 2).tolist()


@pytest.mark.parametrize("model", ["onnx", "python", "outer"])
def test_the_model_gets_one_shape_and_each_client_its_own(server, grpc_client, model):
    answers = [reply.result().lists() for reply in together(grpc_client, model, request_id=model)]
    assert [answer["y"] for answer in answers] == list(map(doubled, ROWS))
    assert [answer["seen"] for answer in answers] == [[[1]], [[-1]], [[-1], [-1]]]
    assert batch_size(server, model) == 3
    assert not server.findings(model=model)


def test_the_trace_shows_the_waste(server, grpc_client, tmp_path):
    replies = [
        grpc_client.submit("slow", {"x": ints(rows)}, request_id=f"waste-{index}")
        for index, rows in enumerate(ROWS)
    ]
    assert all(reply.result() for reply in replies)
    (execute,) = spans_named(server, "waste-1", "execute")
    attributes = execute["attributes"]
    assert attributes["clearspan.batch.padding_elements"] == 4
    assert attributes["clearspan.batch.padding_share"] == pytest.approx(1 / 3)
    assert attributes["clearspan.execute.padding_share"] == pytest.approx(2 / 3)
    assert "33% padding" in server.cli("trace", "waste-1").stdout
    server.cli("trace", "waste-1", "--html", str(tmp_path / "page.html"))
    assert "33% padding" in (tmp_path / "page.html").read_text()
    assert "padded from [1,1] to [1,3]" in " ".join(server.cli("why", "waste-1").stdout.split())
    batch = json.loads(server.cli("why", "waste-1", "--json").stdout)["bottleneck_step"]["batch"]
    assert batch["padded_inputs"] == [{"name": "x", "shape": [1, 1], "padded_shape": [1, 3]}]


def test_the_cache_holds_the_trimmed_answer(server, grpc_client):
    assert all(reply.result() for reply in together(grpc_client, "cached"))
    assert grpc_client.infer("cached", {"x": ints([[4]])}).lists()["y"] == [[8]]
    assert server.statistics("cached")["execution_count"] == 1


def test_every_response_of_a_stream_is_trimmed(server):
    with Stream(server) as stream:
        for index, rows in enumerate(ROWS):
            stream.send("streams", {"x": ints(rows)}, id=str(index))
        messages = [message for message in stream.finish() if message.outputs]
    for index, rows in enumerate(ROWS):
        own = [m.outputs["y"] for m in messages if m.response.id == str(index)]
        assert own == [rows, doubled(rows)]


def test_a_python_output_that_hides_its_padding_is_refused(grpc_client):
    _, short, _ = together(grpc_client, "halves")
    assert "cannot be cut back to the length 1 of `x`" in str(short.exception())


def test_a_ragged_batch_is_one_run_with_its_batch_input(server, grpc_client):
    answers = [r.result().lists() for r in together(grpc_client, "flat", request_id="flat")]
    assert [answer["y"] for answer in answers] == list(map(doubled, ROWS))
    assert [answer["seen"] for answer in answers] == [[[3]], [[1]], [[2], [2]]]
    events = [event["name"] for span in server.trace("flat")["spans"] for event in span["events"]]
    assert "ragged_batch" in events and "batch_split" not in events
    assert not server.findings(model="flat")


def test_the_test_kit_pads_and_trims_as_the_server_does(tmp_path):
    python_model("m", IN_FOURS + IO + SEEN + PADS, IN_PYTHON).write(tmp_path)
    with load_model(tmp_path / "m") as model:
        answers = model.infer_batch([{"x": np.array(rows, np.int32)} for rows in ROWS])
    assert [answer["y"].tolist() for answer in answers] == list(map(doubled, ROWS))
    assert answers[1]["seen"].tolist() == [[-1]]
