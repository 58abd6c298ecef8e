"""A worker whose clients have all left is replaced if it is stuck, but not if it is working."""

import pytest

from harness import NUMBERS, TIMEOUT, grpc_request, ints, python_model

FIRST_CALL = """
import functools, os, subprocess, sys, time

SPIN = "import time\\nend = time.monotonic() + 6\\nwhile time.monotonic() < end: pass"
WORK = {
    "computes": lambda: exec(SPIN),
    "runs_a_compiler": lambda: subprocess.run([sys.executable, "-c", SPIN]),
    "is_stuck": lambda: os.path.exists("was_stuck") or (os.mkdir("was_stuck"), time.sleep(600)),
}

class TritonPythonModel:
    def initialize(self, args):
        self.prepare = functools.cache(WORK[args["model_name"]])

    def execute(self, requests):
        import support
        if gate := support.parameters(requests[0]).get("gate"):
            support.signal(gate, "entered")
        self.prepare()
        return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", np.int32([1]))])]
"""
MODELS = [
    python_model(name, NUMBERS, FIRST_CALL) for name in ("computes", "runs_a_compiler", "is_stuck")
]
FLAGS = ["--abandon-secs=2"]


@pytest.mark.parametrize(
    ("model", "is_replaced"), [("computes", False), ("runs_a_compiler", False), ("is_stuck", True)]
)
def test_a_model_comes_to_serve_after_its_first_client_gave_up(server, gate, model, is_replaced):
    impatient = server.stub.ModelInfer.future(
        grpc_request(model, {"IN": ints([1])}, gate.parameters)
    )
    gate.wait_for("entered")
    impatient.cancel()

    assert server.stub.ModelInfer(grpc_request(model, {"IN": ints([1])}), TIMEOUT).outputs
    assert bool(server.findings("worker_hung", model)) == is_replaced
