"""The `vllm:*` metrics. The gateway holds the values, as it does for Python models' metrics."""

from collections.abc import Iterable, Sequence
from time import monotonic_ns
from typing import Any

from ..sdk import BlsClient, Reporter, queries

_COUNTERS = {
    "prompt_tokens_total": "Number of prefill tokens processed.",
    "generation_tokens_total": "Number of generation tokens processed.",
    "num_preemptions_total": "Requests that were put back for lack of KV cache.",
    "prefix_cache_queries_total": "Prompt tokens that were looked up in the prefix cache.",
    "prefix_cache_hits_total": "Prompt tokens that were found in the prefix cache.",
}
_GAUGES = {
    "kv_cache_usage_perc": "The share of the KV cache that is in use, from 0 to 1.",
    "num_requests_running": "Requests in the engine's current batch.",
    "num_requests_waiting": "Requests in the engine's queue.",
}
# The buckets are Triton's, so that its dashboards carry over.
_UNDER_100_MS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08)
_FIRST_TOKEN = (*_UNDER_100_MS, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
_EACH_TOKEN = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5)
_WHOLE = (1, 2.5, 5, 10, 15, 20, 30, 40, 50, 60)
_TOKENS = tuple(digit * 10**power for power in range(8) for digit in (1, 2, 5))
_HISTOGRAMS: dict[str, tuple[str, Sequence[float]]] = {
    "time_to_first_token_seconds": ("Time to the first token.", _FIRST_TOKEN),
    "time_per_output_token_seconds": ("Time from one token to the next.", _EACH_TOKEN),
    "e2e_request_latency_seconds": ("Time from a request's arrival to its end.", _WHOLE),
    "request_queue_time_seconds": ("Time in the engine's queue.", (*_FIRST_TOKEN, 30, 60)),
    "request_prompt_tokens": ("Prompt tokens of each request.", _TOKENS),
    "request_generation_tokens": ("Generated tokens of each request.", _TOKENS),
    "request_params_n": ("Each request's `n` parameter.", (1, 2, 5, 10, 20)),
}


class EngineStats:
    """Turns the statistics of each of vLLM's steps into changes of the gateway's metrics."""

    def __init__(self, reporter: Reporter, bls: BlsClient) -> None:
        self._reporter, self._bls = reporter, bls
        self._series: dict[str, int] = {}
        self._levels: dict[str, float] = {}
        self.stepped_ns = 0

    def publish(self, max_model_len: int) -> None:
        """Declare the metrics to the gateway. Until then, `record` only notes the time."""
        load = self._reporter.load
        labels = {"model": load.model, "version": load.version}
        for name, description in _COUNTERS.items():
            self._declare(name, "counter", description, labels, None)
        for name, description in _GAUGES.items():
            # Instances add to a counter together, but would overwrite each other's gauge.
            instance = load.instance + (f"_gpu{load.device_id}" if load.device_id else "")
            self._declare(name, "gauge", description, labels | {"model_instance": instance}, None)
        for name, (description, bounds) in _HISTOGRAMS.items():
            buckets = [float(b) for b in bounds if bounds is not _TOKENS or b <= max_model_len]
            self._declare(name, "histogram", description, labels, buckets)

    def record(self, scheduler: Any, iteration: Any) -> None:
        """Take one step's statistics. vLLM calls this on the event loop."""
        self.stepped_ns = monotonic_ns()
        if not self._series:
            return
        try:
            self._record(scheduler, iteration)
        except AttributeError as error:  # If it reached vLLM, it would end every request.
            self._series.clear()
            self._reporter.log("warning", "engine", f"this vLLM's metrics cannot be read: {error}")

    def _record(self, scheduler: Any, iteration: Any) -> None:
        # vLLM 0.32 has this count in the iteration's statistics, and 0.35 in the scheduler's.
        preempted = max(getattr(stats, "num_preempted_reqs", 0) for stats in (scheduler, iteration))
        self._count("num_preemptions_total", preempted)
        if scheduler is not None:
            self._set("kv_cache_usage_perc", scheduler.kv_cache_usage)
            self._set("num_requests_running", scheduler.num_running_reqs)
            waiting = scheduler.num_waiting_reqs + scheduler.num_skipped_waiting_reqs
            self._set("num_requests_waiting", waiting)
            self._count("prefix_cache_queries_total", scheduler.prefix_cache_stats.queries)
            self._count("prefix_cache_hits_total", scheduler.prefix_cache_stats.hits)
        if iteration is None:
            return
        self._count("prompt_tokens_total", iteration.num_prompt_tokens)
        self._count("generation_tokens_total", iteration.num_generation_tokens)
        self._observe("time_to_first_token_seconds", iteration.time_to_first_tokens_iter)
        self._observe("time_per_output_token_seconds", iteration.inter_token_latencies_iter)
        self._observe("request_params_n", iteration.n_params_iter)
        for request in iteration.finished_requests:
            self._observe("e2e_request_latency_seconds", [request.e2e_latency])
            self._observe("request_queue_time_seconds", [request.queued_time])
            self._observe("request_prompt_tokens", [request.num_prompt_tokens])
            self._observe("request_generation_tokens", [request.num_generation_tokens])

    def _declare(
        self,
        name: str,
        kind: queries.MetricType,
        text: str,
        labels: dict[str, str],
        buckets: list[float] | None,
    ) -> None:
        ask, full_name = self._bls.ask, f"vllm:{name}"
        answer = ask(queries.DeclareMetricFamily(name=full_name, description=text, kind=kind))
        if not answer.error:
            answer = ask(
                queries.DeclareMetricSeries(name=full_name, labels=labels, buckets=buckets)
            )
        if answer.error:  # A Python model has taken the name.
            self._reporter.log("warning", "engine", f"{full_name} is left out: {answer.error}")
        else:
            self._series[name] = answer.value

    def _set(self, name: str, value: float) -> None:
        if self._levels.get(name) != value:
            self._levels[name] = value
            self._change(name, "set", value)

    def _count(self, name: str, value: int) -> None:
        if value:
            self._change(name, "increment", value)

    def _observe(self, name: str, values: Iterable[float]) -> None:
        for value in values:
            self._change(name, "observe", value)

    def _change(self, name: str, action: queries.MetricAction, value: float) -> None:
        if series := self._series.get(name):
            self._bls.tell(queries.ChangeMetric(series=series, action=action, value=value))
