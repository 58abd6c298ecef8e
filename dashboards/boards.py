"""What each dashboard shows. Alerts link to panels by position, so add new ones at the end."""

from dataclasses import dataclass

JOB = 'job=~"$job"'
MODEL = f'{JOB}, model=~"$model"'
TRACED = " Each dot is a request: open its trace, or give its span_id to `clearspan why`."


@dataclass
class Panel:
    title: str
    unit: str
    description: str
    queries: dict[str, str]  # PromQL by legend
    exemplars: bool = False
    is_heatmap: bool = False

    def __post_init__(self) -> None:
        self.description += TRACED if self.exemplars else ""


@dataclass
class Board:
    name: str
    title: str
    description: str
    panels: list[Panel]


def rate(metric: str, by: str = "model", where: str = MODEL) -> str:
    return f"sum by ({by}) (rate({metric}{{{where}}}[$__rate_interval]))"


def total(metric: str, by: str = "model", where: str = MODEL) -> str:
    return f"sum by ({by}) ({metric}{{{where}}})"


def mean(metric: str, by: str = "model", where: str = MODEL) -> str:
    return f"{rate(f'{metric}_sum', by, where)} / {rate(f'{metric}_count', by, where)}"


def quantile(share: float, metric: str, by: str = "model", where: str = MODEL) -> str:
    return f"histogram_quantile({share}, {rate(f'{metric}_bucket', f'{by}, le', where)})"


def percentiles(metric: str, where: str = MODEL) -> dict[str, str]:
    return {f"{{{{model}}}} p{p}": quantile(p / 100, metric, where=where) for p in (99, 50)}


def by_model(expression: str) -> dict[str, str]:
    return {"{{model}}": expression}


def by_gpu(expression: str) -> dict[str, str]:
    return {"{{gpu_uuid}}": f"max by (gpu_uuid) ({expression})"}


SUCCEEDED = f'{MODEL}, outcome="ok"'
REQUESTS = "clearspan_requests_total"

OVERVIEW = [
    Panel(
        "Requests",
        "reqps",
        "Clients' requests. Those for a name that is not a model have an empty model.",
        by_model(rate(REQUESTS)),
    ),
    Panel(
        "Share that failed",
        "percentunit",
        "`error` is the server's or the model's fault, `invalid` is the client's, and `cancelled` "
        "means that the client left or its deadline passed.",
        {
            "{{model}} {{outcome}}": rate(REQUESTS, "model, outcome", f'{MODEL}, outcome!="ok"')
            + f" / on (model) group_left {rate(REQUESTS)} > 0"
        },
    ),
    Panel(
        "Request latency",
        "s",
        "From arrival to the last response, of requests that succeeded.",
        percentiles("clearspan_request_duration_seconds", SUCCEEDED),
        exemplars=True,
    ),
    Panel(
        "Time to failure",
        "s",
        "How long the requests that ended in `error` or `cancelled` took.",
        percentiles("clearspan_request_duration_seconds", f'{MODEL}, outcome=~"error|cancelled"'),
        exemplars=True,
    ),
    Panel(
        "Latency distribution",
        "s",
        "Two bands mean two kinds of request, such as cache hits and misses.",
        {"{{le}}": rate("clearspan_request_duration_seconds_bucket", "le", SUCCEEDED)},
        exemplars=True,
        is_heatmap=True,
    ),
    Panel(
        "Servers that can serve each model",
        "short",
        "A server drops out while a model has no live worker, or no ready endpoint.",
        by_model(total("clearspan_model_up")),
    ),
    Panel(
        "Gateway CPU",
        "percentunit",
        "A gateway uses about one core at most. Near 100%, add replicas.",
        {"{{instance}}": rate("clearspan_process_cpu_seconds_total", "instance", JOB)},
    ),
    Panel(
        "Event loop lag",
        "s",
        "How late the gateway's timers run, at p99. Every request waits as long.",
        {"{{instance}}": quantile(0.99, "clearspan_loop_lag_seconds", "instance", JOB)},
    ),
    Panel(
        "Traces exported and dropped",
        "ops",
        "`store_full` and `redis_full` are old traces making room. The other drops are losses.",
        {
            "exported": rate("clearspan_traces_exported_total", "job", JOB),
            "{{sink}} {{reason}}": rate("clearspan_traces_dropped_total", "sink, reason", JOB),
        },
    ),
    Panel(
        "Remote endpoints",
        "short",
        "The endpoints of each remote model, as the gateway with the worst view sees them.",
        {
            "{{model}} ready": f"min by (model) (clearspan_endpoints_up{{{MODEL}}})",
            "{{model}} known": f"max by (model) (clearspan_endpoints_known{{{MODEL}}})",
        },
    ),
]

STEPS = [
    Panel(
        "Where the time goes",
        "short",
        "Seconds that calls spend in each model, each second. Tune the highest line first.",
        {
            "{{model}} executing": rate("clearspan_execute_duration_seconds_sum"),
            "{{model}} queued": rate("clearspan_queue_duration_seconds_sum"),
        },
    ),
    Panel(
        "Step latency",
        "s",
        "One call of a model, by a client, an ensemble or another model.",
        percentiles("clearspan_step_duration_seconds"),
        exemplars=True,
    ),
    Panel(
        "Queue time",
        "s",
        "The wait for a batch to fill and for an instance to be free.",
        percentiles("clearspan_queue_duration_seconds"),
        exemplars=True,
    ),
    Panel(
        "Execute time",
        "s",
        "From leaving the queue to the last response.",
        percentiles("clearspan_execute_duration_seconds"),
        exemplars=True,
    ),
    Panel(
        "Calls",
        "ops",
        "A step that follows a stream is called once for each of its responses.",
        {
            "{{model}}": rate("nv_inference_request_success"),
            "{{model}} {{reason}}": rate("nv_inference_request_failure", "model, reason") + " > 0",
        },
    ),
    Panel(
        "Calls waiting",
        "short",
        "Calls that no instance has begun.",
        by_model(total("nv_inference_pending_request_count")),
    ),
    Panel(
        "Mean batch size",
        "short",
        "Rows in each execution. At 1 with a queue, turn on `dynamic_batching`.",
        by_model(mean("clearspan_batch_size")),
    ),
    Panel(
        "Batch size distribution",
        "short",
        "Choose one model. A band at `max_batch_size` means that a larger one would be used.",
        {"{{le}}": rate("clearspan_batch_size_bucket", "le")},
        is_heatmap=True,
    ),
    Panel(
        "Cache hit rate",
        "percentunit",
        "Of models that have `response_cache` enabled.",
        by_model(
            f"{rate('nv_cache_num_hits_per_model')} / ({rate('nv_cache_num_hits_per_model')}"
            f" + {rate('nv_cache_num_misses_per_model')})"
        ),
    ),
]

STREAMS = [
    Panel(
        "Time to first response",
        "s",
        "Of decoupled models and of ensembles that stream, with the time in the queue.",
        percentiles("clearspan_time_to_first_response_seconds"),
        exemplars=True,
    ),
    Panel(
        "Gaps between responses",
        "s",
        "A slow reader makes gaps too; its trace shows them as paused time.",
        percentiles("clearspan_response_gap_seconds"),
        exemplars=True,
    ),
    Panel(
        "Open streams",
        "short",
        "A count that only rises means that streams are not being ended.",
        by_model(total("clearspan_open_streams")),
    ),
    Panel(
        "Streamed responses",
        "ops",
        "Responses each second, over all streams.",
        by_model(
            f"{rate('clearspan_response_gap_seconds_count')}"
            f" + {rate('clearspan_time_to_first_response_seconds_count')}"
        ),
    ),
    Panel(
        "LLM tokens",
        "ops",
        "Tokens read and written each second.",
        {
            "{{model}} prompt": rate("vllm:prompt_tokens_total"),
            "{{model}} generated": rate("vllm:generation_tokens_total"),
        },
    ),
    Panel(
        "LLM time to first token",
        "s",
        "vLLM's own queue and the prefill.",
        percentiles("vllm:time_to_first_token_seconds"),
    ),
    Panel(
        "LLM time for each output token",
        "s",
        "It rises as more requests share each decoding step.",
        percentiles("vllm:time_per_output_token_seconds"),
    ),
    Panel(
        "LLM requests",
        "short",
        "Requests wait in vLLM when the KV cache or `max_num_seqs` is used up.",
        {
            "{{model}} running": total("vllm:num_requests_running"),
            "{{model}} waiting": total("vllm:num_requests_waiting"),
        },
    ),
    Panel(
        "LLM KV cache",
        "percentunit",
        "Use by the fullest instance, and the share of prompt tokens that were found in it.",
        {
            "{{model}} used": f"max by (model) (vllm:kv_cache_usage_perc{{{MODEL}}})",
            "{{model}} prefix hits": f"{rate('vllm:prefix_cache_hits_total')}"
            f" / {rate('vllm:prefix_cache_queries_total')}",
        },
    ),
    Panel(
        "LLM preemptions",
        "ops",
        "A preempted request loses its KV cache, and computes it again.",
        by_model(rate("vllm:num_preemptions_total")),
    ),
]


def findings(severity: str) -> dict[str, str]:
    where = f'{MODEL}, severity="{severity}"'
    return {"{{code}} {{model}}": rate("clearspan_findings_total", "code, model", where)}


HEALTH = [
    Panel(
        "Errors by code",
        "ops",
        "By the model that is to blame. `clearspan explain CODE` says what a code means.",
        findings("error"),
        exemplars=True,
    ),
    Panel(
        "Warnings by code",
        "ops",
        "These requests may have succeeded, with a wrong answer or a leak.",
        findings("warning"),
        exemplars=True,
    ),
    Panel(
        "Open futures",
        "short",
        "Models' tasks, threads and calls that have not finished. They should follow the load.",
        {"{{model}} {{kind}}": total("clearspan_open_futures", "model, kind") + " > 0"},
    ),
    Panel(
        "Workers",
        "short",
        "Live workers, and the instances that the configs ask for.",
        {
            "{{model}} up": total("clearspan_workers_up"),
            "{{model}} wanted": total("clearspan_workers_wanted"),
        },
    ),
    Panel(
        "Worker restarts",
        "short",
        "In the last 15 minutes.",
        by_model(f"sum by (model) (increase(clearspan_worker_restarts_total{{{MODEL}}}[15m]))"),
    ),
    Panel(
        "Memory",
        "bytes",
        "Resident memory of each model's largest worker, and of the largest gateway.",
        {
            "{{model}}": f"max by (model) (clearspan_worker_memory_bytes{{{MODEL}}})",
            "gateway": f"max(clearspan_process_resident_memory_bytes{{{JOB}}})",
        },
    ),
    Panel(
        "GPU utilization",
        "percentunit",
        "The share of time in which a kernel ran. Low, with a queue, means a model bound by CPU.",
        by_gpu(f"nv_gpu_utilization{{{JOB}}}"),
    ),
    Panel(
        "GPU memory",
        "percentunit",
        "In use by any process. vLLM takes its whole share when it loads.",
        by_gpu(f"nv_gpu_memory_used_bytes{{{JOB}}} / nv_gpu_memory_total_bytes{{{JOB}}}"),
    ),
    Panel(
        "GPU power",
        "percentunit",
        "Of the limit. At 100% the GPU slows its clock.",
        by_gpu(f"nv_gpu_power_usage{{{JOB}}} / nv_gpu_power_limit{{{JOB}}}"),
    ),
]

BOARDS = [
    Board("overview", "service overview", "Traffic, failures, latency and gateways.", OVERVIEW),
    Board("steps", "ensemble steps and batching", "Where requests spend their time.", STEPS),
    Board("streams", "streams and LLMs", "Decoupled models, and vLLM.", STREAMS),
    Board("health", "findings, futures, workers and GPUs", "What is going wrong.", HEALTH),
]
