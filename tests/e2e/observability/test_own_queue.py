"""A Python model that keeps its own queue, as seen by a real Prometheus and by the readers."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import yaml

from harness import DECOUPLED, NUMBERS, Server, needs, python_model, wait_until
from harness.dashboards import autoscaler_query, watched
from harness.load import busy_clients
from harness.remotes import remote

# This has the form that docs/engines.md shows.
TWO_SLOTS = """
import time
from concurrent.futures import ThreadPoolExecutor

import support

class TritonPythonModel:
    def initialize(self, args):
        self.slots = ThreadPoolExecutor(2)

    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            if hasattr(sender, "mark_queued"):
                sender.mark_queued()
            self.slots.submit(self.generate, request, sender)

    def generate(self, request, sender):
        if hasattr(sender, "mark_started"):
            sender.mark_started()
        if gate := support.parameters(request).get("gate"):
            support.wait_at(gate)
        else:
            time.sleep(0.4)
        response = pb_utils.InferenceResponse([pb_utils.Tensor("OUT", np.int32([1]))])
        sender.send(response, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
MODELS = [
    *(python_model(name, NUMBERS + DECOUPLED, TWO_SLOTS) for name in ("crowded", "roomy", "gated")),
    python_model("unary", NUMBERS, TWO_SLOTS),
]
FLAGS = ["--server-timing", "--access-log"]


def generate(server, model, **parameters):
    body = {"IN": [1], "parameters": parameters}
    return server.http.post(f"/v2/models/{model}/generate_stream", json=body)


@pytest.fixture(scope="module")
def fleet(server, tmp_path_factory):
    """A gateway before the server, and one Prometheus job for both.

    Through the gateway, eight clients call `crowded`, and two call `roomy`.
    """
    needs.program("prometheus")
    directory = tmp_path_factory.mktemp("fleet")
    remotes = [remote(name, [server]) for name in ("crowded", "roomy")]
    with ExitStack() as stack:
        gateway = stack.enter_context(Server(directory / "gateway", remotes))
        for model, count in (("crowded", 8), ("roomy", 2)):

            def send(_, model=model):
                generate(gateway, model).raise_for_status()

            stack.enter_context(busy_clients(count, send))
        watching = watched(directory, [gateway, server], alerts=["ClearspanQueueing"])
        yield gateway, stack.enter_context(watching)


def test_eight_clients_on_two_slots_fire_the_alert_and_two_clients_do_not(fleet):
    _, prometheus = fleet
    prometheus.wait_for('rate(clearspan_queue_duration_seconds_count{model="roomy"}[5m]) > 0')

    assert wait_until(lambda: prometheus.firing("ClearspanQueueing"), "it fires") == {"crowded"}
    assert prometheus.get("query", 'last_over_time(ALERTS{model="roomy"}[1h])')["result"] == []


def test_the_autoscaler_would_grow_the_node_and_not_the_gateway(server, fleet):
    gateway, prometheus = fleet
    query = autoscaler_query("instance", 'job="test"')

    def instances(condition):
        return [each["metric"]["instance"] for each in prometheus.wait_for(f"{query} {condition}")]

    assert instances("> 0.5") == [server.address["metrics"]]
    assert instances("< 0.05") == [gateway.address["metrics"]]


def test_the_autoscalers_query_sees_a_wait_that_the_mean_hides(tmp_path):
    """Each pod's `llm` is beside a model that takes a thousand times its calls."""
    waits = {  # Each pod has the sum and count of ended waits, and the oldest wait now.
        "diluted": ("0+16x10", "0+1x10", "0x10"),
        "nothing_ends": ("0x10", "0x10", "30x10"),
        "one_burst": ("0x10", "0x10", "0x9 30"),
        "one_late_call": ("0x8 3 3", "0x8 1 1", "0x10"),
        "idle": ("0x10", "0x10", "0x10"),
    }
    names = ("queue_duration_seconds_sum", "queue_duration_seconds_count", "oldest_queued_seconds")
    series = [
        {"series": f'clearspan_{name}{{pod="{pod}", model="{model}"}}', "values": values}
        for pod, own in waits.items()
        for model, given in (("llm", own), ("quick", ("0x10", "0+1000x10", "0x10")))
        for name, values in zip(names, given, strict=True)
    ]
    expected = {"diluted": 16, "nothing_ends": 30, "one_burst": 0, "one_late_call": 0, "idle": 0}
    check = {
        "expr": f"round({autoscaler_query('pod', 'pod=~`.+`')})",
        "eval_time": "5m",
        "exp_samples": [{"labels": f'{{pod="{pod}"}}', "value": v} for pod, v in expected.items()],
    }
    case = {"interval": "30s", "input_series": series, "promql_expr_test": [check]}
    (tmp_path / "case.yml").write_text(yaml.safe_dump({"tests": [case]}))

    command = [needs.program("promtool"), "test", "rules", tmp_path / "case.yml"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_reader_counts_the_wait_as_queue_time(server, new_gate):
    gates = [new_gate(), new_gate()]
    with ThreadPoolExecutor(3) as pool:
        for gate in gates:
            pool.submit(generate, server, "gated", gate=gate.path)
            gate.wait_for("entered")
        third = pool.submit(generate, server, "gated", gate=gates[0].path)
        server.wait_queued("gated", 1)

        running = json.loads(server.cli("ps", "--json").stdout)["requests"]
        steps = [step for r in running for step in r["steps"] if step["model"] == "gated"]
        assert [step["state"] for step in steps] == ["executing", "executing", "queued"]
        waited_ms = 1000 * server.metric("clearspan_oldest_queued_seconds", model="gated")
        assert waited_ms >= steps[2]["age_ns"] / 1e6
        for gate in gates:
            gate.open()

    headers = third.result().headers
    assert float(re.match(r"queue;dur=([\d.]+)", headers["server-timing"])[1]) >= waited_ms
    (queue,) = [s for s in server.trace(headers["x-span-id"])["spans"] if s["name"] == "queue"]
    assert queue["end_ns"] - queue["start_ns"] >= waited_ms * 1e6
    assert server.statistics("gated")["inference_stats"]["queue"]["ns"] >= waited_ms * 1e6

    def logged():
        return [e for e in server.log_events() if e.get("span_id") == headers["x-span-id"]]

    assert wait_until(logged, "it is in the access log")[0]["queue_ms"] >= waited_ms


def test_a_model_that_is_not_decoupled_is_told_so(server):
    response = server.http.post("/v2/models/unary/generate", json={"IN": [1]})

    assert "only a decoupled model can call `mark_queued`" in response.json()["error"]
