"""The flags of tritonserver that have no effect here, each with the reason."""

from collections.abc import Iterator, Mapping

from clearspan_engines.findings.catalogue.workers import FLAG_IGNORED
from clearspan_engines.findings.finding import Finding

from ..otlp.config import FLAG_KEYS
from ..parse_values import pairs
from ..settings import Settings

_ALL_TRACED = "every request is recorded anyway; see `clearspan traces`"
_FLAGS_BY_REASON = {
    "clearspan sizes its own threads and memory": [
        "--http-thread-count",
        "--grpc-infer-thread-count",
        "--grpc-infer-allocation-pool-size",
        "--grpc-max-response-pool-size",
        "--buffer-manager-thread-count",
        "--pinned-memory-pool-byte-size",
        "--metrics-interval-ms",
        "--host-policy",
    ],
    "each engine's library manages its own GPU memory": [
        "--cuda-memory-pool-byte-size",
        "--cuda-virtual-address-size",
        "--min-supported-compute-capability",
        "--model-load-gpu-limit",
        "--enable-peer-access",
    ],
    _ALL_TRACED: [
        "--trace-file",
        "--trace-level",
        "--trace-rate",
        "--trace-count",
        "--trace-log-frequency",
    ],
    "clearspan serves only the KServe v2 endpoints": [
        "--allow-sagemaker",
        "--sagemaker-port",
        "--sagemaker-safe-port-range",
        "--sagemaker-thread-count",
        "--allow-vertex-ai",
        "--vertex-ai-port",
        "--vertex-ai-thread-count",
        "--vertex-ai-default-model",
    ],
    "clearspan loads no plug-ins; its engines and cache are built in": [
        "--backend-directory",
        "--cache-directory",
        "--repoagent-directory",
    ],
    "there is no rate limiter": ["--rate-limit", "--rate-limit-resource"],
    "model names must be unique across repositories": ["--model-namespacing"],
    "use --cache-config local,size=BYTES": ["--response-cache-byte-size"],
}
IGNORED = {flag: reason for reason, flags in _FLAGS_BY_REASON.items() for flag in flags}
_OFF = ("false", "0", "off", "no")
_METRICS_SETTINGS = ("counter_latencies", "summary_latencies", "summary_quantiles")


def flag_warnings(given: Mapping[str, str], settings: Settings) -> list[Finding]:
    """Warn of each flag that has no effect, unless it only switches a feature off.

    `given` has the value of each flag in IGNORED that was on the command line.
    """
    reasons = {flag: IGNORED[flag] for flag, value in given.items() if value.lower() not in _OFF}
    return [
        FLAG_IGNORED(f"{flag} has no effect: {why}", "remove it to silence this", where=flag)
        for flag, why in (*reasons.items(), *_ignored_settings(settings))
    ]


def _ignored_settings(settings: Settings) -> Iterator[tuple[str, str]]:
    """Yield each unused setting of a flag that is otherwise read, with the reason.

    Values are left out, because one may be a password.
    """
    for key in sorted(pairs(settings.metrics_config).keys() - set(_METRICS_SETTINGS)):
        yield f"--metrics-config {key}", f"only {', '.join(_METRICS_SETTINGS)} are read"
    for key in sorted(pairs(settings.cache_config).keys() - {"local,size"}):
        if not key.startswith("redis,"):
            yield f"--cache-config {key}", "the caches are `local,size=BYTES` and `redis,...`"
    for key in pairs(settings.backend_config):
        yield f"--backend-config {key}", "engines are set up by each model's config"
    for port in ("http", "grpc"):
        if getattr(settings, f"{port}_root_cert") and not getattr(
            settings, f"{port}_use_ssl_mutual"
        ):
            yield f"--{port}-root-cert", f"clients are checked only with --{port}-use-ssl-mutual"
    tracing = pairs(settings.trace_config)
    if tracing and tracing.get("mode", "").lower() != "opentelemetry":
        yield "--trace-config mode=triton", f"no trace file is written; {_ALL_TRACED}"
    else:
        for key in sorted(tracing.keys() - FLAG_KEYS):
            yield f"--trace-config {key}", f"only {', '.join(sorted(FLAG_KEYS))} are read"
