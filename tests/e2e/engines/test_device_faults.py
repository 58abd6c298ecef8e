"""Placement, memory and lost contexts for Python models, against a stand-in for the driver."""

import numpy as np
import pytest

from harness import LENIENT, Client, Server, inp, ints, out, python_model, strings, wait_until
from harness.gpus import ON_GPU, fake_gpus

KERNELS = """
import ctypes, os

driver = ctypes.CDLL("libcuda.so.1")

class TritonPythonModel:
    def execute(self, requests):
        order = pb_utils.get_input_tensor_by_name(requests[0], "ORDER").as_numpy()[0].decode()
        if order.startswith("ruin"):
            driver.ruin_context()
        text = "CUDA error: an illegal memory access was encountered"
        if order.endswith("raise"):
            raise RuntimeError(text)
        if order.endswith("catch"):
            return [pb_utils.InferenceResponse(error=pb_utils.TritonError(text))]
        if order.startswith("CUDA"):
            raise KeyError(order)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("PID", np.int32([os.getpid()]))])]
"""
GREEDY = """
class TritonPythonModel:
    def execute(self, requests):
        np.empty(1 << 60, np.uint8)
"""
GREEDY_LOAD = """
class TritonPythonModel:
    def initialize(self, args):
        raise RuntimeError("CUDA out of memory. Tried to allocate 20.00 GiB")
    def execute(self, requests):
        pass
"""
PLACED = """
class TritonPythonModel:
    def initialize(self, args):
        self.place = args["model_instance_kind"] + args["model_instance_device_id"]
    def execute(self, requests):
        return [pb_utils.InferenceResponse([pb_utils.Tensor("PLACE", np.array([self.place]))])]
"""
TENSORS = inp("IN", "INT32", [-1]) + out("PLACE", "STRING", [1])
IN_THREES = "max_batch_size: 3 dynamic_batching { max_queue_delay_microseconds: 60000000 }\n"
MODELS = [
    python_model(
        "kernels", inp("ORDER", "STRING", [1]) + out("PID", "INT32", [1]) + ON_GPU, KERNELS
    ),
    python_model("greedy", TENSORS + IN_THREES + ON_GPU, GREEDY),
    python_model("greedy_load", TENSORS + ON_GPU, GREEDY_LOAD),
    python_model("anywhere", TENSORS, PLACED),
    python_model("second", TENSORS + "instance_group { gpus: [1] }", PLACED),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("devices")
    with Server(directory, MODELS, LENIENT, env=fake_gpus(directory)) as server:
        yield server


def order(server, text):
    tensor = {"name": "ORDER", "datatype": "BYTES", "shape": [1], "data": [text]}
    return server.http.post("/v2/models/kernels/infer", json={"inputs": [tensor]}).json()


def worker_pid(client):
    return client.infer("kernels", {"ORDER": strings([b"work"])})["PID"][0]


@pytest.mark.parametrize(("model", "places"), [("anywhere", "01"), ("second", "1")])
def test_instances_go_on_the_listed_gpus_or_else_on_all(http_client, model, places):
    seen = {http_client.infer(model, {"IN": ints([1])})["PLACE"][0].decode() for _ in range(4)}
    assert seen == {f"GPU{place}" for place in places}


@pytest.mark.parametrize("manner", ["raise", "catch"])
def test_a_lost_context_replaces_the_worker(server, http_client, manner):
    before = worker_pid(http_client)
    reply = order(server, f"ruin and {manner}")
    assert reply["code"] == "cuda_context_lost"
    assert reply["context"]["cuda_error"] == "CUDA_ERROR_ILLEGAL_ADDRESS"
    assert "kernels/1/model.py:" in reply["context"]["where"]
    assert worker_pid(http_client) != before
    assert not server.findings("worker_crashed")


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("raise", "execute_raised"),
        ("catch", "model_error"),
        ("CUDA out of memory", "execute_raised"),
    ],
)
def test_words_alone_are_no_device_fault(server, http_client, text, code):
    before = worker_pid(http_client)
    assert order(server, text)["code"] == code
    assert worker_pid(http_client) == before


def test_out_of_memory_gives_the_whole_batchs_shapes(server):
    with Client(server, "grpc") as client:
        replies = [client.submit("greedy", {"IN": np.ones((n, 5), np.int32)}) for n in (1, 2)]
    assert all("IN INT32 [3, 5]" in str(reply.exception()) for reply in replies)
    (finding,) = wait_until(lambda: server.findings("out_of_memory", "greedy"), "it is reported")
    assert finding["context"]["input_shapes"] == ["IN INT32 [3, 5]"]
    assert finding["context"]["batch_size"] == 2
    assert finding["context"]["where"].endswith("greedy/1/model.py:5")
    assert "max_batch_size" in finding["hint"]


def test_out_of_memory_at_load_keeps_its_cause(server):
    (finding,) = server.findings("out_of_memory", "greedy_load")
    assert "Tried to allocate 20.00 GiB" in finding["message"]
