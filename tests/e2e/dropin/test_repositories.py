"""Several repositories, and reloads under load."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from harness import Client, Server, ensemble, inp, ints, out, python_model, scale, step, wait_until

ONE = {"IN": ints([1])}
EXPLICIT = ["--model-control-mode", "explicit", "--load-model", "*"]


def wrapper(config=""):
    tensors = inp("IN", "INT32", [-1]) + out("OUT", "INT32", [-1])
    return ensemble("wrapper", tensors + config, step("scale", {"IN": "IN"}, {"OUT": "OUT"}))


def test_an_ensemble_finds_its_step_in_another_repository(tmp_path):
    scale("scale", 5).write(tmp_path / "second")

    with (
        Server(tmp_path, [wrapper()], ["--model-repository", str(tmp_path / "second")]) as server,
        Client(server, "grpc") as client,
    ):
        assert client.infer("wrapper", ONE).lists() == {"OUT": [5]}


@pytest.mark.parametrize("ever_loads", [True, False])
def test_a_model_is_ready_when_the_first_loads_are_over_or_have_taken_long(
    tmp_path, gate, ever_loads
):
    source = f"""
        import support

        class TritonPythonModel:
            def initialize(self, args):
                support.wait_at({gate.path!r})

            def execute(self, requests):
                pass
    """
    server = Server(tmp_path, [scale("scale", 2), python_model("slow", "", source)])
    try:
        server.wait_started("live")
        wait_until(lambda: '"model_ready"' in server.log(), "the quick model has loaded")
        is_early = server.model_ready("scale")
        # On a very slow machine, the wait may be over already.
        assert not is_early or time.time() - psutil.Process(server.process.pid).create_time() > 9
        if ever_loads:
            gate.open()

        wait_until(lambda: server.model_ready("scale"), "the quick model is ready")
        if ever_loads:
            wait_until(lambda: server.model_ready("slow"), "the slow model is ready")
        assert server.http.get("/v2/health/ready").is_success == ever_loads
    finally:
        server.__exit__()


def test_reloads_drop_no_request_and_never_go_back(tmp_path):
    done = threading.Event()

    def keep_asking(protocol, model):
        answers = []
        with Client(server, protocol) as client:
            while not (done.is_set() and answers[-1:] == [4]):
                answers.append(client.infer(model, ONE)["OUT"].item())
        return answers

    with Server(tmp_path, [scale("scale", 1), wrapper()], EXPLICIT) as server:
        with ThreadPoolExecutor() as pool:
            askers = [
                pool.submit(keep_asking, protocol, model)
                for protocol in ("http", "grpc")
                for model in ("scale", "wrapper")
            ]
            try:
                for factor in (2, 3, 4):
                    scale("scale", factor).write(server.repository)
                    server.http.post("/v2/repository/models/scale/load").raise_for_status()
            finally:
                done.set()
        for asker in askers:
            assert asker.result() == sorted(asker.result())


def test_a_cached_ensemble_forgets_its_answers_when_a_step_is_reloaded(tmp_path):
    models = [scale("scale", 1), wrapper("response_cache { enable: true }")]

    with (
        Server(tmp_path, models, [*EXPLICIT, "--cache-config", "local,size=65536"]) as server,
        Client(server, "http") as client,
    ):
        assert client.infer("wrapper", ONE).lists() == {"OUT": [1]}
        scale("scale", 2).write(server.repository)
        client.raw.load_model("scale")

        assert client.infer("wrapper", ONE).lists() == {"OUT": [2]}
