"""A log that nobody reads stops neither the models nor the probes."""

import json
import subprocess

from harness import NUMBERS, TIMEOUT, Server, python_model, scale

CHATTY = """
import os, support

class TritonPythonModel:
    def execute(self, requests):
        for _ in range(100):
            print("x" * 60_000, flush=True)
            os.write(2, b"native " * 100 + b"\\n")
        return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", np.int32([1]))])]
"""
MODELS = [python_model("chatty", NUMBERS, CHATTY), scale("quiet", 2)]


def flood(server):
    """The model prints more than the pipe and the log's queue can hold."""
    for model in ["chatty"] * 4 + ["quiet"]:
        assert server.http.post(f"/v2/models/{model}/generate", json={"IN": 1}).is_success
    assert server.http.get("/v2/health/live").is_success


def test_serving_goes_on_and_the_loss_is_reported_once_the_log_is_read_again(tmp_path):
    with Server(tmp_path, MODELS, output=subprocess.PIPE) as server, server.process.stdout as log:
        flood(server)
        assert server.http.post("/v2/models/quiet/generate", json={"IN": -1}).is_client_error

        events = []
        while not events or events[-1]["event"] != "log_lines_dropped":
            events.append(json.loads(log.readline()))

    assert events[-1]["count"] > 0
    assert "model_error" in [event["event"] for event in events]


def test_the_server_can_stop_while_its_log_is_blocked(tmp_path):
    with Server(tmp_path, MODELS, output=subprocess.PIPE) as server, server.process.stdout:
        flood(server)
        server.process.terminate()
        assert server.process.wait(TIMEOUT) == 0


def test_serving_goes_on_after_the_logs_reader_has_gone(tmp_path):
    with Server(tmp_path, MODELS, output=subprocess.PIPE) as server:
        server.process.stdout.close()
        flood(server)
