"""Repositories and requests as people really write them."""

import codecs
import math

import pytest

from harness import LENIENT, NUMBERS, Client, Model, Server, inp, ints, out, scale, step
from harness.gpus import fake_gpus

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
ON_GPU = scale("on_gpu", 2, "instance_group { kind: KIND_GPU }")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("real")
    repository = directory / "repository"
    twice = step("windows", {"IN": "IN"}, {"OUT": "half"}) + step(
        "linked", {"IN": "half"}, {"OUT": "OUT"}
    )
    for model in (
        scale("windows", 2),
        scale("linked", 3),
        ON_GPU,
        Model("floats", "echo.py", inp("INPUT0", "FP32", [-1]) + out("OUTPUT0", "FP32", [-1])),
        Model("no_folder", None, f"{NUMBERS} ensemble_scheduling {{ {twice} }}", versions=()),
        Model(
            "engine", None, 'platform: "tensorrt_plan"', files={"1/model.plan": ""}, verbatim=True
        ),
    ):
        model.write(repository)
    config = repository / "windows/config.pbtxt"
    text = "# modèle\n".encode("cp1252") + config.read_bytes()
    config.write_bytes(codecs.BOM_UTF8 + text.replace(b"\n", b"\r\n"))
    for name in ("config.pbtxt", "1/model.py"):
        file = repository / "linked" / name
        file.symlink_to(file.rename(directory / file.name))
    for stray in (".ipynb_checkpoints", "__pycache__", "linked/.ipynb_checkpoints", "linked/old"):
        (repository / stray).mkdir()
    (repository / "README.md").touch()

    with Server(directory, [], LENIENT, env=NO_GPU) as server:
        yield server


def test_a_bom_crlf_links_strays_and_an_ensemble_with_no_folder(server):
    with Client(server, "http") as client:
        assert client.infer("no_folder", {"IN": ints([1])}).lists() == {"OUT": [6]}
    assert {f["context"].get("model") for f in server.findings()} == {"on_gpu", "engine"}


def test_a_gpu_model_runs_on_the_cpu_with_a_warning(server):
    (finding,) = server.findings(model="on_gpu")

    assert server.model_ready("on_gpu")
    assert (finding["code"], finding["severity"]) == ("gpu_missing", "warning")


def test_require_gpu_makes_that_an_error(tmp_path):
    server = Server(tmp_path, [ON_GPU], ["--require-gpu"], env=NO_GPU)
    server.reap(60)

    assert server.process.returncode == 1
    assert "error[gpu_missing]" in server.log()


def test_so_does_a_broken_driver_for_a_model_that_could_run_anywhere(tmp_path):
    env = fake_gpus(tmp_path) | {"FAKE_FAULT": "803"}
    server = Server(tmp_path, [scale("anywhere", 2)], ["--require-gpu"], env=env)
    server.reap(60)

    assert server.process.returncode == 1
    assert "cuInit returned CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" in server.log()


def test_a_model_for_an_engine_that_we_lack_fails_alone(server):
    (finding,) = server.findings(model="engine")

    assert not server.model_ready("engine")
    assert finding["code"] == "engine_unsupported" and "onnxruntime" in finding["hint"]


@pytest.mark.parametrize("start", [b"", codecs.BOM_UTF8, b"\r\n "])
@pytest.mark.parametrize("content_type", [None, "application/x-www-form-urlencoded"])
def test_a_request_as_typed(server, start, content_type):
    body = b'{"inputs": [{"name": "IN", "datatype": "INT32", "shape": [2], "data": [1.0, 2e1]}]}'
    headers = {"content-type": content_type} if content_type else {}

    response = server.http.post("/v2/models/windows/infer", content=start + body, headers=headers)

    assert response.json()["outputs"][0]["data"] == [2, 40]


def test_nan_and_infinity_as_python_writes_them(server):
    tensor = '{"name": "INPUT0", "datatype": "FP32", "shape": [2], "data": [NaN, -Infinity]}'

    response = server.http.post("/v2/models/floats/infer", content=f'{{"inputs": [{tensor}]}}')

    nan, infinity = response.json()["outputs"][0]["data"]
    assert math.isnan(nan) and infinity == -math.inf


def test_a_fraction_for_an_integer_is_refused_and_not_rounded(server):
    tensor = {"name": "IN", "datatype": "INT32", "shape": [1], "data": [1.5]}

    response = server.http.post("/v2/models/windows/infer", json={"inputs": [tensor]})

    assert response.status_code == 400 and "`IN`" in response.json()["error"]


@pytest.mark.parametrize(
    ("body", "meant"),
    [({"in": [1]}, "IN"), ({"numbers": [1]}, "IN"), ({"IN": [1], "stop": ["."]}, None)],
)
def test_a_list_that_names_no_input_of_generate_gets_the_input_that_it_was_meant_for(
    server, body, meant
):
    error = server.http.post("/v2/models/windows/generate", json=body).json()

    assert (error["code"], error["context"].get("near_match")) == ("unknown_tensor", meant)


def test_openais_clients_can_read_an_error_from_any_of_their_paths(server):
    for path, code in (("/v1/models/absent", "unknown_model"), ("/v1/files", "unknown_route")):
        response = server.http.get(path)

        assert (response.status_code, response.json()["error"]["code"]) == (404, code)
