"""A cold start shows as one in `why`, `trace`, `ps` and `why --model`."""

import json

import pytest

from harness import TIMEOUT, Client, Server, ints, wait_until

from .models import ON_DEMAND, caller, doubler, hold, load_count, post, wait_loaded, wait_open


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = [*map(doubler, ("lazy", "callee", "rare")), caller("caller", "callee")]
    flags = [*ON_DEMAND, "--idle-unload-secs=1", "--load-model=caller"]
    with Server(tmp_path_factory.mktemp("cold_starts"), models, flags) as server:
        yield server


def slow_cold_start(server, model, loading):
    """Call `model`, and let `loading` load only once `ps` has looked. Returns the ID and `ps`."""
    gate, loads = hold(server, "load", loading), load_count(server, loading)
    with Client(server, "grpc") as client:
        answer = client.submit(model, {"IN": ints([1])})
    wait_until(lambda: load_count(server, loading) > loads, f"{loading} is loading")
    (request,) = wait_open(server, model, 1)
    running = server.cli("ps").stdout
    gate.unlink()
    answer.result(TIMEOUT)
    return request["span_id"], running


def test_why_names_a_cold_start_and_why_the_model_was_cold(server):
    first, running = slow_cold_start(server, "lazy", "lazy")
    warm = post(server, "lazy").headers["x-span-id"]
    wait_loaded(server, "caller")
    again, _ = slow_cold_start(server, "lazy", "lazy")

    assert "cold" in running.split()
    verdict = json.loads(server.cli("why", first, "--json").stdout)
    assert (verdict["reason"], verdict["cold_start"]["reason"]) == ("cold_start", "not_loaded")
    assert (verdict["bottleneck"]["model"], verdict["bottleneck"]["stage"]) == (
        "lazy",
        "cold_start",
    )
    assert server.trace(verdict["cold_start"]["load_span_id"])["kind"] == "load"
    assert "cold start of lazy" in server.cli("trace", first).stdout
    text = " ".join(server.cli("why", again).stdout.split())
    assert "this was a cold start: `lazy` had been unloaded, because it was idle" in text
    assert "raise --idle-unload-secs" in text
    assert json.loads(server.cli("why", warm, "--json").stdout)["cold_start"] is None


def test_a_callees_cold_start_is_not_blamed_on_its_caller(server):
    id, _ = slow_cold_start(server, "caller", "callee")

    verdict = json.loads(server.cli("why", id, "--json").stdout)

    assert (verdict["bottleneck"]["model"], verdict["reason"]) == ("callee", "cold_start")
    assert sum(part["ns"] for part in verdict["critical_path"]) == verdict["duration_ns"]


def test_a_model_that_keeps_going_cold_is_diagnosed(server):
    for _ in range(3):
        wait_loaded(server, "caller")
        assert post(server, "rare").status_code == 200

    diagnosis = wait_until(
        lambda: (found := server.debug("diagnosis", model="rare"))["causes"] and found, "a cause"
    )

    (cause,) = diagnosis["causes"]
    assert (cause["kind"], cause["context"]) == ("cold_starts", {"loads": 3, "reason": "idle"})
    assert diagnosis["time"][0]["stage"] == "cold_start"
    assert all(change["changed"] == [] for change in diagnosis["changes"])
