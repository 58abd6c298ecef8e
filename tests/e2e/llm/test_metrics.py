"""The real vLLM's metric families on the gateway's page."""

import psutil
import pytest
from prometheus_client import parser
from prometheus_client.openmetrics import parser as strict_parser

from harness import wait_until

from .support import PROMPT, greedy

# vLLM's own Grafana dashboards select these by `model_name`, and some also by `engine`.
IN_VLLMS_DASHBOARDS = """
    cache_config_info e2e_request_latency_seconds_bucket engine_sleep_state generation_tokens_total
    inter_token_latency_seconds_bucket kv_cache_usage_perc num_preemptions_total
    num_requests_running num_requests_waiting num_requests_waiting_by_reason
    prefix_cache_hits_total prefix_cache_queries_total prompt_tokens_cached_total
    prompt_tokens_total request_decode_time_seconds_sum request_generation_tokens_bucket
    request_max_num_generation_tokens_sum request_prefill_time_seconds_sum
    request_prompt_tokens_bucket request_queue_time_seconds_sum request_success_total
    request_time_per_output_token_seconds_bucket time_to_first_token_seconds_bucket
""".split()  # noqa: SIM905
_SHORT = "0.001 0.005 0.01 0.02 0.04 0.06 0.08 0.1 0.25 0.5 0.75 1.0 2.5 5.0 7.5 10.0"
_TOKENS = "1.0 2.0 5.0 10.0 20.0 50.0 100.0 200.0 500.0"
PROMISED_BOUNDS = {
    "time_to_first_token_seconds": f"{_SHORT} 80.0 160.0 640.0",
    "time_per_output_token_seconds": "0.01 0.025 0.05 0.075 0.1 0.15 0.2 0.3 0.4 0.5 0.75 1.0 2.5",
    "e2e_request_latency_seconds": "1.0 2.5 5.0 10.0 15.0 20.0 30.0 40.0 50.0 60.0",
    "request_queue_time_seconds": f"{_SHORT} 30.0 60.0 480.0",
    "request_prompt_tokens": _TOKENS,
    "request_generation_tokens": _TOKENS,
    "request_params_n": "1.0 2.0 5.0 10.0 20.0",
}


def llm_samples(families):
    samples = [sample for family in families for sample in family.samples]
    return [s for s in samples if s.name.startswith("vllm:") and s.labels["model"] == "llm"]


@pytest.fixture(scope="module")
def samples(server):
    body = {"text_input": PROMPT, "parameters": greedy(3)}
    server.http.post("/v2/models/llm/generate", json=body).raise_for_status()
    url = f"http://{server.address['metrics']}/metrics"
    page = server.http.get(url, headers={"Accept": "application/openmetrics-text"}).text
    return llm_samples(strict_parser.text_string_to_metric_families(page))


def test_the_families_of_vllms_dashboards_have_its_labels_and_ours(samples):
    assert {f"vllm:{name}" for name in IN_VLLMS_DASHBOARDS} <= {s.name for s in samples}
    assert {(s.labels["model_name"], s.labels["version"]) for s in samples} == {("llm", "1")}
    assert len({s.labels["model_instance"] for s in samples}) == 1


def test_both_formats_have_the_same_families(server, samples):
    plain = llm_samples(parser.text_string_to_metric_families(server.scrape().text))
    assert {s.name for s in plain} == {s.name for s in samples}


@pytest.mark.parametrize("name", PROMISED_BOUNDS)
def test_a_histogram_keeps_its_bounds(samples, name):
    counts = {s.labels["le"]: s.value for s in samples if s.name == f"vllm:{name}_bucket"}
    assert set(PROMISED_BOUNDS[name].split()) <= counts.keys()
    assert counts["+Inf"] > 0


def test_queue_time_counts_the_requests_that_vllm_counts(samples):
    counts = {s.name: s.value for s in samples}
    queued, ended = "request_queue_time_seconds_count", "e2e_request_latency_seconds_count"
    assert counts[f"vllm:{queued}"] == counts[f"vllm:{ended}"]


def test_a_workers_memory_includes_the_engines_process(server):
    def total():
        names = ("llm", "embedder", "vision")
        return sum(server.metric("clearspan_worker_memory_bytes", model=name) for name in names)

    workers = [child for child in psutil.Process(server.process.pid).children() if child.children()]
    alone = sum(worker.memory_info().rss for worker in workers)
    weights = 135_000_000 * 4  # SmolLM2's, in float32

    wait_until(lambda: total() > alone + weights, "the engines' memory is counted")
