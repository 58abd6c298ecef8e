"""After a crash the model comes back, and each client is told the truth about its own request."""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest

from harness import (
    NUMBERS,
    TIMEOUT,
    Client,
    Server,
    ensemble,
    grpc_request,
    ints,
    json_tensor,
    python_model,
    step,
    wait_until,
)

# The worker is stopped between two requests, so that the next is sent to it but never begun.
ANSWERS_ITS_PID = """
import os

class TritonPythonModel:
    def execute(self, requests):
        pid = pb_utils.Tensor("OUT", np.int32([[os.getpid()]]))
        return [pb_utils.InferenceResponse([pid]) for _ in requests]
"""
DIES = """
import os

class TritonPythonModel:
    def execute(self, requests):
        os._exit(1)
"""
SEQUENCES = "max_batch_size: 1 sequence_batching { max_sequence_idle_microseconds: 600000000 %s }"
FULL_BATCHES = "max_batch_size: 3 dynamic_batching { max_queue_delay_microseconds: 600000000 }"
MODELS = [
    python_model("direct", NUMBERS + SEQUENCES % "direct {}", ANSWERS_ITS_PID),
    python_model(
        "oldest", NUMBERS + SEQUENCES % "oldest { max_candidate_sequences: 2 }", ANSWERS_ITS_PID
    ),
    python_model("fragile", NUMBERS + FULL_BATCHES, DIES),
    *(
        ensemble(name, NUMBERS + "max_batch_size: 1", step("fragile", {"IN": "IN"}, {"OUT": "OUT"}))
        for name in ("north", "south")
    ),
]
ROW = {"IN": ints([[1]])}


@pytest.mark.parametrize("model", ["direct", "oldest"])
def test_a_sequence_model_restarts_after_a_crash_that_follows_a_cancellation(
    server, grpc_client, model
):
    def send(**parameters):
        return server.stub.ModelInfer.future(grpc_request(model, ROW, parameters), TIMEOUT)

    def running():
        return len(server.debug("traces", status="running", model=model)["traces"])

    pid = grpc_client.infer(model, ROW, sequence_id=1, sequence_start=True)["OUT"].item()
    worker = psutil.Process(pid)
    worker.suspend()
    sent = send(sequence_id=1)
    wait_until(lambda: running() == 1, "one request is with the worker")
    queued = send(sequence_id=1)
    wait_until(lambda: running() == 2, "another is queued behind it")
    queued.cancel()
    wait_until(lambda: running() == 1, "its cancellation has ended the sequence")
    worker.kill()

    assert sent.exception().code() != grpc.StatusCode.DEADLINE_EXCEEDED
    assert grpc_client.infer(model, ROW, sequence_id=2, sequence_start=True)["OUT"].item() != pid
    assert server.findings("worker_crashed", model) and not server.findings("internal_error")


def test_one_crash_gives_each_client_of_the_batch_its_own_call_path(server):
    def call_path(model):
        body = {"inputs": [json_tensor("IN", ROW["IN"])]}
        reply = server.http.post(f"/v2/models/{model}/infer", json=body)
        (stored,) = server.trace(reply.headers["x-span-id"])["findings"]
        assert stored["context"] == reply.json()["context"]
        return stored["context"].get("call_path")

    with ThreadPoolExecutor(3) as pool:
        paths = list(pool.map(call_path, ["north", "south", "fragile"]))

    assert paths == [["north", "fragile"], ["south", "fragile"], None]


@pytest.mark.parametrize(
    "clean_up",
    [
        "scheduling.dynamic:DynamicBatcher.put_back",
        "supervisor.engine_model:LocalModel.instance_lost",
        "metrics.custom:CustomMetrics.release",
    ],
)
def test_a_bug_in_the_clean_up_is_reported_and_stops_neither_answers_nor_the_restart(
    tmp_path, clean_up
):
    module, method = clean_up.split(":")
    program = (
        f"import clearspan.cli, clearspan.{module} as faulty\n"
        f"faulty.{method} = lambda *_: 1 / 0\n"
        "clearspan.cli.main()"
    )
    model = python_model("m", NUMBERS + "max_batch_size: 1 dynamic_batching {}", ANSWERS_ITS_PID)
    with (
        Server(tmp_path, [model], command=[sys.executable, "-c", program, "serve"]) as server,
        Client(server, "grpc") as client,
    ):
        worker = psutil.Process(client.infer("m", ROW)["OUT"].item())
        worker.suspend()
        sent = client.submit("m", ROW)
        wait_until(lambda: server.debug("traces", status="running")["traces"], "it has arrived")
        worker.kill()

        assert "DEADLINE" not in str(sent.exception(TIMEOUT))
        assert client.infer("m", ROW)["OUT"].item() != worker.pid
        assert "ZeroDivisionError" in server.findings("internal_error")[0]["message"]
