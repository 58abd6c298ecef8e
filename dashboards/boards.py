"""What each dashboard shows. Alerts link to panels by position, so add new ones at the end."""

from dataclasses import dataclass

from promql import (
    MODEL,
    SERVERS,
    STARTED,
    WHOLE_RANGE,
    count_in_range,
    mean,
    quantile,
    rate,
    servers_up,
    total,
)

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
class Figure:
    """One number in the row at the top of a dashboard."""

    title: str
    unit: str
    description: str
    query: str
    is_fault: bool = False  # Any value above 0 is shown in red.


@dataclass
class Board:
    name: str
    title: str
    description: str
    figures: list[Figure]
    panels: list[Panel]


def percentiles(metric: str, where: str = MODEL, *, from_zero: bool = False) -> dict[str, str]:
    return {
        f"{{{{model}}}} p{p}": quantile(p / 100, metric, where=where, from_zero=from_zero)
        for p in (99, 50)
    }


def by_model(expression: str) -> dict[str, str]:
    return {"{{model}}": expression}


def by_gpu(expression: str) -> dict[str, str]:
    return {"{{gpu_uuid}}": f"max by (gpu_uuid) ({expression})"}


SUCCEEDED = f'{MODEL}, outcome="ok"'
FAILED = f'{MODEL}, outcome="error"'
REQUESTS = "clearspan_requests_total"
LATENCY = "clearspan_request_duration_seconds"
VERSION = "model, version"
FIRST_TOKEN = "vllm:time_to_first_token_seconds"
CALLS = "clearspan_step_duration_seconds_count"


def overall_rate(metric: str, where: str = MODEL) -> str:
    return rate(metric, "", where, window=WHOLE_RANGE, from_zero=True)


def overall_quantile(share: float, metric: str, where: str = MODEL) -> str:
    return quantile(share, metric, "", where, window=WHOLE_RANGE)


OVERVIEW_FIGURES = [
    Figure("Request rate", "reqps", "The mean over the time range.", overall_rate(REQUESTS)),
    Figure(
        "Failed requests",
        "short",
        "Requests in the time range that failed by the server's or the model's fault.",
        count_in_range(REQUESTS, FAILED),
        is_fault=True,
    ),
    Figure(
        "Error rate",
        "percentunit",
        "Their share of all the requests in the time range.",
        f"{overall_rate(REQUESTS, FAILED)} / {overall_rate(REQUESTS)}",
    ),
    *(
        Figure(
            f"Latency p{p}",
            "s",
            "Of the requests that succeeded in the time range.",
            overall_quantile(p / 100, LATENCY, SUCCEEDED),
        )
        for p in (50, 99)
    ),
    Figure(
        "Servers",
        "short",
        "Servers that answered their last scrape.",
        f"count({STARTED})",
    ),
    Figure(
        "Models down",
        "short",
        "Loaded models that no server can serve now, or that no gateway can reach.",
        f"sum(min by (model) ({servers_up()}) == bool 0)",
        is_fault=True,
    ),
    Figure(
        "Failed loads",
        "short",
        "Models whose last load failed on some server.",
        f"sum(max by (model) (clearspan_model_load_failed{{{MODEL}}}))",
        is_fault=True,
    ),
]

OVERVIEW = [
    Panel(
        "Requests",
        "reqps",
        "Clients' requests. Those for a name that is not a model have an empty model.",
        by_model(rate(REQUESTS, from_zero=True)),
    ),
    Panel(
        "Share that failed",
        "percentunit",
        "`error` is the server's or the model's fault, `invalid` is the client's, and `cancelled` "
        "means that the client left or its deadline passed.",
        {
            "{{model}} {{outcome}}": rate(
                REQUESTS, "model, outcome", f'{MODEL}, outcome!="ok"', from_zero=True
            )
            + f" / on (model) group_left {rate(REQUESTS, from_zero=True)} > 0"
        },
    ),
    Panel(
        "Request latency",
        "s",
        "From arrival to the last response, of requests that succeeded.",
        percentiles(LATENCY, SUCCEEDED),
        exemplars=True,
    ),
    Panel(
        "Time to failure",
        "s",
        "How long the requests that ended in `error` or `cancelled` took.",
        percentiles(LATENCY, f'{MODEL}, outcome=~"error|cancelled"', from_zero=True),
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
        {"{{model}} {{side}}": servers_up()},
    ),
    Panel(
        "Gateway CPU",
        "percentunit",
        "A gateway uses about one core at most. Near 100%, add replicas.",
        {"{{instance}}": rate("clearspan_process_cpu_seconds_total", "instance", SERVERS)},
    ),
    Panel(
        "Event loop lag",
        "s",
        "How late the gateway's timers run, at p99. Every request waits as long.",
        {"{{instance}}": quantile(0.99, "clearspan_loop_lag_seconds", "instance", SERVERS)},
    ),
    Panel(
        "Traces exported and dropped",
        "ops",
        "`store_full` and `redis_full` are old traces making room. The other drops are losses.",
        {
            "exported": rate("clearspan_traces_exported_total", "job", SERVERS),
            "{{sink}} {{reason}}": rate("clearspan_traces_dropped_total", "sink, reason", SERVERS),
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
    Panel(
        "Calls by version",
        "ops",
        "Every call of each version, by a client, an ensemble or another model.",
        {"{{model}} v{{version}}": rate(CALLS, VERSION, from_zero=True)},
    ),
    Panel(
        "Failures by version",
        "percentunit",
        "The share of each version's calls that failed, for any reason. A line `via gateway` "
        "includes the calls that never reached a node.",
        {
            "{{model}} v{{version}} {{side}}": " / ".join(
                rate(metric, VERSION, from_zero=True, by_side=True)
                for metric in ("nv_inference_request_failure", CALLS)
            )
        },
    ),
    Panel(
        "Latency by version",
        "s",
        "A line that is higher than the one that it replaced points to the deploy.",
        {
            f"{{{{model}}}} v{{{{version}}}} p{p}": quantile(
                p / 100, "clearspan_step_duration_seconds", VERSION
            )
            for p in (99, 50)
        },
        exemplars=True,
    ),
    Panel(
        "Servers with a failed load",
        "short",
        "After a failed reload, the earlier version goes on serving.",
        by_model(total("clearspan_model_load_failed")),
    ),
]

STEPS_FIGURES = [
    Figure(
        "Call rate",
        "ops",
        "The mean over the time range, with ensembles and their steps.",
        overall_rate(CALLS),
    ),
    Figure(
        "Waiting now",
        "short",
        "Calls that no instance has begun.",
        total("nv_inference_pending_request_count", ""),
    ),
    Figure(
        "Queue time p99",
        "s",
        "Over the time range.",
        overall_quantile(0.99, "clearspan_queue_duration_seconds"),
    ),
    Figure(
        "Rows per batch",
        "short",
        "The mean over the time range.",
        mean("clearspan_batch_size", "", window=WHOLE_RANGE),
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
        "A step that follows a stream is called once for each of its responses. Failures `via "
        "gateway` are the node's, and also the calls that never reached it.",
        {
            "{{model}}": rate("nv_inference_request_success"),
            "{{model}} {{reason}} {{side}}": rate(
                "nv_inference_request_failure", "model, reason", from_zero=True, by_side=True
            )
            + " > 0",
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

STREAMS_FIGURES = [
    Figure(
        "Streams now", "short", "Streams that have not ended.", total("clearspan_open_streams", "")
    ),
    Figure(
        "First response p99",
        "s",
        "A stream's wait to begin, over the time range.",
        overall_quantile(0.99, "clearspan_time_to_first_response_seconds"),
    ),
    Figure(
        "Response gap p99",
        "s",
        "The time between two responses, over the time range.",
        overall_quantile(0.99, "clearspan_response_gap_seconds"),
    ),
    Figure(
        "First token p90",
        "s",
        "Of language models, over the time range.",
        overall_quantile(0.9, FIRST_TOKEN),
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
        "vLLM's own queue and the prefill. The alert watches p90.",
        percentiles(FIRST_TOKEN) | {"{{model}} p90": quantile(0.9, FIRST_TOKEN)},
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
    Panel(
        "LLM time by phase",
        "s",
        "The mean of requests that finished. The first token comes after the queue and prefill.",
        {
            f"{{{{model}}}} {phase}": mean(f"vllm:request_{phase}_time_seconds")
            for phase in ("queue", "prefill", "decode")
        },
    ),
    Panel(
        "LLM prompt length",
        "short",
        "In tokens. A long prompt fills the KV cache, and delays the requests behind it.",
        percentiles("vllm:request_prompt_tokens"),
    ),
]


def findings(severity: str) -> dict[str, str]:
    where = f'{MODEL}, severity="{severity}"'
    return {
        "{{code}} {{model}}": rate("clearspan_findings_total", "code, model", where, from_zero=True)
    }


def finding_count(severity: str) -> str:
    """A code has no series before its first finding, so any live server makes the count 0."""
    count = count_in_range("clearspan_findings_total", f'{MODEL}, severity="{severity}"')
    return f"{count} or 0 * count({STARTED})"


HEALTH_FIGURES = [
    Figure("Errors", "short", "Findings in the time range.", finding_count("error"), is_fault=True),
    Figure("Warnings", "short", "Findings in the time range.", finding_count("warning")),
    Figure(
        "Restarts",
        "short",
        "Attempts to replace a worker in the time range.",
        count_in_range("clearspan_worker_restarts_total"),
        is_fault=True,
    ),
    Figure(
        "Workers missing",
        "short",
        "Instances that have no live worker now.",
        f"{total('clearspan_workers_wanted', '')} - {total('clearspan_workers_up', '')}",
        is_fault=True,
    ),
]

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
        "Resident memory of the largest gateway, and of each model's largest worker with its "
        "child processes.",
        {
            "{{model}}": f"max by (model) (clearspan_worker_memory_bytes{{{MODEL}}})",
            "gateway": f"max(clearspan_process_resident_memory_bytes{{{SERVERS}}})",
        },
    ),
    Panel(
        "GPU utilization",
        "percentunit",
        "The share of time in which a kernel ran. Low, with a queue, means a model bound by CPU.",
        by_gpu(f"nv_gpu_utilization{{{SERVERS}}}"),
    ),
    Panel(
        "GPU memory",
        "percentunit",
        "In use by any process. vLLM takes its whole share when it loads.",
        by_gpu(f"nv_gpu_memory_used_bytes{{{SERVERS}}} / nv_gpu_memory_total_bytes{{{SERVERS}}}"),
    ),
    Panel(
        "GPU power",
        "percentunit",
        "Of the limit. At 100% the GPU slows its clock.",
        by_gpu(f"nv_gpu_power_usage{{{SERVERS}}} / nv_gpu_power_limit{{{SERVERS}}}"),
    ),
]

BOARDS = [
    Board(
        "overview",
        "service overview",
        "Traffic, failures, latency and gateways.",
        OVERVIEW_FIGURES,
        OVERVIEW,
    ),
    Board(
        "steps",
        "ensemble steps and batching",
        "Where requests spend their time.",
        STEPS_FIGURES,
        STEPS,
    ),
    Board("streams", "streams and LLMs", "Decoupled models, and vLLM.", STREAMS_FIGURES, STREAMS),
    Board(
        "health",
        "findings, futures, workers and GPUs",
        "What is going wrong.",
        HEALTH_FIGURES,
        HEALTH,
    ),
]
