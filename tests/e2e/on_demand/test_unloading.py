"""Idle models are unloaded, and a memory limit evicts the least recently used."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import (
    NUMBERS,
    TIMEOUT,
    Client,
    Model,
    Server,
    ensemble,
    ints,
    python_model,
    step,
    wait_until,
)

from .models import ON_DEMAND, doubler, hold, load_count, loaded, post, relay, said, wait_loaded

SEQUENCES = "sequence_batching { max_sequence_idle_microseconds: 600000000 }"
# Two models of this size fit the limit, with their interpreters, and three do not.
MIB, LIMIT = 100, "--max-model-memory-bytes=280MiB"
# It stands for a model on a GPU that has room for only one: the file is the GPU's memory.
TAKES_THE_DEVICE = """
    import os

    class TritonPythonModel:
        def initialize(self, args):
            if os.path.exists("device"):
                raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
            open("device", "w").close()

        def execute(self, requests):
            return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", np.ones(1, np.int32))])]

        def finalize(self):
            os.unlink("device")
"""


def over(name, model):
    return ensemble(name, NUMBERS, step(model, {"IN": "IN"}, {"OUT": "OUT"}))


def begin_call(server, model):
    """Start a request that stays in its model. Returns its future, and the gate that holds it."""
    gate, called = hold(server, "call", model), server.directory / f"called-{model}"
    called.unlink(missing_ok=True)
    with Client(server, "http") as client:
        answer = client.submit(model, {"IN": ints([1])})
    wait_until(called.exists, f"{model} is executing")
    return answer, gate


def unloads(server):
    events = [event for event in server.log_events() if event["event"] == "model_unloaded"]
    return [(event["model"], event["reason"]) for event in events]


def test_idle_models_go_but_not_busy_or_kept_ones_or_open_sequences(tmp_path):
    models = [
        *map(doubler, ("idle", "busy", "kept", "step", "kept_step")),
        Model("total", "accumulate.py", NUMBERS + SEQUENCES),
        over("pipeline", "step"),
        over("kept_pipeline", "kept_step"),
    ]
    kept = ("kept", "kept_pipeline", "kept_step")
    flags = [*ON_DEMAND, "--idle-unload-secs=1", *(f"--load-model={name}" for name in kept[:2])]
    with Server(tmp_path, models, flags) as server, Client(server, "grpc") as client:
        client.raw.unload_model("kept")
        assert post(server, "kept").status_code == 200
        client.infer("total", {"IN": ints([5])}, sequence_id=1, sequence_start=True)
        answer, gate = begin_call(server, "busy")
        assert post(server, "idle").status_code == post(server, "pipeline").status_code == 200

        wait_loaded(server, "busy", "total", *kept)
        gate.unlink()
        assert answer.result(TIMEOUT).lists() == {"OUT": [2]}
        total = client.infer("total", {"IN": ints([2])}, sequence_id=1, sequence_end=True)
        assert total.lists() == {"OUT": [7]}
        wait_loaded(server, *kept)

        assert post(server, "idle").status_code == 200
        assert load_count(server, "idle") == 2
        assert server.http.get("/v2/health/ready").status_code == 200
        assert [f for f in server.findings() if f["severity"] != "info"] == []


def test_a_sequence_keeps_the_ensemble_that_it_runs_through(tmp_path):
    steps = step("first", {"IN": "IN"}, {"OUT": "x"}), step("total", {"IN": "x"}, {"OUT": "OUT"})
    models = [
        *map(doubler, ("first", "idle")),
        Model("total", "accumulate.py", NUMBERS + SEQUENCES),
        ensemble("pipeline", NUMBERS, *steps),
    ]
    flags = [*ON_DEMAND, "--idle-unload-secs=1"]
    with Server(tmp_path, models, flags) as server, Client(server, "grpc") as client:
        client.infer("pipeline", {"IN": ints([5])}, sequence_id=1, sequence_start=True)
        assert post(server, "idle").status_code == 200
        wait_loaded(server, "pipeline", "first", "total")

        total = client.infer("pipeline", {"IN": ints([2])}, sequence_id=1, sequence_end=True)
        assert total.lists() == {"OUT": [14]}
        wait_loaded(server)


def test_an_eviction_is_not_held_up_by_a_call_from_finalize(tmp_path):
    models = [relay("leaving", "cold", "finalize"), doubler("cold"), doubler("next")]
    with Server(tmp_path, models, [*ON_DEMAND, "--max-model-memory-bytes=1MiB"]) as server:
        assert [post(server, name).status_code for name in ("leaving", "next")] == [200] * 2

        assert "model `cold` is not loaded" in said(server, "leaving")


def test_the_least_recently_used_model_is_evicted(tmp_path):
    with Server(tmp_path, [doubler(n, mib=MIB) for n in "abc"], [*ON_DEMAND, LIMIT]) as server:
        for name in "abac":
            assert post(server, name).status_code == 200
        wait_loaded(server, "a", "c")

        # The size of `b` is known by now, so room is made before it loads.
        gate = hold(server, "load", "b")
        with Client(server, "http") as client:
            answer = client.submit("b", {"IN": ints([1])})
        wait_until(lambda: load_count(server, "b") == 2, "b is loading")
        assert loaded(server) == {"c"}
        gate.unlink()
        answer.result(TIMEOUT)

        assert unloads(server) == [("b", "evicted"), ("a", "evicted")]
        assert server.statistics("b")["inference_count"] == 2
        assert server.findings("model_memory_exceeded") == []


def test_models_in_use_are_not_evicted_and_a_further_load_is_refused(tmp_path):
    models = [*(doubler(name, mib=MIB) for name in "abcd"), over("pipeline", "a")]
    with Server(tmp_path, models, [*ON_DEMAND, LIMIT]) as server:
        calls = [begin_call(server, name) for name in "abc"]

        refusal = post(server, "d")
        assert (refusal.status_code, refusal.json()["code"]) == (503, "overloaded")
        assert "--max-model-memory-bytes is 280 MiB" in refusal.json()["error"]
        (warning,) = wait_until(lambda: server.findings("model_memory_exceeded"), "a warning")
        assert warning["context"]["memory_bytes"] > 3 * MIB << 20
        assert loaded(server) == {"a", "b", "c"}
        assert server.http.get("/v2/models/pipeline").status_code == 200  # It needs no memory.

        for answer, gate in calls:
            gate.unlink()
            answer.result(TIMEOUT)
        assert post(server, "d").status_code == 200
        wait_loaded(server, "c", "d")


def test_an_ensemble_that_is_larger_than_the_limit_is_served_and_stays(tmp_path):
    models = [doubler("large", mib=MIB), over("pipeline", "large")]
    with Server(tmp_path, models, [*ON_DEMAND, "--max-model-memory-bytes=50MiB"]) as server:
        assert post(server, "pipeline").status_code == 200
        wait_until(lambda: server.findings("model_memory_exceeded"), "a warning")

        assert post(server, "pipeline").status_code == 200
        assert load_count(server, "large") == 1


def test_a_load_that_runs_out_of_memory_evicts_and_tries_again(tmp_path):
    models = [python_model(name, NUMBERS, TAKES_THE_DEVICE) for name in "ab"]
    with Server(tmp_path, models, ON_DEMAND) as server:
        assert [post(server, name).status_code for name in "aba"] == [200] * 3

        assert unloads(server) == [("a", "evicted"), ("b", "evicted")]


@pytest.mark.parametrize("frontends", [0, 2])
def test_no_request_is_lost_while_models_come_and_go(tmp_path, frontends):
    """Unloads race with requests at every stage, from decoding to waiting for a load."""
    models = [doubler("a"), doubler("b"), over("pipeline", "a")]
    with Server(tmp_path, models, [*ON_DEMAND, f"--frontends={frontends}"]) as server:

        def call(seed):
            chance = random.Random(seed)
            with Client(server, chance.choice(["http", "grpc"])) as client:
                for _ in range(40):
                    name = chance.choice(["a", "b", "pipeline"])
                    values = ints(range(chance.choice([1, 100_000])))
                    assert (client.infer(name, {"IN": values})["OUT"] == 2 * values).all()
                    if chance.random() < 0.2:
                        client.raw.unload_model(chance.choice(["b", "pipeline"]))

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(call, range(4)))

        assert load_count(server, "b") > 2
        assert server.findings("internal_error") == []
