"""What a few models and clients do that works on Triton 2.51."""

import json

import pytest

from harness import (
    NUMBERS,
    Client,
    Server,
    inp,
    ints,
    needs,
    out,
    param,
    probe,
    python_model,
    rejected,
)
from harness.remotes import EACH

SPAWNS = """
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

def doubled(values):
    return pb_utils.Tensor("OUT", values * 2).as_numpy()

class TritonPythonModel:
    def execute(self, requests):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            values = pool.submit(doubled, requests[0].inputs()[0].as_numpy()).result()
        return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", values)])]
"""
CHOOSES_EXECUTE = """
import c_python_backend_utils as c_utils

class TritonPythonModel:
    def initialize(self, args):
        self.execute = lambda requests: [
            c_utils.InferenceResponse([c_utils.Tensor(name, np.int32([1])) for name in "ZAM"])
        ]
"""
READS_TWICE = """
class TritonPythonModel:
    def execute(self, requests):
        call = pb_utils.InferenceRequest(model_name="each", inputs=requests[0].inputs())
        responses = call.exec(decoupled=True)
        assert not any(response.has_error() for response in responses)
        values = [t.as_numpy() for response in responses for t in response.output_tensors()]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", np.concatenate(values))])]
"""
THREE_OUTPUTS = inp("IN", "INT32", [-1]) + "".join(out(name, "INT32", [1]) for name in "AMZ")
MODELS = [
    python_model("chooses", THREE_OUTPUTS, CHOOSES_EXECUTE),
    python_model("reads_twice", NUMBERS, READS_TWICE),
    EACH,
    probe("probe"),
]


@pytest.mark.parametrize("environment", [None, "numpy1"])
def test_a_spawned_process_can_import_its_model(tmp_path, environment):
    config = NUMBERS
    if environment:
        config += param("EXECUTION_ENV_PATH", needs.model_environment(environment))
    with (
        Server(tmp_path, [python_model("spawns", config, SPAWNS)]) as server,
        Client(server, "http") as client,
    ):
        assert client.infer("spawns", {"IN": ints([1, 2])}).lists() == {"OUT": [2, 4]}


def test_outputs_keep_the_models_order_whatever_the_requests(client):
    result = client.infer("chooses", {"IN": ints([1])}, ["M", "A", "Z"])

    assert list(result.lists()) == ["Z", "A", "M"]


def test_a_short_stream_can_be_read_twice_and_a_long_one_says_that_it_cannot(http_client):
    assert http_client.infer("reads_twice", {"IN": ints([1, 2])}).lists() == {"OUT": [1, 2]}
    with rejected(naming="can be read only once"):
        http_client.infer("reads_twice", {"IN": ints([1] * 5000)})


def test_generate_reserves_no_parameter(server):
    given = {"timeout": 2.5, "priority": "high", "triton_x": 1, "id": "the model's"}
    body = {"IN": [1], "id": "the request's", "parameters": given}

    reply = server.http.post("/v2/models/probe/generate", json=body).json()

    report = json.loads(reply["REPORT"])
    assert (report["parameters"], report["id"], report["timeout"]) == (given, "the request's", 0)
