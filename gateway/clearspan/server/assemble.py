"""Makes the gateway's parts from its settings."""

import os
import secrets
import sys
from collections.abc import Callable
from functools import partial

from clearspan_engines.findings.catalogue.workers import STORE_DEGRADED
from clearspan_engines.findings.finding import Fault, Finding

from ..core import LocalCore
from ..frontends.access import Access
from ..frontends.admission import Budget
from ..frontends.errors import ErrorFormat
from ..frontends.exchange import FrontendContext
from ..frontends.management import Management
from ..frontends.offload import Offloader
from ..frontends.origins import OriginReader
from ..frontends.runtime_settings import LogSettings, TraceSettings
from ..frontends.scrape import Scraper
from ..frontends.server_state import ServerState
from ..frontends.shared_memory import SharedMemoryRegions
from ..metrics.triton import MetricsConfig
from ..models.cache import LocalCache, ResponseCache
from ..otlp.config import ExportConfig, read_config
from ..otlp.exporter import Exporter
from ..parse_values import boolean, pairs, size
from ..repository.gpus import find_gpus
from ..repository.manager import Repository
from ..repository.model_source import ReadOptions
from ..settings import Settings
from ..storage.blocks import StoreError
from ..storage.capture_recorder import CaptureRecorder
from ..storage.captures import CaptureStore, store_hint
from ..storage.debug_token import ensure_token
from ..storage.pending_capture import CapturePolicy
from ..storage.trace_store import open_trace_store
from ..tasks import rerun_on_error, start_task
from ..tracing.access_log import AccessLog
from ..tracing.log import Log
from ..tracing.mutes import Mutes
from ..tracing.recorder import Recorder
from ..tracing.records import Record
from .frontend_processes.pool import FrontendPool
from .gateway import Gateway
from .thread_watch import ThreadWatch


class StartError(Exception):
    """The server cannot start. The message is for the person who started it."""


def assemble(settings: Settings) -> Gateway:
    """Make and connect the parts, on the event loop. Raises StartError for a bad setting."""
    log = _open_log(settings)
    log_settings = LogSettings(settings, log)
    try:
        trace_settings = TraceSettings(settings)
    except Fault as fault:
        raise StartError(f"--trace-config: {fault}; {fault.finding.hint}") from None
    metrics_config = _metrics_config(settings)
    # The recorder needs the stores, so these lambdas look it up only when they are called.
    cache = _open_cache(settings, lambda finding: recorder.report_alone(finding))
    trace_store = open_trace_store(settings, lambda finding: recorder.report_alone(finding))
    capture_recorder = CaptureRecorder(
        CapturePolicy(
            settings.capture,
            settings.capture_calls,
            settings.max_capture_output_bytes,
            settings.model_config_name,
            settings.mute,
        ),
        CaptureStore(settings.state_dir, settings.max_capture_bytes),
        lambda error: recorder.report_alone(_captures_lost(settings, error)),
    )

    def capture_and_keep(record: Record) -> None:
        capture_recorder.ended(record)
        trace_store.keep(record)

    keep = capture_and_keep if capture_recorder.is_on else trace_store.keep
    recorder: Recorder = Recorder(log, keep, redact=settings.redact, server=settings.server_name)
    recorder.keep_change = trace_store.history.add_change
    recorder.keep_ranges = trace_store.history.add_ranges
    recorder.mutes = Mutes(settings.mute)
    if settings.redact and capture_recorder.is_on:
        hint = "--capture stores tensors for replay, and --redact does not mask them"
        log.write("warning", "captures_not_redacted", hint=hint)
    if export := _export_config(settings):
        for problem in export.ignored:
            log.write("warning", "otel_variable_ignored", message=problem)
        sampling = trace_settings.sampling
        recorder.exporter = Exporter(export, sampling, recorder.running, recorder.report_alone)

    options = ReadOptions(
        config_name=settings.model_config_name,
        auto_complete=not settings.disable_auto_complete_config,
        gpus=find_gpus(),
        require_gpu=settings.require_gpu,
    )
    repository = Repository(settings, recorder, options, metrics_config, cache, capture_recorder)
    token = settings.debug_token or _saved_debug_token(log)
    registry, state, offloader = repository.registry, ServerState(), Offloader()
    errors = ErrorFormat(is_plain=settings.error_text == "plain")
    regions = SharedMemoryRegions(is_allowed=settings.allow_client_shm)
    core = LocalCore(registry, recorder, repository.on_demand)
    custom_metrics = repository.custom_metrics
    access = Access(settings)
    origins = OriginReader(settings, access, other_secrets=[token])
    pool = FrontendPool(settings, core, recorder, registry, regions) if settings.frontends else None
    budget = pool.budget if pool else Budget(settings, registry.entries)
    if pool is not None:
        trace_store.history.frontend_pids = pool.pids
    gateway = Gateway(
        settings,
        state,
        recorder,
        trace_store,
        capture_recorder,
        repository,
        FrontendContext(settings, core, state, access, origins, budget, errors, regions, offloader),
        Management(
            settings,
            state,
            repository,
            registry,
            regions,
            trace_settings,
            log_settings,
            errors,
            offloader,
        ),
        Scraper(settings, metrics_config, registry, custom_metrics, recorder, trace_store, budget),
        token,
        pool,
    )
    if settings.access_log:  # This comes after the scraper, which gives the recorder its meter.
        recorder.meter = AccessLog(log, recorder.meter)
    # The watch holds nothing that needs closing, so it simply ends with the event loop.
    start_task(rerun_on_error(ThreadWatch(registry.models, recorder).run))
    log.capture_stderr()  # This comes last, so that a failure to start is printed as plain text.
    return gateway


def _open_log(settings: Settings) -> Log:
    file, redact = settings.log_file, settings.redact
    if file is None:
        return Log(sys.stderr.fileno, is_terminal=sys.stderr.isatty(), redact=redact)
    open_file = partial(os.open, file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    try:
        if file.is_fifo():  # Opening one waits for a reader, so the log's thread does it.
            return Log(open_file, redact=redact)
        descriptor = open_file()
    except OSError as error:
        raise StartError(f"--log-file {file}: {error.strerror}") from None
    return Log(lambda: descriptor, is_terminal=os.isatty(descriptor), redact=redact)


def _captures_lost(settings: Settings, error: StoreError) -> Finding:
    return STORE_DEGRADED(
        f"captures cannot be written to {settings.state_dir} ({error})",
        store_hint(error),
        where="captures",
    )


def _saved_debug_token(log: Log) -> str:
    try:
        return ensure_token()
    except OSError as error:
        hint = "only local callers can use /debug; set --debug-token for more"
        log.write("warning", "debug_token_not_saved", why=str(error), hint=hint)
        return secrets.token_urlsafe(32)


def _export_config(settings: Settings) -> ExportConfig | None:
    try:
        return read_config(settings.trace_config, os.environ, serves_https=settings.http_use_ssl)
    except ValueError as error:
        raise StartError(str(error)) from None


def _metrics_config(settings: Settings) -> MetricsConfig:
    given = pairs(settings.metrics_config)
    try:
        # Each item is QUANTILE:ERROR. Our quantiles are exact, so the error is ignored.
        items = filter(None, given.get("summary_quantiles", "").split(","))
        quantiles = tuple(float(item.partition(":")[0]) for item in items)
        if not all(0 <= quantile <= 1 for quantile in quantiles):
            raise ValueError("a quantile is between 0 and 1")
        return MetricsConfig(
            counter_latencies=boolean(given.get("counter_latencies", "true")),
            summary_latencies=boolean(given.get("summary_latencies", "false")),
            summary_quantiles=quantiles or MetricsConfig.summary_quantiles,
        )
    except ValueError as error:
        raise StartError(f"--metrics-config: {error}") from None


def _open_cache(settings: Settings, report: Callable[[Finding], None]) -> ResponseCache | None:
    given = pairs(settings.cache_config)
    for_redis = {k.removeprefix("redis,"): v for k, v in given.items() if k.startswith("redis,")}
    if for_redis and "local,size" in given:
        raise StartError("--cache-config names both the local and the Redis cache; choose one")
    try:
        if for_redis:
            from ..models.redis_cache import RedisCache  # The client is slow to import.

            return RedisCache(for_redis, report)
        return LocalCache(size(given["local,size"])) if "local,size" in given else None
    except ValueError as error:
        name = "redis" if for_redis else "local,size"
        raise StartError(f"--cache-config {name}: {error}") from None
