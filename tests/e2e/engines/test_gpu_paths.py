"""Our side of the GPU paths, with stand-ins for the driver and for the libraries' CUDA builds.

These show what clearspan asks for and reports. Only test_on_gpu.py shows that a GPU obeys.
"""

import json
from itertools import pairwise

import numpy as np
import onnxruntime
import pytest

from harness import LENIENT, Client, Server, floats, inp, out, param, python_model, wait_until
from harness.gpus import fake_gpus, fake_uuid
from harness.saved_models import IN_FOURS, SavedModel, dense_graph, onnx_model
from harness.spans import spans_named

# It claims CUDA for the models called `cuda*`, and runs them on the CPU.
PRETEND_CUDA = """
import json, pathlib, sys

if sys.orig_argv[1].endswith("launch.py"):
    import onnxruntime

    class Session(onnxruntime.InferenceSession):
        def __init__(self, file, options, providers, **_):
            super().__init__(file, options, ["CPUExecutionProvider"])
            self.claims = ["CUDAExecutionProvider"] * ("/cuda" in file) + ["CPUExecutionProvider"]
            with pathlib.Path(file).with_name("asked").open("a") as asked:
                print(json.dumps(providers), file=asked)
            if providers[0][0].startswith("Tensorrt"):
                raise RuntimeError("Please install TensorRT libraries")

        def get_providers(self):
            return self.claims

    bind = onnxruntime.IOBinding.bind_output
    onnxruntime.IOBinding.bind_output = lambda self, name, *device: bind(self, name)
    onnxruntime.InferenceSession = Session
    onnxruntime.preload_dlls = lambda: None
    onnxruntime.get_available_providers = lambda: [
        f"{name}ExecutionProvider" for name in ("Tensorrt", "CUDA", "CPU")
    ]
"""
DEVICE_ARRAY = """
class OnDevice:
    def __dlpack_device__(self):
        return (2, 1)
    def __dlpack__(self, stream=None, dl_device=None, **options):
        return np.float32([1, 2]).__dlpack__(**options) if dl_device == (1, 0) else "on the device"

class TritonPythonModel:
    def execute(self, requests):
        tensor = pb_utils.Tensor.from_dlpack("y", OnDevice())
        assert not tensor.is_cpu() and tensor.to_dlpack() == "on the device"
        return [pb_utils.InferenceResponse([tensor])]
"""
TENSORRT = """optimization { execution_accelerators {
    gpu_execution_accelerator {
        name: "tensorrt"
        parameters { key: "precision_mode" value: "FP16" }
        parameters { key: "max_workspace_size_bytes" value: "1024" }
        parameters { key: "trt_engine_cache_enable" value: "1" } }
    gpu_execution_accelerator {
        name: "cuda" parameters { key: "arena_extend_strategy" value: "1" } } } }
"""
DENSE = dense_graph()
ON_SECOND = "instance_group { kind: KIND_GPU gpus: [1] }\n"
TWO_ON_EACH = "instance_group { kind: KIND_GPU count: 2 gpus: [0, 1] }\n"
X = np.ones((2, 3), np.float32)
TENSORS = inp("x", "FP32", [2]) + out("y", "FP32", [2])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pretend")
    (directory / "sitecustomize.py").write_text(PRETEND_CUDA)
    models = [
        onnx_model("cuda", DENSE, ON_SECOND + IN_FOURS),
        onnx_model("cuda_trt", DENSE, ON_SECOND + TENSORRT + param("cudnn_conv_algo_search", 1)),
        onnx_model("cuda_shared", DENSE, TWO_ON_EACH + param("CLEARSPAN_SHARE_WEIGHTS", "true")),
        onnx_model("no_cudnn", DENSE, ON_SECOND),
        python_model("device_array", ON_SECOND + TENSORS, DEVICE_ARRAY),
    ]
    env = fake_gpus(directory) | {"PYTHONPATH": str(directory), "CUDA_VISIBLE_DEVICES": "0,GPU-bb"}
    with Server(directory, models, env=env) as server:
        yield server


def test_a_run_on_a_gpu_has_three_spans_inside_execute(server, grpc_client):
    replies = [grpc_client.submit("cuda", {"x": X}, request_id=id) for id in ("one", "two")]
    expected = onnxruntime.InferenceSession(DENSE.SerializeToString()).run(None, {"x": X})[0]
    for id, reply in zip(("one", "two"), replies, strict=True):
        np.testing.assert_allclose(reply.result()["y"], expected, atol=1e-5)
        execute, *phases = spans_named(server, id, "execute", "copy_in", "compute", "copy_out")
        assert [span["name"] for span in phases] == ["copy_in", "compute", "copy_out"]
        assert all(a["end_ns"] == b["start_ns"] < b["end_ns"] for a, b in pairwise(phases))
        assert (
            execute["start_ns"] <= phases[0]["start_ns"] < phases[1]["end_ns"] < execute["end_ns"]
        )
        for span in phases:
            assert span["parent_id"] == execute["span_id"]
            assert span["attributes"]["clearspan.device"] == "cuda:1"
            assert span["attributes"]["clearspan.shared"]
    assert server.findings(model="cuda") == []


def test_instances_that_share_weights_have_one_session_on_each_gpu(server, grpc_client):
    asked = map(json.loads, (server.repository / "cuda_shared/1/asked").read_text().splitlines())

    assert sorted(providers[0][1]["device_id"] for providers in asked) == ["0", "1"]
    assert grpc_client.infer("cuda_shared", {"x": X}, request_id="shared")["y"].shape == (2, 64)
    assert spans_named(server, "shared", "compute")


def test_tritons_accelerator_settings_become_provider_options(server):
    first, retry = map(
        json.loads, (server.repository / "cuda_trt/1/asked").read_text().splitlines()
    )
    assert retry == first[1:]
    assert first == [
        [
            "TensorrtExecutionProvider",
            {
                "device_id": "1",
                "trt_fp16_enable": "True",
                "trt_max_workspace_size": "1024",
                "trt_engine_cache_enable": "True",
            },
        ],
        [
            "CUDAExecutionProvider",
            {
                "device_id": "1",
                "cudnn_conv_algo_search": "HEURISTIC",
                "arena_extend_strategy": "kSameAsRequested",
            },
        ],
        ["CPUExecutionProvider", {}],
    ]


@pytest.mark.parametrize(
    ("model", "words"), [("cuda_trt", "on CUDA alone"), ("no_cudnn", "so it runs on the CPU")]
)
def test_a_provider_that_did_not_start_is_reported(server, model, words):
    (finding,) = server.findings("cpu_fallback", model)
    assert words in finding["message"]


def test_the_loads_trace_says_where_the_model_runs(server):
    (finding,) = server.findings("cpu_fallback", "no_cudnn")
    events = [
        event for span in server.trace(finding["trace_id"])["spans"] for event in span["events"]
    ]
    (facts,) = [event["attributes"] for event in events if event["name"] == "engine"]
    assert (facts["device"], facts["providers"]) == ("cpu", ["CPUExecutionProvider"])


def test_a_cuda_tensor_leaves_a_python_model_through_a_traced_copy(server, http_client):
    result = http_client.infer("device_array", {"x": floats([0, 0])}, request_id="dlpack")
    assert result.lists() == {"y": [1, 2]}
    (copy,) = spans_named(server, "dlpack", "copy_out")
    assert copy["attributes"]["clearspan.device"] == "cuda:1"


def test_gpu_metrics_have_tritons_names_and_units(server):
    first, second = ({"gpu_uuid": f"GPU-{fake_uuid(letter)}"} for letter in "ab")
    assert server.metric("nv_gpu_utilization", **second) == 0.5
    assert server.metric("nv_gpu_memory_used_bytes", **second) == 2 << 30
    assert server.metric("nv_gpu_memory_total_bytes", **first) == 16 << 30
    assert server.metric("nv_gpu_power_usage", **first) == 70.5
    assert server.metric("nv_gpu_power_limit", **first) == 300
    assert server.metric("nv_gpu_power_usage", **second) is None
    assert 0 < wait_until(lambda: server.metric("nv_energy_consumption"), "it polls again") < 5000


@pytest.mark.parametrize("required", [False, True])
def test_the_cpu_build_on_a_gpu_machine_warns_or_is_refused(tmp_path, required):
    flags = [*LENIENT, f"--require-gpu={required}"]
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        pytest.skip("needs the CPU build of ONNX Runtime")
    env = fake_gpus(tmp_path) | {"CUDA_VISIBLE_DEVICES": "1"}
    with Server(tmp_path, [onnx_model("m", DENSE, "")], flags, env=env) as server:
        (finding,) = server.findings("cpu_fallback", "m")
        assert "pip install '.[onnx-gpu]'" in finding["hint"]
        assert server.model_ready("m") != required
        assert server.metric("nv_gpu_utilization") == 0.5  # of the visible GPU alone
        if not required:
            with Client(server, "http") as client:
                assert client.infer("m", {"x": X})["y"].shape == (2, 64)


def test_a_missing_library_gives_its_install_command(tmp_path):
    hide = "import sys\nsys.modules['torch'] = sys.modules['onnxruntime'] = None\n"
    (tmp_path / "sitecustomize.py").write_text(hide)
    models = [
        onnx_model("onnx", DENSE, "instance_group { kind: KIND_CPU }"),
        onnx_model("onnx-gpu", DENSE, ON_SECOND),
        SavedModel("torch", TENSORS, lambda folder: (folder / "model.pt").write_text("unread")),
    ]
    env = fake_gpus(tmp_path) | {"PYTHONPATH": str(tmp_path)}
    with Server(tmp_path, models, LENIENT, env=env) as server:
        for model in models:
            (finding,) = server.findings("load_failed", model.name)
            assert f"-m pip install '.[{model.name}]'" in finding["message"]
