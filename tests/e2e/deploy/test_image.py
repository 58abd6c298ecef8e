"""The images, built and run. This needs root, buildah, debootstrap and bubblewrap."""

import json
import os
import re
import shutil

import pytest

from harness import floats, json_tensor, wait_until
from harness.images import Builder
from harness.saved_models import graph, onnx_model

pytestmark = pytest.mark.slow

# A container's network is its own, so the client runs inside it.
CLIENT = """
import sys, requests
url, body = "http://127.0.0.1:8000" + sys.argv[1], sys.stdin.read()
response = requests.request("POST" if body else "GET", url, data=body)
print(response.status_code, response.text)
"""
KERNEL = """
#include <cub/cub.cuh>
#include <cstdio>
__global__ void twice(float *x) { x[threadIdx.x] *= 2; }
int main() { int version; cudaRuntimeGetVersion(&version); printf("%d", version); }
"""


def request(container, path, body=None):
    """Return the status and the body, or two empty strings if nothing listens."""
    result = container.exec("python", "-c", CLIENT, path, stdin=json.dumps(body) if body else "")
    status, _, text = result.stdout.partition(" ")
    return status, text


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    if os.geteuid() != 0:
        pytest.skip("needs root")
    directory = tmp_path_factory.mktemp("images")
    try:
        builder = Builder(directory)
        builder.make_base()
        yield builder
    finally:
        shutil.rmtree(directory)


@pytest.fixture(scope="module")
def image(builder):
    return builder.build("Dockerfile")


@pytest.fixture(scope="module")
def gpu_image(builder):
    """The CPU's ONNX Runtime stands in for the engines, whose CUDA builds are gigabytes."""
    return builder.build("Dockerfile.gpu", EXTRAS="onnx")


def test_the_container_is_not_root_and_cannot_write_to_its_root(image):
    """The other tests mean little unless this holds. /var/tmp is open to all but for the mount."""
    result = image.run("-c", "id; touch /var/tmp/file", entrypoint="sh")

    assert result.stdout.startswith("uid=10001(clearspan) gid=10001(clearspan)")
    assert "Read-only file system" in result.stderr


def test_the_demo_tours_its_faults_and_goes_on_serving(image, tmp_path):
    with image.running(tmp_path / "log", "demo") as container:
        container.wait_for_log("?token=")
        body = {"inputs": [{"name": "TEXT", "datatype": "BYTES", "shape": [1], "data": ["good"]}]}
        status, answer = request(container, "/v2/models/sentiment/infer", body)
        console = container.exec(
            "python", "-c", "import requests; print(requests.get('http://127.0.0.1:8003/health'))"
        )

    assert "FAILED" not in container.log_path.read_text()
    assert status == "200", answer
    assert json.loads(answer)["outputs"][0]["data"]
    assert console.stdout == "<Response [200]>\n"


def test_the_default_command_serves_onnx_explains_a_failure_and_stops_cleanly(image, tmp_path):
    models = tmp_path / "models"
    onnx_model("double", graph("(float[2] x) => (float[2] y) { y = Add(x, x) }"), "").write(models)

    def infer(values):
        body = {"inputs": [json_tensor("x", floats(values))]}
        return request(container, "/v2/models/double/infer", body)

    with image.running(tmp_path / "log", models=models) as container:
        wait_until(lambda: request(container, "/v2/health/ready")[0] == "200", "it is ready")
        status, answer = infer([1, 21])
        assert (status, json.loads(answer)["outputs"][0]["data"]) == ("200", [2, 42])

        status, error = infer([1, 2, 3])
        why = container.exec("clearspan", "why")
        assert status == "400"
        assert f"error[{json.loads(error)['code']}]" in why.stdout, why.stderr

        # It listens on every address with no key. Nothing else, such as a failed write, is amiss.
        findings = container.exec("clearspan", "findings").stdout
        assert re.findall(r"warning\[(\w+)", findings) == ["open_to_network"]
        assert container.stop() == 0


def test_the_doctor_runs_a_model_through_each_engine_of_the_image(image):
    result = image.run("doctor", "--json")
    assert result.returncode == 0, result.stdout + result.stderr

    checks = json.loads(result.stdout)["checks"]
    passed = [check["name"].lower() for check in checks if check["status"] == "ok"]
    for engine in ("python", "onnx"):
        assert any(engine in name and name.endswith("on cpu") for name in passed), passed


def test_with_no_models_mounted_it_says_so(image):
    result = image.run()

    assert result.returncode != 0
    assert "/models" in result.stderr
    assert "Traceback" not in result.stderr


def test_the_gpu_images_pins_run_the_demo(gpu_image):
    result = gpu_image.run("demo", "--once")

    assert result.returncode == 0, result.stdout + result.stderr


def test_the_gpu_images_nvcc_compiles_and_links_a_kernel(gpu_image):
    """CUB's headers refuse an nvcc of another release.

    The paths and flags are those of FlashInfer, and DeepGEMM looks for STO_ENTRY.
    """
    script = """printf %s "$0" >twice.cu
        $CUDA_HOME/bin/nvcc -gencode=arch=compute_90a,code=sm_90a -c twice.cu
        c++ twice.o -L$CUDA_HOME/lib64 -lcudart -o twice
        $CUDA_HOME/bin/cuobjdump -symbols twice >&2
        ./twice"""
    result = gpu_image.run("-ec", script, KERNEL, entrypoint="sh")

    assert (result.returncode, result.stdout) == (0, "13000"), result.stderr
    assert "STO_ENTRY" in result.stderr
