"""The server that most smoke tests share, and the collector that it exports to."""

import pytest

from harness import (
    DECOUPLED,
    NUMBERS,
    Model,
    Server,
    ensemble,
    inp,
    out,
    probe,
    python_model,
    scale,
    step,
)
from harness.collector import Collector

DIVIDES = """
class TritonPythonModel:
    def execute(self, requests):
        value = 60 // int(requests[0].inputs()[0].as_numpy()[0])
        return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", np.int32([value]))])]
"""
TEXT = inp("IN", "STRING", [-1]) + out("OUT", "STRING", [-1])
REPEATS_TEXT = """
class TritonPythonModel:
    def execute(self, requests):
        text = requests[0].inputs()[0].as_numpy()
        return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", text)])]
"""
ONLY_FULL_BATCHES = "max_batch_size: 3 dynamic_batching { max_queue_delay_microseconds: 600000000 }"
MODELS = [
    scale("double", 2),
    python_model("divide", NUMBERS, DIVIDES),
    python_model("text", TEXT, REPEATS_TEXT),
    probe("batched", ONLY_FULL_BATCHES),
    Model("repeat", "repeat.py", NUMBERS + DECOUPLED),
    Model("total", "accumulate.py", NUMBERS + "max_batch_size: 2 sequence_batching {}"),
    Model("caller", "caller.py", inp("IN", "INT32", [-1]) + out("REPORT", "STRING", [1])),
    ensemble(
        "double_then_divide",
        NUMBERS,
        step("double", {"IN": "IN"}, {"OUT": "doubled"}),
        step("divide", {"IN": "doubled"}, {"OUT": "OUT"}),
    ),
    ensemble(
        "double_each",
        NUMBERS,
        step("repeat", {"IN": "IN"}, {"OUT": "one"}),
        step("double", {"IN": "one"}, {"OUT": "OUT"}),
    ),
]


@pytest.fixture(scope="package")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="package")
def server(tmp_path_factory, collector):
    with Server(
        tmp_path_factory.mktemp("smoke"), MODELS, ["--capture=all"], env=collector.env
    ) as server:
        yield server
