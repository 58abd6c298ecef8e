"""Eight clients on a real vLLM that runs two sequences at once, so that six of them wait in it."""

import json

import pytest

from harness import TIMEOUT, needs, wait_until
from harness.dashboards import autoscaler_query, watched
from harness.load import busy_clients

from .support import TEXT_MODEL, downloaded, greedy, serving, vllm_model, vllm_python

CLIENTS, SLOTS = 8, 2
PATIENCE = 10 * TIMEOUT


@pytest.fixture(scope="module")
def saturated(tmp_path_factory):
    """A server whose model `llm` stays saturated for as long as the module's tests run."""
    vllm_python()
    needs.program("prometheus")
    model = vllm_model("llm", downloaded(TEXT_MODEL | {"max_num_seqs": SLOTS}))
    with serving(tmp_path_factory.mktemp("saturated"), [model]) as (server, failed):
        assert failed == {}, server.log()[-4000:]

        def send(client):
            body = {"model": "llm", "prompt": f"Count from {client}:", **greedy(8, ignore_eos=True)}
            server.http.post("/v1/completions", json=body, timeout=PATIENCE).raise_for_status()

        with busy_clients(CLIENTS, send):
            yield server


@pytest.fixture(scope="module")
def prometheus(saturated, tmp_path_factory):
    directory = tmp_path_factory.mktemp("prometheus")
    with watched(directory, [saturated], alerts=["ClearspanQueueing"]) as prometheus:
        yield prometheus


def test_the_queue_alert_fires(prometheus):
    wait_until(lambda: prometheus.firing("ClearspanQueueing") == {"llm"}, "it fires", PATIENCE)


def test_the_autoscaler_reads_more_than_its_default_target(prometheus):
    query = autoscaler_query("instance", 'job="test"') + " > 0.05"
    wait_until(lambda: prometheus.get("query", query)["result"], "it would scale up", PATIENCE)


def test_calls_are_counted_as_waiting_longer_than_they_run(saturated):
    def total(name):
        return saturated.metric(f"clearspan_{name}", model="llm")

    wait_until(lambda: total("queue_duration_seconds_count") >= 2 * CLIENTS, "calls end", PATIENCE)
    assert total("queue_duration_seconds_sum") > total("execute_duration_seconds_sum")


def test_ps_shows_two_requests_executing_and_six_queued(saturated):
    def states():
        requests = json.loads(saturated.cli("ps", "--json").stdout)["requests"]
        return sorted(step["state"] for request in requests for step in request["steps"])

    wanted = ["executing"] * SLOTS + ["queued"] * (CLIENTS - SLOTS)
    wait_until(lambda: states() == wanted, "both slots are decoding", PATIENCE)
