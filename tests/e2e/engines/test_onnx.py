"""The ONNX engine, against ONNX Runtime called directly."""

from pathlib import Path

import ml_dtypes
import msgspec
import numpy as np
import onnx
import onnxruntime
import psutil
import pytest

from clearspan_engines.onnx.hints import load_hint
from harness import LENIENT, Server, assert_same, floats, inp, out, param, rejected, strings
from harness.fake_worker import FakeWorker
from harness.gpus import ON_CPU
from harness.launch import server_command
from harness.saved_models import IN_FOURS, SavedModel, dense_graph, graph, onnx_model
from harness.spans import batch_size

WIDE = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
DENSE = dense_graph()
DENSE_IO = inp("x", "FP32", [3]) + out("y", "FP32", [64])
LOOKUP = graph(
    "(int64[N, L] ids) => (float[N, L] y) <float[3] t = {10, 20, 30}> { y = Gather(t, ids) }"
)
TYPES = ["bool", "uint8", "int16", "int64", "uint64", "float16", "bfloat16", "double"]
COUNTER = graph("""(float[N, 1] x, float[N, 1] before) => (float[N, 1] y, float[N, 1] after)
    { y = Add(x, before)  after = Identity(y) }""")
STATE = """max_batch_size: 2 sequence_batching { state {
    input_name: "before" output_name: "after" data_type: TYPE_FP32 dims: [1]
    initial_state { name: "zero" data_type: TYPE_FP32 dims: [1] zero_data: true } } }"""


def save_with_external_data(folder):
    (folder / "model.onnx").mkdir()
    path = folder / "model.onnx/model.onnx"
    onnx.save(dense_graph(), path, save_as_external_data=True, location="weights", size_threshold=0)


def save_with_misplaced_data(folder):
    path = folder / "model.onnx"
    onnx.save(dense_graph(), path, save_as_external_data=True, location="weights", size_threshold=0)
    (folder / "weights").rename(folder.parent / "weights")


def stamped(ir_version=10, opset=20, domain=""):
    model = graph("(float[N, 3] x) => (float[N, 3] y) { y = Relu(x) }")
    model.ir_version, model.graph.node[0].domain = ir_version, domain
    model.opset_import[0].version, model.opset_import[0].domain = opset, domain
    return model


ONE_ROW = graph("""(float[N, 3] x) => (float[N, 3] y) <int64[2] t = {1, 3}>
    { h = Reshape(x, t)  s = Shape(x)  y = Reshape(h, s) }""")
# Its memory grows with the square of the input's length.
PAIRWISE = graph("""(float[1, L] x) => (float[1, L] y)
    { column = Transpose(x)  pairs = MatMul(column, x)  y = MatMul(x, pairs) }""")
ONE_INSTANCE = "instance_group { kind: KIND_CPU count: 1 }\n"
SETTINGS = "optimization { graph { level: 2 } }" + "".join(
    param(*pair)
    for pair in {
        "intra_op_thread_count": 1,
        "execution_mode": 1,
        "enable_mem_arena": 0,
        "memory.enable_memory_arena_shrinkage": "",
        "session.intra_op.allow_spinning": 0,
        "execution_team": "search",
        "inter_op_threads_count": 1,
    }.items()
)
REFUSED = {
    "misspelt": (DENSE_IO.replace('"x"', '"X"') + "max_batch_size: 4", "has no input `X`"),
    "wrong_type": (DENSE_IO.replace("FP32", "FP16") + "max_batch_size: 4", "FP16 [-1, 3]"),
    "no_batch": (DENSE_IO, "FP32 [3] in the config, but FP32 [-1, 3]"),
    "bad_number": (param("intra_op_thread_count", "many"), "`intra_op_thread_count`"),
    "bad_accelerator": (
        'optimization { execution_accelerators { gpu_execution_accelerator { name: "trt" } } }',
        "no GPU execution accelerator `trt`",
    ),
}
MODELS = [
    SavedModel("bare", None, lambda folder: onnx.save(DENSE, folder / "model.onnx")),
    SavedModel("external", ON_CPU, save_with_external_data),
    onnx_model("batched", DENSE, IN_FOURS + ON_CPU),
    onnx_model("tuned", DENSE, SETTINGS + ON_CPU),
    onnx_model("lookup", LOOKUP, IN_FOURS + ON_CPU),
    onnx_model("fill", graph("(int64[1] n) => (float[M] y) { y = ConstantOfShape(n) }"), ON_CPU),
    onnx_model("counter", COUNTER, STATE + ON_CPU),
    onnx_model(
        "ragged",
        LOOKUP,
        IN_FOURS + ON_CPU + inp("ids", "INT64", [-1], "allow_ragged_batch: true"),
    ),
    onnx_model(
        "total",
        graph("(float[N, 3] x) => (float[M, 3] y) <int64[1] a = {0}> { y = ReduceSum(x, a) }"),
        IN_FOURS + ON_CPU + inp("x", "FP32", [3]) + out("y", "FP32", [3]),
    ),
    onnx_model(
        "types",
        graph(
            f"({', '.join(f'{kind}[N] in_{kind}' for kind in TYPES)}) => "
            f"({', '.join(f'{kind}[N] out_{kind}' for kind in TYPES)}) "
            f"{{ {' '.join(f'out_{kind} = Identity(in_{kind})' for kind in TYPES)} }}"
        ),
        ON_CPU,
    ),
    onnx_model(
        "text", graph("(string[N, 1] a) => (string[N, 1] b) { b = StringConcat(a, a) }"), ON_CPU
    ),
    onnx_model(
        "scaled",
        graph("(float[2] x, float[1] k) => (float[2] y) <float[1] k = {2}> { y = Mul(x, k) }"),
        inp("x", "FP32", [2]) + inp("k", "FP32", [1], "optional: true") + ON_CPU,
    ),
    SavedModel(
        "cut", ON_CPU, lambda folder: (folder / "model.onnx").write_bytes(b"\x08\x0a\x3a\x7f")
    ),
    onnx_model("one_row", ONE_ROW, IN_FOURS + ON_CPU),
    onnx_model("arena", PAIRWISE, ONE_INSTANCE),
    onnx_model("no_arena", PAIRWISE, ONE_INSTANCE + param("enable_mem_arena", "false")),
    *(onnx_model(name, DENSE, config + "\n" + ON_CPU) for name, (config, _) in REFUSED.items()),
]
FLAGS = LENIENT


def directly(model, **inputs):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)[0]


@pytest.mark.parametrize("model", ["bare", "external", "tuned"])
def test_output_equals_the_librarys(client, model):
    np.testing.assert_allclose(client.infer(model, {"x": WIDE})["y"], directly(DENSE, x=WIDE), 1e-5)


def test_an_absent_config_is_completed_from_the_graph(server):
    config = server.http.get("/v2/models/bare/config").json()
    assert (config["max_batch_size"], config["platform"]) == (4, "onnxruntime_onnx")
    assert "dynamic_batching" in config
    tensors = [(t["name"], t["data_type"], t["dims"]) for t in config["input"] + config["output"]]
    assert tensors == [("x", "TYPE_FP32", [3]), ("y", "TYPE_FP32", [64])]


def test_a_batch_is_one_run_and_each_request_gets_its_own_rows(server, grpc_client):
    parts = [WIDE[:1], WIDE[1:3], WIDE[3:]]
    replies = [grpc_client.submit("batched", {"x": part}, request_id="joined") for part in parts]
    for part, reply in zip(parts, replies, strict=True):
        np.testing.assert_allclose(reply.result()["y"], directly(DENSE, x=part), atol=1e-5)
    assert batch_size(server, "joined") == 3


def test_a_bad_input_fails_alone_and_not_its_batch(server, grpc_client):
    good, bad = (
        grpc_client.submit("lookup", {"ids": np.array(ids)}) for ids in ([[0], [2]], [[1], [9]])
    )
    assert good.result()["y"].tolist() == [[10], [30]]
    assert "idx=9" in str(bad.exception())
    (finding,) = server.findings("execute_raised", "lookup")
    assert finding["context"]["input_shapes"] == ["ids INT64 [2, 1]"]
    assert not [event for event in server.log_events() if "idx=9" in event.get("text", "")]
    assert "idx=9" in server.findings("batch_rerun", "lookup")[0]["message"]
    assert not server.findings("batching_failed", "lookup")


def test_a_graph_for_one_row_is_flagged_at_load_and_when_its_batches_fail(server, grpc_client):
    (at_load,) = server.findings("batch_size_fixed")
    assert (at_load["context"]["model"], at_load["count"]) == ("one_row", 1)
    replies = [grpc_client.submit("one_row", {"x": row[None]}) for row in WIDE]
    assert_same(np.concatenate([reply.result()["y"] for reply in replies]), WIDE)
    (finding,) = server.findings("batching_failed", "one_row")
    assert "cannot be reshaped" in finding["message"]


def test_the_arena_is_flagged_and_the_setting_in_the_hint_gives_its_memory_back(
    server, grpc_client
):
    workers = psutil.Process(server.process.pid).children(recursive=True)

    def mib_kept_by(model):
        before = sum(worker.memory_info().rss for worker in workers)
        for length in (10, 8000, 10):
            grpc_client.infer(model, {"x": np.ones((1, length), np.float32)})
        return (sum(worker.memory_info().rss for worker in workers) - before) >> 20

    assert mib_kept_by("no_arena") < 100 < 200 < mib_kept_by("arena")
    (finding,) = server.findings("arena_growth")
    assert finding["context"]["model"] == "arena"
    assert '"enable_mem_arena" value { string_value: "false"' in finding["hint"]


def test_out_of_memory_is_a_finding_and_the_model_goes_on(server, client):
    with rejected(naming="out of memory on a batch of one request (n INT64 [1])"):
        client.infer("fill", {"n": np.array([1 << 55])})
    assert server.findings("out_of_memory", "fill")
    assert client.infer("fill", {"n": np.array([2])}).lists() == {"y": [0, 0]}


def test_ragged_requests_run_apart(server, grpc_client):
    rows = ([[0], [1]], [[2, 2], [1, 0]])
    replies = [
        grpc_client.submit("ragged", {"ids": np.array(r)}, request_id="ragged") for r in rows
    ]
    assert [r.result()["y"].tolist() for r in replies] == [[[10], [20]], [[30, 30], [20, 10]]]
    assert batch_size(server, "ragged") == 2


def test_an_output_that_mixes_rows_is_given_to_nobody(grpc_client):
    replies = [grpc_client.submit("total", {"x": part}) for part in (WIDE[:2], WIDE[2:])]
    assert all("cannot be split among a batch of 4 rows" in str(r.exception()) for r in replies)


@pytest.mark.parametrize("wanted", [TYPES, ["float16"]])
def test_every_kind_of_number_passes_unchanged(grpc_client, wanted):
    dtypes = {kind: ml_dtypes.bfloat16 if kind == "bfloat16" else kind for kind in TYPES}
    inputs = {f"in_{kind}": np.array([[0], [1.5], [96]]).astype(dtypes[kind]) for kind in TYPES}
    result = grpc_client.infer("types", inputs, [f"out_{kind}" for kind in wanted])
    assert len(result) == len(wanted)
    for kind in wanted:
        assert_same(result[f"out_{kind}"], inputs[f"in_{kind}"])


def test_strings_are_text(client):
    assert client.infer("text", {"a": strings([["é".encode()]])})["b"][0, 0] == "éé".encode()
    with rejected(naming="utf-8"):
        client.infer("text", {"a": strings([[b"\xff"]])})


def test_an_initializer_may_be_replaced(client):
    x = floats([1, 2])
    assert client.infer("scaled", {"x": x})["y"].tolist() == [2, 4]
    assert client.infer("scaled", {"x": x, "k": floats([5])})["y"].tolist() == [5, 10]


def test_a_sequences_state_is_carried_and_hidden(grpc_client):
    totals = [
        grpc_client.infer(
            "counter",
            {"x": floats([[n]])},
            sequence_id=7,
            sequence_start=n == 1,
            sequence_end=n == 3,
        ).lists()
        for n in (1, 2, 3)
    ]
    assert totals == [{"y": [[1]]}, {"y": [[3]]}, {"y": [[6]]}]


def test_only_a_misspelt_parameter_is_flagged(server):
    (finding,) = server.findings(model="tuned")
    assert finding["hint"] == "did you mean `inter_op_thread_count`?"
    assert "inter_op_threads_count" in finding["source"]


@pytest.mark.parametrize(
    ("model", "cause"),
    [("cut", "Protobuf parsing failed"), *((m, c) for m, (_, c) in REFUSED.items())],
)
def test_a_failed_load_names_its_cause(server, model, cause):
    assert not server.model_ready(model)
    assert cause in server.findings(model=model)[0]["message"]


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("wrong_type", "write `data_type: TYPE_FP32`"),
        ("no_batch", "write `dims: [-1, 3]`, or set `max_batch_size` above 0"),
        ("cut", "cut short"),
    ],
)
def test_a_failed_load_says_what_to_change(server, model, words):
    assert words in server.findings(model=model)[0]["hint"]


def saving(model):
    return lambda folder: onnx.save(model, folder / "model.onnx")


def writing(text):
    return lambda folder: (folder / "model.onnx").write_text(text)


@pytest.mark.parametrize(
    ("save", "words"),
    [
        (saving(stamped(ir_version=99)), "or save the model with `model.ir_version = "),
        (saving(stamped(opset=99)), "or export the model with opset "),
        (saving(stamped(domain="mine")), "register_custom_ops_library`; m/1 holds `model.onnx`"),
        (save_with_misplaced_data, "put its external data at m/1/weights; there is m/weights"),
        (writing("version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        (writing(""), "the file is empty"),
    ],
)
def test_each_refusal_of_the_library_has_its_own_hint(tmp_path, save, words):
    SavedModel("m", None, save).write(tmp_path)
    file, worker = tmp_path / "m/1/model.onnx", FakeWorker(directory=str(tmp_path / "m"))
    with pytest.raises(Exception, match="ONNXRuntimeError") as caught:
        onnxruntime.InferenceSession(str(file))
    assert words in load_hint(str(caught.value), file, worker.reporter.load, "1.0")


def test_a_hint_keeps_both_slashes_of_a_buckets_url(tmp_path):
    SavedModel("m", None, save_with_misplaced_data).write(tmp_path)
    load = FakeWorker(directory=str(tmp_path / "m")).reporter.load
    load = msgspec.structs.replace(load, label="s3://bucket/m")

    hint = load_hint("", tmp_path / "m/1/model.onnx", load, "1.0")

    assert "put its external data at s3://bucket/m/1/weights" in hint


def test_the_gateway_imports_no_model_library(server):
    assert "onnxruntime" not in Path(f"/proc/{server.process.pid}/maps").read_text()


def test_telemetry_is_off_unless_the_user_decides(tmp_path):
    (tmp_path / "onnxruntime.py").write_text(
        "import os\nraise RuntimeError('disabled=' + os.environ['ORT_DISABLE_TELEMETRY'])"
    )
    command = ["env", "-u", "ORT_DISABLE_TELEMETRY", *server_command()]
    models, env = [onnx_model("m", DENSE, ON_CPU)], {"PYTHONPATH": str(tmp_path)}
    with Server(tmp_path, models, FLAGS, env=env, command=command) as server:
        assert "disabled=1" in server.findings(model="m")[0]["message"]
