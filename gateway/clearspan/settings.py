"""The settings of `clearspan serve`. Each field of Settings is the flag of the same name.

To add a flag, add a field under its topic, with a parser from parse_values.py. cli/flags.py builds
the command line and --help from the fields, and `python docs/generate_flags.py` rewrites
docs/flags.md.
"""

import os
import re
import socket
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from clearspan_engines.protocol.frames import Limits

from .llm_arguments import llm_argument, name_or_folder, split_llm_arguments
from .mute_rules import MuteRule, rule
from .parse_values import (
    Restriction,
    boolean,
    capture_mode,
    count,
    depth,
    field_name,
    folder_or_url,
    host,
    key,
    one_of,
    port,
    positive,
    redis_url,
    regex,
    restriction,
    seconds,
    size,
)
from .transport.limits import ConnectionLimits

_DEFAULT_LIMITS = Limits()


class SettingError(Exception):
    """A flag names a file that cannot be used. The message is for the person who gave it."""


@dataclass(frozen=True)
class Flag:
    """How one field of Settings is read from the command line, and how it is documented."""

    name: str
    default: Any  # A tuple here means that the flag may be repeated.
    topic: str
    parse: Callable[[str], Any]
    help: str
    is_own: bool = False  # Triton lacks this flag, so it may also be set in the environment.
    alias: str = ""
    secret: bool = False  # The value is kept out of messages and of models' environments.
    # An empty variable is parsed, not skipped, so a secret that failed to arrive stops the server.
    reject_empty: bool = False
    # This divides the variable of a flag that may be repeated into its values.
    split: Callable[[str], list[str]] = lambda text: text.split(",")

    @property
    def option(self) -> str:
        return f"--{self.name.replace('_', '-')}"

    @property
    def variable(self) -> str:
        return f"CLEARSPAN_{self.name.upper()}"


@dataclass(frozen=True)
class _Topic:
    """A section of docs/flags.md. Its methods declare the fields of Settings that belong there."""

    title: str

    def triton(self, default: Any, parse: Callable[[str], Any], help: str, **extra: Any) -> Any:
        """Declare a flag that tritonserver has too. `extra` sets further fields of Flag."""
        metadata = {"topic": self.title, "parse": parse, "help": help, **extra}
        return field(default=default, repr=not extra.get("secret"), metadata=metadata)

    def own(self, default: Any, parse: Callable[[str], Any], help: str, **extra: Any) -> Any:
        """Declare a flag that only clearspan has."""
        return self.triton(default, parse, help, is_own=True, **extra)


_MODELS = _Topic("Models")
_LLM = _Topic("One language model")
_SERVER = _Topic("Start-up and shutdown")
_HTTP = _Topic("HTTP")
_GRPC = _Topic("gRPC")
_KEEPALIVE = _Topic("gRPC keepalive")
_TLS = _Topic("TLS")
_ACCESS = _Topic("Access and privacy")
_CLIENTS = _Topic("Naming clients")
_LIMITS = _Topic("Limits on clients")
_WORKERS = _Topic("Limits on models")
_TRACES = _Topic("Traces and captures")
_CONSOLE = _Topic("The console")
_METRICS = _Topic("Metrics")
_LOG = _Topic("Logging")


@dataclass(frozen=True, slots=True)
class Settings:
    """Everything that a server can be told. It never changes once the server has started."""

    model_repository: tuple[Path | str, ...] = _MODELS.triton(
        (),
        folder_or_url,
        "A folder that holds one folder for each model, or an s3://, gs:// or as:// URL of one. "
        "It is required, unless --llm is given.",
        alias="--model-store",
    )
    model_cache_dir: Path | None = _MODELS.own(
        None,
        Path,
        "The folder for models that are downloaded from object storage. Without it, that is "
        "TRITON_AWS_MOUNT_DIRECTORY or its like, or else model-cache in --state-dir.",
    )
    model_control_mode: str = _MODELS.triton(
        "none",
        one_of("none", "explicit", "poll", "on-demand"),
        "When models load: all at the start (none), on a load request (explicit), whenever their "
        "files change (poll), or when they are first called (on-demand).",
    )
    load_model: tuple[str, ...] = _MODELS.triton(
        (),
        str,
        "In explicit and on-demand mode, a model to load at the start and keep, or * for all.",
    )
    idle_unload_secs: int = _MODELS.own(
        300, count, "In on-demand mode, unload a model that is unused for this long; 0 is never."
    )
    max_model_memory_bytes: int | None = _MODELS.own(
        None,
        size,
        "In on-demand mode, the host memory that all models may hold. To stay within it, the "
        "least recently used are unloaded. Default: no limit.",
    )
    repository_poll_secs: int = _MODELS.triton(
        15, count, "In poll mode, the seconds between scans."
    )
    reload: bool = _MODELS.own(
        False,
        boolean,
        "For development: load a model as soon as its files are saved, and print what broke. It "
        "replaces the scans of poll mode, and in explicit and on-demand mode follows only the "
        "loaded models.",
    )
    model_config_name: str = _MODELS.triton(
        "", str, "Read each model's configs/NAME.pbtxt, if it has one, in place of config.pbtxt."
    )
    model_load_thread_count: int = _MODELS.triton(4, positive, "How many models load at once.")
    model_load_retry_count: int = _MODELS.triton(
        0, count, "How many more times a failed load is tried."
    )
    disable_auto_complete_config: bool = _MODELS.triton(
        False,
        boolean,
        "Take configs as they are written: no model adds tensors or settings to its own.",
        alias="--strict-model-config",
    )
    cache_config: tuple[str, ...] = _MODELS.triton(
        (),
        str,
        "Turn on the response cache, with local,size=BYTES or redis,host=HOST.",
        secret=True,
    )
    backend_config: tuple[str, ...] = _MODELS.triton(
        (), str, "Has no effect but a warning: each model's config sets up its engine."
    )
    require_gpu: bool = _MODELS.own(
        False, boolean, "With no usable GPU, load only KIND_CPU models."
    )
    share_weights: str = _MODELS.own(
        "auto",
        one_of("auto", "always", "never"),
        "Whether an ONNX or PyTorch model's instances on one device are threads of one worker, "
        "with one copy of the weights: always, never, or auto, which is for ONNX models on the "
        "CPU that have no sequences.",
    )

    llm: str = _LLM.own(
        "",
        name_or_folder,
        "A Hugging Face model's name, or a folder of weights, to serve on vLLM with no "
        "repository. The flags of `vllm serve` may follow `--`.",
    )
    # Each value is kept as a word of vLLM's command line, and the words after `--` are added.
    llm_arg: tuple[str, ...] = _LLM.own(
        (),
        llm_argument,
        "A flag of `vllm serve` for that model, such as max_model_len=32k or enforce_eager=true. "
        "The variable takes a list with commas, whose values may be JSON.",
        secret=True,
        split=split_llm_arguments,
    )
    llm_env: Path | None = _LLM.own(
        None,
        Path,
        "The virtualenv or conda environment that has vLLM, or its Python. Default: clearspan's.",
    )

    exit_on_error: bool = _SERVER.triton(
        True,
        boolean,
        "Exit if a model fails to load at the start. --reload makes the default false.",
    )
    strict_readiness: bool = _SERVER.triton(
        True, boolean, "Report the server ready only while every model is."
    )
    exit_timeout_secs: int = _SERVER.triton(
        30, count, "The seconds that open requests get to finish at shutdown."
    )
    frontends: int = _SERVER.own(
        0,
        count,
        "How many further processes serve the HTTP and gRPC ports, so that a busy server can use "
        "several cores. With 0, one process does everything.",
    )
    id: str = _SERVER.triton("clearspan", str, "The server's name in its metadata.")

    allow_http: bool = _HTTP.triton(True, boolean, "Serve HTTP, which includes the debug API.")
    http_address: str = _HTTP.triton("0.0.0.0", str, "The address to serve HTTP on.")
    http_port: int = _HTTP.triton(8000, port, "The port to serve HTTP on.")
    reuse_http_port: bool = _HTTP.triton(False, boolean, "Share the HTTP port with other servers.")
    http_header_forward_pattern: re.Pattern[str] | None = _HTTP.triton(
        None, regex, "HTTP headers whose names match are given to models as request parameters."
    )

    allow_grpc: bool = _GRPC.triton(True, boolean, "Serve gRPC.")
    grpc_address: str = _GRPC.triton("0.0.0.0", str, "The address to serve gRPC on.")
    grpc_port: int = _GRPC.triton(8001, port, "The port to serve gRPC on.")
    reuse_grpc_port: bool = _GRPC.triton(False, boolean, "Share the gRPC port with other servers.")
    grpc_header_forward_pattern: re.Pattern[str] | None = _GRPC.triton(
        None, regex, "gRPC metadata whose keys match is given to models as request parameters."
    )
    grpc_infer_response_compression_level: str = _GRPC.triton(
        "none", one_of("none", "low", "medium", "high"), "Compress gRPC responses."
    )

    grpc_keepalive_time: int | None = _KEEPALIVE.triton(
        None, count, "Ping a gRPC client after this many milliseconds of silence. Default: 2 hours."
    )
    grpc_keepalive_timeout: int | None = _KEEPALIVE.triton(
        None,
        count,
        "Drop a gRPC client that answers no ping in this many milliseconds. Default: 20 seconds.",
    )
    grpc_keepalive_permit_without_calls: bool | None = _KEEPALIVE.triton(
        None,
        boolean,
        "Send and accept pings on gRPC connections that have no open call. Default: false.",
    )
    grpc_http2_max_pings_without_data: int | None = _KEEPALIVE.triton(
        None,
        count,
        "Stop pinging after this many pings with no response sent between; 0 is no limit. "
        "Default: 2.",
    )
    grpc_http2_min_recv_ping_interval_without_data: int | None = _KEEPALIVE.triton(
        None,
        count,
        "Count a strike against a client whose pings are fewer milliseconds apart than this, with"
        " no response sent between. Default: 5 minutes.",
    )
    grpc_http2_max_ping_strikes: int | None = _KEEPALIVE.triton(
        None,
        count,
        "Drop a client that pings too soon more than this many times; 0 is no limit. Strikes "
        "count only if this flag or the minimum ping interval is given. Default: 2.",
    )
    grpc_max_connection_age: int | None = _KEEPALIVE.triton(
        None, count, "Ask a gRPC client to reconnect after about this many milliseconds."
    )
    grpc_max_connection_age_grace: int | None = _KEEPALIVE.triton(
        None,
        count,
        "The milliseconds that open calls get to finish once their connection reaches its maximum"
        " age. Default: no limit.",
    )

    grpc_use_ssl: bool = _TLS.triton(False, boolean, "Serve gRPC over TLS.")
    grpc_use_ssl_mutual: bool = _TLS.triton(
        False, boolean, "Serve gRPC over TLS, and require a client certificate."
    )
    grpc_server_cert: Path | None = _TLS.triton(None, Path, "The gRPC certificate chain, as PEM.")
    grpc_server_key: Path | None = _TLS.triton(None, Path, "The gRPC private key, as PEM.")
    grpc_root_cert: Path | None = _TLS.triton(
        None, Path, "The CA of gRPC clients' certificates, as PEM."
    )
    http_use_ssl: bool = _TLS.own(False, boolean, "Serve HTTP over TLS.")
    http_use_ssl_mutual: bool = _TLS.own(
        False, boolean, "Serve HTTP over TLS, and require a client certificate."
    )
    http_server_cert: Path | None = _TLS.own(None, Path, "The HTTP certificate chain, as PEM.")
    http_server_key: Path | None = _TLS.own(None, Path, "The HTTP private key, as PEM.")
    http_root_cert: Path | None = _TLS.own(
        None, Path, "The CA of HTTP clients' certificates, as PEM."
    )

    http_restricted_api: tuple[Restriction, ...] = _ACCESS.triton(
        (),
        restriction,
        "API,API:HEADER=VALUE makes those HTTP APIs require that header.",
        secret=True,
    )
    grpc_restricted_protocol: tuple[Restriction, ...] = _ACCESS.triton(
        (),
        restriction,
        "API,API:KEY=VALUE makes those gRPC APIs require the metadata triton-grpc-protocol-KEY.",
        secret=True,
    )
    debug_token: str = _ACCESS.own(
        "",
        str,
        "The token that guards the debug API. Default: one is made for this user.",
        secret=True,
    )
    api_key: str = _ACCESS.own(
        "",
        key,
        "A key that clients must send, as `Authorization: Bearer KEY`.",
        secret=True,
        reject_empty=True,
    )
    api_key_file: Path | None = _ACCESS.own(
        None,
        Path,
        "A file of API keys, one a line. Clients must send one of them. A line that ends in "
        "`# NAME` names its key's client.",
        reject_empty=True,
    )
    redact: bool = _ACCESS.own(
        False,
        boolean,
        "Mask values in the exception messages and logs that are kept or exported.",
        reject_empty=True,
    )
    media_host: tuple[str, ...] = _ACCESS.own(
        (),
        host,
        "A host from which vLLM models may fetch the images, audio and video that clients name "
        "by URL. With none, the server fetches nothing.",
    )
    error_text: str = _ACCESS.own(
        "full",
        one_of("full", "plain"),
        "With plain, clients get a model's own error verbatim, and no path or internal address.",
    )
    allow_client_shm: bool = _ACCESS.own(True, boolean, "Let clients register shared memory.")

    client_header: str = _CLIENTS.own(
        "", field_name, "The HTTP header or gRPC metadata key that names a request's client."
    )
    client_baggage_key: str = _CLIENTS.own(
        "", field_name, "The W3C baggage key that names the client, if no header or API key does."
    )
    client_openai_user: bool = _CLIENTS.own(
        False, boolean, "Let an OpenAI request's `user` name the client, if nothing else does."
    )
    trust_gateways: bool = _CLIENTS.own(
        True,
        boolean,
        "Believe a gRPC caller that says it is a clearspan gateway: take the client's name from "
        "it, and tell it which models ran. Turn this off where clients connect directly.",
    )

    max_request_bytes: int = _LIMITS.own(
        1 << 30, size, "The largest HTTP body or gRPC message.", alias="--http-max-input-size"
    )
    max_decompressed_bytes: int = _LIMITS.own(
        128 << 20, size, "The most that a compressed HTTP body may unpack to."
    )
    max_inflight_bytes: int = _LIMITS.own(
        2 << 30, size, "The most that all open requests and unread responses may hold."
    )
    max_model_inflight_bytes: int = _LIMITS.own(
        256 << 20, size, "The most that one model's open requests and unread responses may hold."
    )
    max_header_bytes: int = _LIMITS.own(
        64 << 10, size, "The most that a request's HTTP headers or gRPC metadata may hold."
    )
    max_json_depth: int = _LIMITS.own(64, depth, "How deep a JSON body may nest.")
    max_request_tensors: int = _LIMITS.own(
        4096, positive, "The most inputs, and the most outputs, that a request may name."
    )
    max_tensor_elements: int = _LIMITS.own(
        2**32, positive, "The most elements that an input's shape may describe."
    )
    max_connections: int = _LIMITS.own(10_000, positive, "The most open connections on each port.")
    half_sent_secs: float = _LIMITS.own(
        60.0,
        seconds,
        "Drop a request that stops arriving, or a response that is not read, for this many "
        "seconds.",
    )

    stall_secs: float = _WORKERS.own(
        _DEFAULT_LIMITS.stall_secs,
        seconds,
        "Warn of a model that makes no progress for this many seconds.",
    )
    abandon_secs: float = _WORKERS.own(
        15.0,
        seconds,
        "Replace a worker that is stuck for this many seconds on requests whose clients have left.",
    )
    profile_after_ms: int = _WORKERS.own(
        _DEFAULT_LIMITS.profile_after_ms,
        count,
        "Sample the stack of a call that has run for this many milliseconds; 0 turns that off.",
    )
    worker_start_method: str = _WORKERS.own(
        "fork",
        one_of("fork", "spawn"),
        "Whether workers are forked from a template that has imported numpy (fork), or each starts "
        "a new Python (spawn), which takes more time and memory.",
    )
    max_call_depth: int = _WORKERS.own(32, depth, "How deep calls between models (BLS) may nest.")
    max_call_fanout: int = _WORKERS.own(
        10_000,
        positive,
        "The most calls to other models (BLS) that a worker may have open for one request.",
    )
    max_response_bytes: int = _WORKERS.own(
        _DEFAULT_LIMITS.max_response_bytes, size, "The largest single response."
    )
    max_runaway_bytes: int = _WORKERS.own(
        _DEFAULT_LIMITS.max_runaway_bytes,
        size,
        "End a stream when an output that keeps doubling passes this size.",
    )
    max_stream_buffer_bytes: int = _WORKERS.own(
        _DEFAULT_LIMITS.max_stream_buffer_bytes,
        size,
        "How far a stream's reader may fall behind a model that cannot pause, before the request "
        "fails.",
    )

    trace_config: tuple[str, ...] = _TRACES.triton(
        (), str, "mode=opentelemetry exports traces, and opentelemetry,url=URL says where to."
    )
    mute: tuple[MuteRule, ...] = _TRACES.own(
        (),
        rule,
        "A warning to count and otherwise ignore, as CODE, CODE:MODEL or CODE:MODEL:TENSOR. A "
        "MODEL of * is every model. The variable takes a list with commas.",
    )
    state_dir: Path = _TRACES.own(
        Path(".clearspan"), Path, "The folder where traces, history and captures are kept."
    )
    max_store_bytes: int = _TRACES.own(512 << 20, size, "The most that the trace store may hold.")
    max_history_bytes: int = _TRACES.own(
        256 << 20, size, "The most that the history behind `stats` and `why --model` may hold."
    )
    capture: str = _TRACES.own(
        "none",
        capture_mode,
        "Which requests have their tensors kept, for `replay`, `verify` and `tune`. A share, such "
        "as 5% or 0.05, keeps all failures and that share of the healthy requests.",
    )
    capture_calls: int = _TRACES.own(
        1, positive, "How many calls of each model below a request its capture keeps."
    )
    max_capture_output_bytes: int = _TRACES.own(
        1 << 20, size, "The most output that a captured call keeps. Of more, it keeps checksums."
    )
    max_capture_bytes: int = _TRACES.own(
        256 << 20, size, "The most that all captured requests may hold."
    )
    redis_url: str = _TRACES.own(
        "",
        redis_url,
        "The URL of a Redis in which replicas share their traces, history and findings.",
        secret=True,
    )

    ui: bool = _CONSOLE.own(False, boolean, "Serve the console too, from a process of its own.")
    ui_address: str = _CONSOLE.own("127.0.0.1", host, "The address to serve the console on.")
    ui_port: int = _CONSOLE.own(8003, port, "The port to serve the console on.")
    ui_allow_host: tuple[str, ...] = _CONSOLE.own(
        (),
        host,
        "A name, other than localhost, by which browsers reach the console. The variable takes a "
        "list with commas.",
    )

    allow_metrics: bool = _METRICS.triton(True, boolean, "Serve Prometheus metrics.")
    allow_cpu_metrics: bool = _METRICS.triton(True, boolean, "Include the nv_cpu_* metrics.")
    allow_gpu_metrics: bool = _METRICS.triton(True, boolean, "Include the nv_gpu_* metrics.")
    metrics_address: str = _METRICS.triton(
        "", str, "The address to serve metrics on. Default: that of HTTP."
    )
    metrics_port: int = _METRICS.triton(8002, port, "The port to serve metrics on.")
    metrics_config: tuple[str, ...] = _METRICS.triton(
        (), str, "SETTING=VALUE, for counter_latencies, summary_latencies or summary_quantiles."
    )
    metrics_max_clients: int = _METRICS.own(
        0, count, "Above 0, add the clearspan_client_* metrics, with at most this many names."
    )
    server_timing: bool = _METRICS.own(
        False, boolean, "Tell each client its queue, execute and total times, in `Server-Timing`."
    )

    log_verbose: int = _LOG.triton(0, count, "Above 0, also log debug lines.")
    log_info: bool = _LOG.triton(True, boolean, "Log info lines.")
    log_warning: bool = _LOG.triton(True, boolean, "Log warnings.")
    log_error: bool = _LOG.triton(True, boolean, "Log errors.")
    log_file: Path | None = _LOG.triton(None, Path, "Append the log to this file, not to stderr.")
    access_log: bool = _LOG.own(False, boolean, "Log an info line for each inference request.")
    log_format: str = _LOG.triton(
        "default", one_of("default", "ISO8601"), "Has no effect: both formats give ISO 8601 times."
    )

    @property
    def server_name(self) -> str:
        """The name that tells this server from the others of a fleet."""
        port = self.http_port if self.allow_http else self.grpc_port
        return f"{socket.gethostname()}:{port}"

    @property
    def repository_folders(self) -> list[Path]:
        return [each for each in self.model_repository if isinstance(each, Path)]

    @property
    def repository_urls(self) -> list[str]:
        return [each for each in self.model_repository if isinstance(each, str)]

    @property
    def loads_on_demand(self) -> bool:
        return self.model_control_mode == "on-demand"

    @property
    def loads_when_asked(self) -> bool:
        """Whether only the models of --load-model load at the start, and the others later."""
        return self.model_control_mode in ("explicit", "on-demand")

    @property
    def connection_limits(self) -> ConnectionLimits:
        return ConnectionLimits(
            self.max_connections, self.half_sent_secs, self.max_header_bytes, self.max_request_bytes
        )

    @property
    def worker_limits(self) -> Limits:
        return Limits(**{name: getattr(self, name) for name in Limits.__struct_fields__})


FLAGS = tuple(Flag(f.name, f.default, **f.metadata) for f in fields(Settings))


def environment_without_secrets() -> dict[str, str]:
    """Return the environment for a child process, which must not inherit the secret flags."""
    secret = {flag.variable for flag in FLAGS if flag.secret}
    return {name: value for name, value in os.environ.items() if name not in secret}
