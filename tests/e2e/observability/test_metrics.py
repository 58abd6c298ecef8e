"""The `clearspan_*` metrics, read with prometheus-client's strict OpenMetrics parser."""

import os
import signal
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from clearspan.metrics.histogram import PENDING_LIMIT, Histogram
from clearspan.metrics.statistics import Statistics
from clearspan.tracing.records import Step
from harness import (
    DECOUPLED,
    NUMBERS,
    TIMEOUT,
    Model,
    ensemble,
    ints,
    json_tensor,
    needs,
    probe,
    python_model,
    scale,
    step,
    wait_until,
)

MODELS = [
    scale("double", 2),
    scale("after", 3),
    scale("rows", 1, "max_batch_size: 8"),
    scale("passing", 1),
    probe("gated"),
    Model("repeat", "repeat.py", NUMBERS + DECOUPLED),
    Model("paused", "repeat.py", NUMBERS + DECOUPLED),
    ensemble(
        "chain",
        NUMBERS,
        step("repeat", {"IN": "IN"}, {"OUT": "each"}),
        step("after", {"IN": "each"}, {"OUT": "OUT"}),
    ),
    python_model(
        "own",
        NUMBERS,
        """
        import os

        class TritonPythonModel:
            def initialize(self, args):
                kind = pb_utils.MetricFamily.COUNTER
                self.families = [
                    pb_utils.MetricFamily(name, 'Say "hi"\\n', kind)
                    for name in ("greetings_total", "waves")
                ]
                self.metrics = [family.Metric({"to": 'a"b'}) for family in self.families]

            def execute(self, requests):
                pid = pb_utils.Tensor("OUT", np.array([os.getpid()], np.int32))
                return [pb_utils.InferenceResponse([pid]) for _ in requests]
        """,
    ),
]
FLAGS = ["--model-control-mode", "explicit", "--load-model", "*"]


def page(server):
    url = f"http://{server.address['metrics']}/metrics"
    response = server.http.get(url, headers={"Accept": "application/openmetrics-text"})
    assert response.headers["content-type"].startswith("application/openmetrics-text")
    return list(text_string_to_metric_families(response.text))


def samples(server, name, **labels):
    return [
        sample
        for family in page(server)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    ]


def infer(server, model, values):
    body = {"inputs": [json_tensor("IN", ints(values))]}
    return server.http.post(f"/v2/models/{model}/infer", json=body)


def test_requests_are_counted_by_whose_fault_they_are(server):
    def counts():
        found = samples(server, "clearspan_requests_total", model="double")
        return {sample.labels["outcome"]: sample.value for sample in found}

    assert counts() == {"ok": 0, "invalid": 0, "error": 0, "cancelled": 0}
    for values in ([1], [2], [-1]):
        infer(server, "double", values)
    server.http.post("/v2/models/double/infer", content=b"{")

    assert counts() == {"ok": 2, "invalid": 2, "error": 0, "cancelled": 0}
    for name in ("step", "queue", "execute"):
        assert server.metric(f"clearspan_{name}_duration_seconds_count", model="double") == 3
    assert server.metric("clearspan_findings_total", code="model_error", model="double") == 1


def test_steps_and_responses_that_the_trace_folds_are_all_counted(server, stream):
    stream.send("chain", {"IN": ints(range(500))}, empty_final=True, id="long")
    stream.read_to_final()

    assert len(server.trace("long")["spans"]) < 200
    assert server.metric("clearspan_step_duration_seconds_count", model="after") == 500
    for model in ("repeat", "chain"):
        assert server.metric("clearspan_time_to_first_response_seconds_count", model=model) == 1
        assert server.metric("clearspan_response_gap_seconds_count", model=model) == 499
    assert server.metric("clearspan_response_gap_seconds_count", model="after") is None


@pytest.mark.parametrize("name", ["request", "step", "queue", "execute"])
def test_an_exemplar_leads_to_its_trace(server, name):
    headers = infer(server, "passing", [1]).headers
    buckets = samples(server, f"clearspan_{name}_duration_seconds_bucket", model="passing")

    newest = max((b for b in buckets if b.exemplar), key=lambda b: float(b.exemplar.timestamp))
    ids = {"trace_id": headers["x-trace-id"], "span_id": headers["x-span-id"]}
    assert newest.exemplar.labels == ids
    assert 0 < newest.exemplar.value <= float(newest.labels["le"])
    assert server.trace(ids["span_id"])["model"] == "passing"


def test_batch_sizes(server):
    for rows in (1, 3, 8):
        assert infer(server, "rows", [[1]] * rows).is_success

    buckets = samples(server, "clearspan_batch_size_bucket", model="rows")
    assert [bucket.value for bucket in buckets[:4]] == [1, 1, 2, 3]
    assert server.metric("clearspan_batch_size_sum", model="rows") == 12


def test_clients_cannot_create_label_values(server):
    before = server.metric("clearspan_requests_total", model="", outcome="invalid")
    for number in range(5):
        infer(server, f"invented{number}", [1])
        infer(server, f"passing/versions/invented{number}", [1])
        server.http.post(f"/v2/repository/models/invented{number}/load")

    assert "invented" not in server.scrape().text
    assert server.metric("clearspan_requests_total", model="", outcome="invalid") == before + 5


def test_a_removed_model_takes_its_series_with_it(server):
    scale("brief", 1).write(server.repository)
    assert server.http.post("/v2/repository/models/brief/load").is_success
    infer(server, "brief", [-1])
    assert 'model="brief"' in server.scrape().text

    server.http.post("/v2/repository/models/brief/unload")
    (server.repository / "brief").rename(server.directory / "brief")

    def is_gone():
        server.http.post("/v2/repository/index")
        return 'model="brief"' not in server.scrape().text

    wait_until(is_gone, "its series are gone")


def test_open_streams_and_futures(server, stream, gate):
    def gauges():
        return (
            server.metric("clearspan_open_streams", model="paused"),
            server.metric("clearspan_open_futures", model="paused", kind="thread"),
        )

    stream.send("paused", {"IN": ints([1, 2])}, gate.parameters | {"thread": True})
    gate.wait_for("entered")
    wait_until(lambda: gauges() == (1, 1), "the stream and its thread show")
    gate.open()
    wait_until(lambda: gauges() == (0, 0), "both have ended")


def test_queue_time_is_told_from_execution(server, grpc_client, gate):
    held = grpc_client.submit("gated", {"IN": ints([1])}, parameters=gate.parameters)
    gate.wait_for("entered")
    waiting = grpc_client.submit("gated", {"IN": ints([1])})
    server.wait_queued("gated", 1)
    assert server.metric("clearspan_open_calls", model="gated") == 2
    gate.open()
    held.result(TIMEOUT), waiting.result(TIMEOUT)

    for ours, theirs in (("queue", "queue"), ("step", "request")):
        seconds = server.metric(f"clearspan_{ours}_duration_seconds_sum", model="gated")
        micros = server.metric(f"nv_inference_{theirs}_duration_us", model="gated")
        assert seconds == pytest.approx(micros / 1e6, abs=2e-6)


def test_worker_restarts_and_memory(server):
    assert server.metric("clearspan_worker_memory_bytes", model="own") > 10 << 20
    (pid,) = infer(server, "own", [1]).json()["outputs"][0]["data"]
    os.kill(pid, signal.SIGKILL)

    wait_until(lambda: server.metric("clearspan_worker_restarts_total", model="own"), "it restarts")
    wait_until(lambda: server.metric("clearspan_workers_up", model="own") == 1, "it is back")


def test_loop_lag_shows_a_gateway_that_was_held_up(server):
    def late():
        name = "clearspan_loop_lag_seconds"
        return server.metric(f"{name}_count") - server.metric(f"{name}_bucket", le="0.25")

    before = late()
    server.process.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(0.5)
    finally:
        server.process.send_signal(signal.SIGCONT)
    wait_until(lambda: late() > before, "the late timer is counted")


def test_both_formats_have_the_same_series(server):
    plain = {line.split("{")[0].split()[0] for line in server.scrape().text.splitlines()} - {"#"}
    rich = {sample.name for family in page(server) for sample in family.samples}

    assert plain == rich
    assert {"nv_inference_count", "greetings_total", "waves"} <= rich


def test_promtool_finds_no_fault_in_our_own_metrics(server):
    lines = server.scrape().text.splitlines(keepends=True)
    ours = "".join(line for line in lines if "clearspan_" in line)
    command = [needs.program("promtool"), "check", "metrics"]
    result = subprocess.run(command, input=ours, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@given(st.lists(st.integers(0, 10**12) | st.sampled_from([10**5, 10**6, 25 * 10**7])))
def test_a_bucket_counts_what_is_at_or_below_its_bound(durations_ns):
    histogram, family = Histogram(), HistogramMetricFamily("h", "", labels=())
    histogram.add(np.array(durations_ns[::2], np.int64))
    histogram.pending += durations_ns[1::2]
    histogram.write(family, ())

    *buckets, count, total = family.samples
    for bucket in buckets:
        assert bucket.value == sum(ns / 10**9 <= float(bucket.labels["le"]) for ns in durations_ns)
    assert (count.value, total.value) == (len(durations_ns), pytest.approx(sum(durations_ns) / 1e9))


def test_observations_do_not_pile_up_when_nothing_scrapes():
    statistics, call = Statistics(), Step(1, "m", "1", "", 5, (), [], end_ns=9)
    for _ in range(3 * PENDING_LIMIT):
        statistics.record_success(call, 8, 1)
        statistics.timings.add_response(call, 7)

    assert statistics.timings.step.count() >= 2 * PENDING_LIMIT
    assert len(statistics.timings.first_response.pending) <= PENDING_LIMIT
