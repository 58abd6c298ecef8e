"""A model runs under its own interpreter, and so with its own numpy."""

import subprocess
import sys

import numpy as np
from tritonclient.utils import triton_to_np_dtype

from harness import Client, Server, assert_same, inp, out, param, python_model, strings
from harness.needs import model_environment

TYPES = ["BOOL", "UINT8", "INT64", "FP16", "FP32", "FP64", "STRING"]
SOURCE = """
    import json, sys

    class TritonPythonModel:
        async def execute(self, requests):
            outputs = [
                pb_utils.Tensor(f"OUT_{tensor.name()}", tensor.as_numpy())
                if tensor.name() in ("STRING", "BOOL")
                else pb_utils.Tensor.from_dlpack(f"OUT_{tensor.name()}", tensor.to_dlpack())
                for tensor in requests[0].inputs()
            ]
            versions = json.dumps([sys.version_info[:2], np.__version__])
            outputs.append(pb_utils.Tensor("REPORT", np.array([versions])))
            return [pb_utils.InferenceResponse(outputs)]
"""


def model_under(path):
    tensors = "".join(inp(kind, kind, [-1]) + out(f"OUT_{kind}", kind, [-1]) for kind in TYPES)
    config = tensors + out("REPORT", "STRING", [1]) + param("EXECUTION_ENV_PATH", path)
    return python_model("own", config, SOURCE)


def versions_after_echo(server):
    """Large enough that some tensors go through shared memory, and small enough that some don't."""
    numbers = np.arange(40_000) % 7
    inputs = {kind: numbers.astype(triton_to_np_dtype(kind)) for kind in TYPES if kind != "STRING"}
    inputs["STRING"] = strings([b"", b"a\0", "é".encode()])
    with Client(server, "grpc") as client:
        result = client.infer("own", inputs)
    for name, array in inputs.items():
        assert_same(result[f"OUT_{name}"], array)
    assert server.findings(model="own") == []
    return result.report


def test_a_virtualenv_with_numpy_1_and_nothing_else(tmp_path):
    with Server(tmp_path, [model_under(model_environment("numpy1"))]) as server:
        assert versions_after_echo(server)[1] == "1.26.4"


def test_a_conda_pack_archive_of_another_python_in_the_models_folder(tmp_path):
    folder = tmp_path / "repository" / "own"
    folder.mkdir(parents=True)
    (folder / "env.tar.gz").symlink_to(model_environment("python310.tar.gz"))

    with Server(tmp_path, [model_under("$$TRITON_MODEL_DIRECTORY/env.tar.gz")]) as server:
        assert versions_after_echo(server) == [[3, 10], "1.26.4"]


def load_error(tmp_path, environment):
    flags = ["--model-control-mode", "explicit"]
    with Server(tmp_path, [model_under(environment)], flags) as server:
        response = server.http.post("/v2/repository/models/own/load")
    assert response.status_code == 400
    return response.json()


def test_an_environment_without_numpy_is_told_what_to_install(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)

    error = load_error(tmp_path, tmp_path / "bare")

    assert "numpy" in error["error"] and "numpy and msgspec" in error["hint"], error


def test_a_path_that_is_no_environment_is_named(tmp_path):
    error = load_error(tmp_path, tmp_path / "absent.tar.gz")

    assert "EXECUTION_ENV_PATH" in error["error"] and "absent.tar.gz" in error["error"]
