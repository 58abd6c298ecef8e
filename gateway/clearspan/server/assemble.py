"""Makes the gateway's parts from its settings."""

import secrets
import sys
from typing import TextIO

from clearspan_engines.contract.catalogue.workers import STORE_DEGRADED
from clearspan_engines.contract.findings import Fault, Finding

from ..api.gateway import Gateway
from ..api.tuning import LogSettings, TraceSettings
from ..metrics.triton import MetricsConfig
from ..repository.gpus import count_gpus
from ..repository.manager import Repository
from ..repository.source import ReadOptions
from ..scheduling.cache import ResponseCache
from ..scheduling.captor import Captor
from ..settings import Settings, boolean, pairs, size
from ..tracing.archive import Archive
from ..tracing.blocks import StoreError
from ..tracing.captures import CaptureStore
from ..tracing.log import Log
from ..tracing.recorder import Recorder
from ..tracing.records import Record
from ..tracing.sqlite_store import SqliteStore
from ..tracing.token import ensure_token


class StartError(Exception):
    """The server cannot start. The message is for the person who started it."""


def assemble(settings: Settings) -> Gateway:
    """Call this on the event loop."""
    log = Log(_log_stream(settings))
    log_settings = LogSettings(settings, log)
    try:
        trace_settings = TraceSettings(settings)
    except Fault as fault:
        raise StartError(f"--trace-config: {fault}; {fault.finding.hint}") from None
    metrics_config, cache = _metrics_config(settings), _cache(settings)

    problem = None
    try:
        store = SqliteStore.create(settings.state_dir, settings.max_store_bytes)
    except StoreError as error:
        problem = _store_degraded(settings, f"cannot be opened ({error}), so they stay in memory")
        store = SqliteStore.create(None, min(settings.max_store_bytes, 64 << 20))
    archive = Archive(
        store,
        lambda error: recorder.report_alone(
            _store_degraded(settings, f"cannot be written ({error})")
        ),
    )
    captor = Captor(
        settings.capture,
        CaptureStore(settings.state_dir, settings.max_capture_bytes),
        lambda error: recorder.report_alone(_captures_lost(settings, error)),
    )

    def capture_and_keep(record: Record) -> None:
        captor.ended(record)
        archive.keep(record)

    recorder = Recorder(log, capture_and_keep if captor.is_on else archive.keep)
    if problem is not None:
        recorder.report_alone(problem)

    options = ReadOptions(
        config_name=settings.model_config_name,
        auto_complete=not settings.disable_auto_complete_config,
        gpus=count_gpus(),
        require_gpu=settings.require_gpu,
    )
    repository = Repository(settings, recorder, options, metrics_config, cache, captor)
    token = settings.debug_token or _users_token(log)
    return Gateway(settings, recorder, archive, repository, trace_settings, log_settings, token)


def _log_stream(settings: Settings) -> TextIO:
    if settings.log_file is None:
        return sys.stderr
    try:
        return settings.log_file.open("a", encoding="utf-8")
    except OSError as error:
        raise StartError(f"--log-file {settings.log_file}: {error.strerror}") from None


def _store_degraded(settings: Settings, problem: str) -> Finding:
    return STORE_DEGRADED(
        f"the traces in {settings.state_dir} {problem}",
        "give --state-dir a folder that is writable and has room",
    )


def _captures_lost(settings: Settings, error: str) -> Finding:
    return STORE_DEGRADED(
        f"captures cannot be written to {settings.state_dir} ({error})",
        "give --state-dir a folder that is writable and has room",
        where="captures",
    )


def _users_token(log: Log) -> str:
    try:
        return ensure_token()
    except OSError as error:
        hint = "only local callers can use /debug; set --debug-token for more"
        log.write("warning", "debug_token_not_saved", why=str(error), hint=hint)
        return secrets.token_urlsafe(32)


def _metrics_config(settings: Settings) -> MetricsConfig:
    given = pairs(settings.metrics_config)
    try:
        # Each is QUANTILE:ERROR. Ours are exact, over the latest requests.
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


def _cache(settings: Settings) -> ResponseCache | None:
    text = pairs(settings.cache_config).get("local,size")
    try:
        return None if text is None else ResponseCache(size(text))
    except ValueError as error:
        raise StartError(f"--cache-config local,size: {error}") from None
