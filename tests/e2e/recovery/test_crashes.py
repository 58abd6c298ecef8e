"""Shared memory tells the gateway that a dead worker had not begun a request."""

import psutil

from harness import NUMBERS, TIMEOUT, ints, python_model, wait_until

ANSWERS_ITS_PID = """
import os

class TritonPythonModel:
    def execute(self, requests):
        pid = pb_utils.Tensor("OUT", np.int32([[os.getpid()]]))
        return [pb_utils.InferenceResponse([pid]) for _ in requests]
"""
MODELS = [python_model("m", NUMBERS + "max_batch_size: 1", ANSWERS_ITS_PID)]
ROW = {"IN": ints([[1]])}


def test_a_request_that_was_sent_but_never_begun_runs_on_the_new_worker(server, grpc_client):
    worker = psutil.Process(grpc_client.infer("m", ROW)["OUT"].item())
    worker.suspend()
    sent = grpc_client.submit("m", ROW)
    wait_until(lambda: server.debug("traces", status="running")["traces"], "it has arrived")
    worker.kill()

    assert sent.result(TIMEOUT)["OUT"].item() != worker.pid
    assert server.findings("worker_crashed", "m") and not server.findings("internal_error")
