"""Each engine on a real GPU: `make test-gpu`. docs/tested.md says what to install first."""

import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pytest

from harness import Server, floats, inp, out, param, python_model, rejected
from harness.gpus import ON_CPU, ON_GPU, need_gpu
from harness.saved_models import SavedModel, dense_graph, graph, onnx_model
from harness.spans import spans_named

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

X = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
TABLE = np.random.default_rng(1).normal(size=(5, 3)).astype(np.float32)
IDS = np.array([4, 0])
FILL = graph("(int64[1] size) => (float[M] y) { z = ConstantOfShape(size)  y = Exp(z) }")
LOOKUP_IO = inp("ids", "INT64", [-1]) + out("y", "FP32", [-1, 3])
FILL_IO = inp("size", "INT64", [1]) + out("y", "FP32", [-1])
SHARED = "instance_group { kind: KIND_GPU count: 3 gpus: [0] }\n" + param(
    "CLEARSPAN_SHARE_WEIGHTS", "true"
)
DLPACK = """
import torch

class TritonPythonModel:
    def execute(self, requests):
        x = torch.from_dlpack(pb_utils.get_input_tensor_by_name(requests[0], "x")).cuda()
        y = pb_utils.Tensor.from_dlpack("y", torch.utils.dlpack.to_dlpack(x * 2))
        assert not y.is_cpu() and torch.from_dlpack(y).is_cuda
        return [pb_utils.InferenceResponse([y])]
"""
# The last GPU is not the current one, if there are several.
FROM_LAST_GPU = """
import torch

class TritonPythonModel:
    def execute(self, requests):
        device = torch.device("cuda", torch.cuda.device_count() - 1)
        x = torch.from_dlpack(pb_utils.get_input_tensor_by_name(requests[0], "x")).to(device)
        doubled = pb_utils.Tensor.from_dlpack("doubled", x * 2)
        y = torch.from_dlpack(doubled.to_dlpack()) + torch.from_dlpack(doubled)
        assert y.device == device and torch.cuda.current_device() == 0
        return [pb_utils.InferenceResponse([pb_utils.Tensor.from_dlpack("y", y)])]
"""
PAIRS = inp("x", "FP32", [2]) + out("y", "FP32", [2])
MEMORY_ON_EACH_GPU = """
import pathlib, sys, torch
from clearspan_engines.torch.modules import ExportedModule

torch.cuda.set_device(1)
module = ExportedModule(torch, pathlib.Path(sys.argv[1]), torch.device("cuda:1"))
print(*(torch.cuda.max_memory_allocated(gpu) > 0 for gpu in (0, 1)))
"""
TENSORRT_OPTIONS = {
    "precision_mode": "BF16",
    "trt_force_timing_cache": "1",
    "trt_detailed_build_log": "off",
    "trt_cuda_graph_enable": "1",
}
CUDA_OPTIONS = {"use_tf32": "off", "use_ep_level_unified_stream": "1", "enable_cuda_graph": "1"}


def accelerator(name, options):
    pairs = " ".join(f'parameters {{ key: "{k}" value: "{v}" }}' for k, v in options.items())
    chosen = f'gpu_execution_accelerator {{ name: "{name}" {pairs} }}'
    return f"optimization {{ execution_accelerators {{ {chosen} }} }}\n"


def has_onnx_gpu():
    if not find_spec("onnxruntime"):
        return False
    return "CUDAExecutionProvider" in import_module("onnxruntime").get_available_providers()


needs_onnx_gpu = pytest.mark.skipif(not has_onnx_gpu(), reason="needs the `onnx-gpu` extra")


def onnx_models():
    shrinks = param("memory.enable_memory_arena_shrinkage", "gpu:7")
    return [
        onnx_model("onnx", dense_graph(), ON_GPU),
        onnx_model("shared_onnx", dense_graph(), SHARED),
        onnx_model("onnx_fill", FILL, ON_GPU + FILL_IO),
        onnx_model("cuda", dense_graph(), ON_GPU + accelerator("cuda", CUDA_OPTIONS) + shrinks),
        onnx_model("tensorrt", dense_graph(), ON_GPU + accelerator("tensorrt", TENSORRT_OPTIONS)),
    ]


def torch_models(torch):
    class Lookup(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding.from_pretrained(torch.tensor(TABLE))

        def forward(self, ids):
            return self.table(ids).tanh()

    class Fill(torch.nn.Module):
        def forward(self, size):
            return torch.ones([int(size)], device=size.device)

    def scripted(module):
        return lambda folder: torch.jit.script(module).save(folder / "model.pt")

    def exported(folder):
        program = torch.export.export(Lookup(), (torch.tensor(IDS),))
        torch.export.save(program, folder / "model.pt2")

    def exported_on_gpu(folder):
        program = torch.export.export(Lookup().cuda(), (torch.tensor(IDS).cuda(),))
        torch.export.save(program, folder / "model.pt2")

    return [
        SavedModel("gpu_export", ON_GPU + LOOKUP_IO, exported_on_gpu),
        SavedModel("gpu_export_on_cpu", ON_CPU + LOOKUP_IO, exported_on_gpu),
        SavedModel("script", ON_GPU + LOOKUP_IO, scripted(Lookup())),
        SavedModel("export", ON_GPU + LOOKUP_IO, exported),
        SavedModel("shared_script", SHARED + LOOKUP_IO, scripted(Lookup())),
        SavedModel("shared_export", SHARED + LOOKUP_IO, exported),
        SavedModel("torch_fill", ON_GPU + FILL_IO, scripted(Fill())),
    ]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    need_gpu()
    models = [
        *torch_models(pytest.importorskip("torch", reason="needs the `torch` extra")),
        *(onnx_models() if has_onnx_gpu() else ()),
        python_model("dlpack", ON_GPU + PAIRS, DLPACK),
        python_model("last_gpu", ON_GPU + PAIRS, FROM_LAST_GPU),
    ]
    with Server(tmp_path_factory.mktemp("gpu"), models, ["--require-gpu"]) as server:
        yield server


def assert_timed_on_the_gpu(server, id):
    phases = spans_named(server, id, "copy_in", "compute", "copy_out")
    assert [span["attributes"]["clearspan.device"] for span in phases] == ["cuda:0"] * 3
    assert all(span["end_ns"] > span["start_ns"] for span in phases)


def dense_on_cpu(x):
    session = import_module("onnxruntime").InferenceSession(
        dense_graph().SerializeToString(), providers=["CPUExecutionProvider"]
    )
    return session.run(None, {"x": x})[0]


@needs_onnx_gpu
def test_onnx_matches_the_cpu(server, grpc_client):
    result = grpc_client.infer("onnx", {"x": X}, request_id="onnx")
    np.testing.assert_allclose(result["y"], dense_on_cpu(X), atol=1e-2)  # TF32
    assert_timed_on_the_gpu(server, "onnx")


@needs_onnx_gpu
@pytest.mark.parametrize(("model", "tolerance"), [("cuda", 1e-5), ("tensorrt", 0.1)])
def test_a_provider_takes_tritons_options_and_reads_each_input(
    server, grpc_client, model, tolerance
):
    if model == "tensorrt" and server.findings("cpu_fallback", model):
        pytest.skip("needs TensorRT's libraries")
    # From the third run on, a CUDA graph would replay an earlier one.
    for x in (X, -X, X / 2, X / -3, X[::-1].copy()):
        result = grpc_client.infer(model, {"x": x})
        np.testing.assert_allclose(result["y"], dense_on_cpu(x), atol=tolerance)


@pytest.mark.parametrize("model", ["script", "export", "gpu_export"])
def test_torch_matches_the_cpu(server, grpc_client, model):
    result = grpc_client.infer(model, {"ids": IDS}, request_id=model)
    np.testing.assert_allclose(result["y"], np.tanh(TABLE[IDS]), atol=1e-5)
    assert_timed_on_the_gpu(server, model)


def test_a_file_from_a_gpu_runs_on_the_cpu(server, grpc_client):
    result = grpc_client.infer("gpu_export_on_cpu", {"ids": IDS})
    np.testing.assert_allclose(result["y"], np.tanh(TABLE[IDS]), atol=1e-5)


def test_a_file_from_one_gpu_takes_no_memory_there_when_it_loads_on_another(server):
    if import_module("torch").cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    file = server.repository / "gpu_export/1/model.pt2"
    used = subprocess.check_output([sys.executable, "-c", MEMORY_ON_EACH_GPU, file], text=True)
    assert used.split() == ["False", "True"]


@pytest.mark.parametrize("model", [pytest.param("onnx_fill", marks=needs_onnx_gpu), "torch_fill"])
def test_out_of_memory_fails_one_batch(server, grpc_client, model):
    with rejected(naming="size INT64 [1]"):
        grpc_client.infer(model, {"size": np.array([1 << 40])})
    assert server.findings("out_of_memory", model)
    assert grpc_client.infer(model, {"size": np.array([2])}).lists() == {"y": [1, 1]}


def test_a_device_side_assert_replaces_the_worker(server, grpc_client):
    with rejected(naming="CUDA_ERROR_ASSERT"):
        grpc_client.infer("script", {"ids": IDS + 9})
    assert server.findings("cuda_context_lost", "script")
    assert grpc_client.infer("script", {"ids": IDS})["y"].shape == (2, 3)


@pytest.mark.parametrize("kind", [pytest.param("onnx", marks=needs_onnx_gpu), "script", "export"])
def test_instances_that_share_a_context_keep_their_answers_apart(server, grpc_client, kind):
    model = f"shared_{kind}"
    inputs = [{"x": X * n / 60} if kind == "onnx" else {"ids": (IDS + n) % 5} for n in range(60)]

    replies = [grpc_client.submit(model, each, request_id=model) for each in inputs]

    for each, reply in zip(inputs, replies, strict=True):
        expected = grpc_client.infer(kind, each)["y"]
        np.testing.assert_allclose(reply.result()["y"], expected, atol=1e-5)
    (entry,) = [each for each in server.debug("models")["models"] if each["model"] == model]
    assert len({worker["pid"] for worker in entry["workers"]}) == 1
    assert spans_named(server, model, "compute")


def test_a_device_side_assert_replaces_a_shared_worker(server, grpc_client):
    with rejected(naming="CUDA_ERROR_ASSERT"):
        grpc_client.infer("shared_script", {"ids": IDS + 9})
    for _ in range(3):
        assert grpc_client.infer("shared_script", {"ids": IDS})["y"].shape == (2, 3)


def test_a_python_model_answers_with_a_cuda_tensor(server, grpc_client):
    result = grpc_client.infer("dlpack", {"x": floats([1, 2])}, request_id="dlpack")
    assert result.lists() == {"y": [2, 4]}
    assert spans_named(server, "dlpack", "copy_out")


def test_a_python_model_exports_a_tensor_from_any_gpu(server, grpc_client):
    assert grpc_client.infer("last_gpu", {"x": floats([1, 2])}).lists() == {"y": [4, 8]}


def test_nvml_sees_the_models_memory(server):
    used = server.metric("nv_gpu_memory_used_bytes")
    assert 0 < used < server.metric("nv_gpu_memory_total_bytes")
