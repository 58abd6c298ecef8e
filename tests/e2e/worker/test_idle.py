"""An idle worker stops waking, and still reports what then goes wrong."""

import time

import psutil

from harness import NUMBERS, grpc_request, ints, python_model, wait_until

SOURCE = """
import ctypes, os

class TritonPythonModel:
    def execute(self, requests):
        if requests[0].inputs()[0].as_numpy()[0]:
            ctypes.PyDLL(None).sleep(4)  # This holds the GIL.
        return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", np.int32([os.getpid()]))])]
"""
MODELS = [python_model("freezes", NUMBERS, SOURCE)]
FLAGS = ["--stall-secs=1"]


def is_asleep(pid):
    """Say whether no thread of a process wakes in two seconds, which is longer than a stall."""

    def switches():
        threads = psutil.Process(pid).threads()
        return {each.id: psutil.Process(each.id).num_ctx_switches() for each in threads}

    try:
        before = switches()
        time.sleep(2)
        return switches() == before
    except psutil.NoSuchProcess:  # Each tick starts a new thread for the freeze timer.
        return False


def test_a_sleeping_worker_raises_no_alarm_until_a_request_freezes_it(server, http_client):
    (pid,) = http_client.infer("freezes", {"IN": ints([0])})["OUT"]
    wait_until(lambda: is_asleep(int(pid)), "the worker sleeps")
    assert not server.findings("stall")

    server.stub.ModelInfer(grpc_request("freezes", {"IN": ints([1])}))

    findings = server.findings("stall")
    (frozen,) = [finding for finding in findings if "holds the GIL" in finding["message"]]
    assert frozen["context"]["where"].endswith("model.py:8")
