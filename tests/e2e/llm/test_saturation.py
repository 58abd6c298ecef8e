"""Eight clients on a real vLLM that runs two sequences at once, so that six of them wait in it.

One of the clients sends long prompts.
"""

import json
import time
from itertools import count

import pytest

from harness import TIMEOUT, Server, needs, wait_until
from harness.dashboards import autoscaler_query, watched
from harness.load import busy_clients
from harness.remotes import remote

from .support import TEXT_MODEL, downloaded, greedy, serving, vllm_model, vllm_python

CLIENTS, SLOTS = 8, 2
PATIENCE = 10 * TIMEOUT
ANSWER_TOKENS = 8
CLIENT_HEADER = ["--client-header=x-team"]
NAMES = ["reports", *(f"user{number}" for number in range(1, CLIENTS))]
_numbers = count(10_000)


def completion_for(client):
    """A client's prompts are all as long, and begin unlike any other, so none is cached."""
    text = " Sum up this report." * 50 if client == "reports" else ""
    prompt = f"{next(_numbers)}{text} Count:"
    return {"model": "llm", "prompt": prompt, **greedy(ANSWER_TOKENS, ignore_eos=True)}


def complete(server, client, **options):
    body, headers = completion_for(client) | options, {"x-team": client}
    reply = server.http.post("/v1/completions", json=body, headers=headers, timeout=PATIENCE)
    return reply.raise_for_status()


def by_client(server):
    groups = json.loads(server.cli("stats", "--by", "client", "--json").stdout)["groups"]
    return {group["key"]: group for group in groups}


def cause_of_kind(server, kind):
    def found():
        time.sleep(1)  # Asking without a pause would take the engine's CPU.
        causes = server.debug("diagnosis", model="llm")["causes"]
        return next((cause for cause in causes if cause["kind"] == kind), None)

    # The diagnosis needs about forty requests, which take a busy CPU minutes.
    return wait_until(found, f"a cause of kind {kind} is named", 2 * PATIENCE)


@pytest.fixture(scope="module")
def saturated(tmp_path_factory):
    """A server whose model `llm` stays saturated for as long as the module's tests run."""
    vllm_python()
    needs.program("prometheus")
    model = vllm_model("llm", downloaded(TEXT_MODEL | {"max_num_seqs": SLOTS}))
    with serving(tmp_path_factory.mktemp("saturated"), [model], CLIENT_HEADER) as (server, failed):
        assert failed == {}, server.log()[-4000:]
        with busy_clients(CLIENTS, lambda index: complete(server, NAMES[index])):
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


def test_why_names_the_engines_queue(saturated):
    cause = cause_of_kind(saturated, "saturation")

    assert (cause["context"]["limit"], cause["context"]["slots"]) == ("model_queue", SLOTS)
    assert "raise `max_num_seqs`" in cause["hint"]
    assert "its own queue" in " ".join(saturated.cli("why", "--model", "llm").stdout.split())


def test_why_names_the_client_with_the_long_prompts(saturated):
    context = cause_of_kind(saturated, "client")["context"]

    assert context["client"] == "reports"
    assert context["input_tokens"] > 250 > 20 > context["usual_input_tokens"]
    assert set(context["waiting_clients"]) <= set(NAMES[1:])


def test_stats_has_each_clients_tokens(saturated):
    for client in ("reports", "user1"):
        usage = complete(saturated, client).json()["usage"]

        group = by_client(saturated)[client]
        tokens = group["tokens"]
        assert tokens["input"] == group["count"] * usage["prompt_tokens"]
        assert tokens["output"] == group["count"] * ANSWER_TOKENS
        assert 0 < tokens["per_token"]["p50_ns"] < tokens["first_token"]["p99_ns"]


def test_a_gateway_counts_the_tokens_of_a_remote_model(saturated, tmp_path):
    with Server(tmp_path, [remote("llm", [saturated])], CLIENT_HEADER) as gateway:
        usage = complete(gateway, "whole").json()["usage"]
        body = completion_for("left") | {"stream": True, "max_tokens": 400}
        options = {"json": body, "headers": {"x-team": "left"}, "timeout": PATIENCE}
        with gateway.http.stream("POST", "/v1/completions", **options) as stream:
            next(stream.iter_lines())
        groups = wait_until(lambda: len(found := by_client(gateway)) == 2 and found, "both end")

    whole, left = groups["whole"]["tokens"], groups["left"]["tokens"]
    assert (whole["input"], whole["output"]) == (usage["prompt_tokens"], ANSWER_TOKENS)
    assert whole["first_token"]["p50_ns"] < groups["whole"]["p50_ns"] * 1.02
    assert left["input"] == usage["prompt_tokens"]
