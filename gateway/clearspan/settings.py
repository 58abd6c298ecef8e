"""Everything that `clearspan serve` can be told. Each field is the flag of the same name."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from clearspan_engines.protocol.frames import Limits

from .transport.limits import ConnectionLimits

_DEFAULT_LIMITS = Limits()
_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([kmg])i?)?b?", re.IGNORECASE)
_RESTRICTION = re.compile(r"([^:]+):([\w.-]+)=([!-~](?:[ -~]*[!-~])?)", re.ASCII)
_MOST_NESTING = 500  # parsers and call paths recurse, and Python allows 1000 frames
# Triton's groups of endpoints.
APIS = (
    "health",
    "metadata",
    "inference",
    "shared-memory",
    "model-config",
    "model-repository",
    "statistics",
    "trace",
    "logging",
)


class SettingError(Exception):
    """A flag names a file that cannot be used. The message is for the person who gave it."""


@dataclass(frozen=True)
class Restriction:
    apis: tuple[str, ...]
    header: str
    value: str = field(repr=False)


def boolean(text: str) -> bool:
    if text.lower() in ("true", "1", "on", "yes"):
        return True
    if text.lower() in ("false", "0", "off", "no"):
        return False
    raise ValueError("expected true or false")


def size(text: str) -> int:
    match = _SIZE.fullmatch(text.strip())
    if not match or not float(match[1]):
        raise ValueError("expected a number of bytes above 0, such as 1048576 or 64MiB")
    return int(float(match[1]) * 1024 ** " kmg".index((match[2] or " ").lower()))


def seconds(text: str) -> float:
    if not 0 < float(text) < 10**8:
        raise ValueError("expected a number of seconds above 0")
    return float(text)


def count(text: str) -> int:
    if not text.isdigit():
        raise ValueError("expected a whole number")
    return int(text)


def positive(text: str) -> int:
    if not count(text):
        raise ValueError("expected a whole number above 0")
    return int(text)


def depth(text: str) -> int:
    if not 0 < count(text) <= _MOST_NESTING:
        raise ValueError(f"expected a whole number from 1 to {_MOST_NESTING}")
    return int(text)


def key(text: str) -> str:
    if not re.fullmatch(r"[!-~]+", text.strip()):
        raise ValueError("expected one or more ASCII characters, with no space")
    return text.strip()


def redis_url(text: str) -> str:
    if not text.startswith(("redis://", "rediss://", "unix://")):
        raise ValueError("expected redis://, rediss:// or unix://")
    return text


def restriction(text: str) -> Restriction:
    match = _RESTRICTION.fullmatch(text)
    apis = tuple(match[1].split(",")) if match else ()
    if not match or not set(apis) <= set(APIS):
        raise ValueError(f"expected API,API:HEADER=VALUE, with each API one of {', '.join(APIS)}")
    return Restriction(apis, match[2].lower(), match[3])


def port(text: str) -> int:
    if not text.isdigit() or int(text) > 65535:
        raise ValueError("expected a port from 0 to 65535")
    return int(text)


def regex(text: str) -> re.Pattern[str]:
    # RE2, which Triton uses, spells "mind the case" like this.
    minds_case = text.startswith("(?-i)")
    try:
        return re.compile(text.removeprefix("(?-i)"), 0 if minds_case else re.IGNORECASE)
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from None


def one_of(*choices: str) -> Callable[[str], str]:
    def choice(text: str) -> str:
        for known in choices:
            if known.lower() == text.lower():
                return known
        raise ValueError(f"expected one of {', '.join(choices)}")

    choice.__name__ = "|".join(choices)
    return choice


def _triton(default: Any, parse: Callable[[str], Any], help: str, **extra: Any) -> Any:
    """A flag of tritonserver's. With a tuple as its default, it may be repeated."""
    metadata = {"parse": parse, "help": help, **extra}
    return field(default=default, repr=not extra.get("secret"), metadata=metadata)


def _ours(default: Any, parse: Callable[[str], Any], help: str, **extra: Any) -> Any:
    """A flag of our own, which is also read from CLEARSPAN_NAME."""
    return _triton(default, parse, help, ours=True, **extra)


@dataclass(frozen=True, slots=True)
class Settings:
    model_repository: tuple[Path, ...] = _triton(
        (), Path, "A folder of models. May be repeated.", alias="--model-store"
    )
    model_control_mode: str = _triton(
        "none", one_of("none", "explicit", "poll"), "How models are loaded and unloaded."
    )
    load_model: tuple[str, ...] = _triton((), str, "A model to load in explicit mode, or *.")
    repository_poll_secs: int = _triton(15, count, "Time between scans in poll mode.")
    model_config_name: str = _triton("", str, "Prefer configs/NAME.pbtxt to config.pbtxt.")
    model_load_thread_count: int = _triton(4, positive, "How many models load at once.")
    model_load_retry_count: int = _triton(0, count, "How often a failed load is tried again.")
    disable_auto_complete_config: bool = _triton(
        False, boolean, "Take configs as they are written.", alias="--strict-model-config"
    )
    exit_on_error: bool = _triton(True, boolean, "Exit if a model fails to load at the start.")
    strict_readiness: bool = _triton(True, boolean, "Be ready only while every model is.")
    exit_timeout_secs: int = _triton(30, count, "How long requests get to finish at shutdown.")
    id: str = _triton("clearspan", str, "The server's name in its metadata.")

    allow_http: bool = _triton(True, boolean, "Serve HTTP, which includes the debug API.")
    http_address: str = _triton("0.0.0.0", str, "The address to serve HTTP on.")
    http_port: int = _triton(8000, port, "The port to serve HTTP on.")
    reuse_http_port: bool = _triton(False, boolean, "Share the HTTP port with other servers.")
    http_header_forward_pattern: re.Pattern[str] | None = _triton(
        None, regex, "HTTP headers that become request parameters."
    )
    http_restricted_api: tuple[Restriction, ...] = _triton(
        (), restriction, "API,API:HEADER=VALUE makes those APIs need that header.", secret=True
    )
    allow_grpc: bool = _triton(True, boolean, "Serve gRPC.")
    grpc_address: str = _triton("0.0.0.0", str, "The address to serve gRPC on.")
    grpc_port: int = _triton(8001, port, "The port to serve gRPC on.")
    reuse_grpc_port: bool = _triton(False, boolean, "Share the gRPC port with other servers.")
    grpc_header_forward_pattern: re.Pattern[str] | None = _triton(
        None, regex, "gRPC metadata that becomes request parameters."
    )
    grpc_restricted_protocol: tuple[Restriction, ...] = _triton(
        (), restriction, "The same, with the metadata triton-grpc-protocol-HEADER.", secret=True
    )
    grpc_use_ssl: bool = _triton(False, boolean, "Serve gRPC over TLS.")
    grpc_use_ssl_mutual: bool = _triton(False, boolean, "Also require a client certificate.")
    grpc_server_cert: Path | None = _triton(None, Path, "The server's certificate chain, as PEM.")
    grpc_server_key: Path | None = _triton(None, Path, "Its private key, as PEM.")
    grpc_root_cert: Path | None = _triton(None, Path, "The CA that signs clients' certificates.")
    grpc_infer_response_compression_level: str = _triton(
        "none", one_of("none", "low", "medium", "high"), "Compress gRPC responses."
    )
    grpc_keepalive_time: int | None = _triton(None, count, "Milliseconds between pings.")
    grpc_keepalive_timeout: int | None = _triton(None, count, "Milliseconds to wait for a pong.")
    grpc_keepalive_permit_without_calls: bool | None = _triton(
        None, boolean, "Allow pings on idle connections."
    )
    grpc_http2_max_pings_without_data: int | None = _triton(None, count, "Pings with no data.")
    grpc_http2_min_recv_ping_interval_without_data: int | None = _triton(
        None, count, "The least milliseconds between a client's pings."
    )
    grpc_http2_max_ping_strikes: int | None = _triton(None, count, "Bad pings before closing.")
    grpc_max_connection_age: int | None = _triton(None, count, "A connection's milliseconds.")
    grpc_max_connection_age_grace: int | None = _triton(
        None, count, "Milliseconds for its calls to finish after that."
    )

    allow_metrics: bool = _triton(True, boolean, "Serve Prometheus metrics.")
    allow_cpu_metrics: bool = _triton(True, boolean, "Include the nv_cpu_* metrics.")
    allow_gpu_metrics: bool = _triton(True, boolean, "Include the nv_gpu_* metrics.")
    metrics_address: str = _triton("", str, "The address for metrics. Default: the HTTP one.")
    metrics_port: int = _triton(8002, port, "The port to serve metrics on.")
    metrics_config: tuple[str, ...] = _triton((), str, "SETTING=VALUE, as summary_latencies=true.")
    cache_config: tuple[str, ...] = _triton(
        (), str, "local,size=BYTES or redis,host=HOST turns the cache on.", secret=True
    )
    backend_config: tuple[str, ...] = _triton((), str, "Accepted with a warning.")
    trace_config: tuple[str, ...] = _triton((), str, "mode=opentelemetry exports traces.")
    log_verbose: int = _triton(0, count, "Above 0, also log debug lines.")
    log_info: bool = _triton(True, boolean, "Log info lines.")
    log_warning: bool = _triton(True, boolean, "Log warnings.")
    log_error: bool = _triton(True, boolean, "Log errors.")
    log_file: Path | None = _triton(None, Path, "Append the log to this file, not to stderr.")
    log_format: str = _triton("default", one_of("default", "ISO8601"), "Both give ISO 8601 times.")

    state_dir: Path = _ours(Path(".clearspan"), Path, "Where traces are kept.")
    max_store_bytes: int = _ours(512 << 20, size, "The size of the trace store.")
    capture: str = _ours(
        "none", one_of("none", "failures", "all"), "Whose input tensors are kept, for `replay`."
    )
    max_capture_bytes: int = _ours(256 << 20, size, "The size of all captures together.")
    redis_url: str = _ours(
        "", redis_url, "A Redis that holds the traces of all replicas.", secret=True
    )
    debug_token: str = _ours(
        "", str, "The debug API's token. Default: one made for this user.", secret=True
    )
    api_key: str = _ours(
        "", key, "Clients must send `Authorization: Bearer KEY`.", secret=True, guard=True
    )
    api_key_file: Path | None = _ours(None, Path, "A file of such keys, one a line.", guard=True)
    redact: bool = _ours(
        False,
        boolean,
        "Mask values in the exception messages and logs that are kept or exported.",
        guard=True,
    )
    error_text: str = _ours(
        "full", one_of("full", "plain"), "With plain, clients get a model's own error verbatim."
    )
    http_use_ssl: bool = _ours(False, boolean, "Serve HTTP over TLS.")
    http_use_ssl_mutual: bool = _ours(False, boolean, "Also require a client certificate.")
    http_server_cert: Path | None = _ours(None, Path, "The server's certificate chain, as PEM.")
    http_server_key: Path | None = _ours(None, Path, "Its private key, as PEM.")
    http_root_cert: Path | None = _ours(None, Path, "The CA that signs clients' certificates.")
    allow_client_shm: bool = _ours(True, boolean, "Let clients register shared memory.")
    stall_secs: float = _ours(
        _DEFAULT_LIMITS.stall_secs, seconds, "Warn of a model that makes no progress this long."
    )
    abandon_secs: float = _ours(
        15.0, seconds, "Replace a worker that is stuck this long on requests that were given up."
    )
    require_gpu: bool = _ours(False, boolean, "Refuse to run KIND_GPU models on the CPU.")
    max_request_bytes: int = _ours(
        1 << 30, size, "The largest HTTP body or gRPC message.", alias="--http-max-input-size"
    )
    max_decompressed_bytes: int = _ours(128 << 20, size, "The most that an HTTP body unpacks to.")
    max_inflight_bytes: int = _ours(2 << 30, size, "The bytes of all open requests together.")
    max_model_inflight_bytes: int = _ours(256 << 20, size, "The same, for each model.")
    max_header_bytes: int = _ours(64 << 10, size, "The size of HTTP headers or gRPC metadata.")
    max_json_depth: int = _ours(64, depth, "How deep a JSON body may nest.")
    max_request_tensors: int = _ours(4096, positive, "The inputs, or outputs, of one request.")
    max_tensor_elements: int = _ours(2**32, positive, "The product of an input's shape.")
    max_connections: int = _ours(10_000, positive, "The open connections on each port.")
    half_sent_secs: float = _ours(
        60.0, seconds, "Drop a request that stops arriving, or an answer that is not read."
    )
    max_call_depth: int = _ours(32, depth, "How deep models' calls to models may nest.")
    max_call_fanout: int = _ours(
        10_000, positive, "The calls to models that a worker may have open for one request."
    )
    max_response_bytes: int = _ours(
        _DEFAULT_LIMITS.max_response_bytes, size, "The largest single response."
    )
    max_runaway_bytes: int = _ours(
        _DEFAULT_LIMITS.max_runaway_bytes, size, "The limit for a tensor that keeps doubling."
    )
    max_stream_buffer_bytes: int = _ours(
        _DEFAULT_LIMITS.max_stream_buffer_bytes,
        size,
        "How far a reader may fall behind a model that cannot wait for it.",
    )

    @property
    def connection_limits(self) -> ConnectionLimits:
        return ConnectionLimits(
            self.max_connections, self.half_sent_secs, self.max_header_bytes, self.max_request_bytes
        )

    @property
    def worker_limits(self) -> Limits:
        return Limits(**{name: getattr(self, name) for name in Limits.__struct_fields__})


def secret_variables() -> list[str]:
    """The environment variables that no model should inherit."""
    return [f"CLEARSPAN_{f.name.upper()}" for f in fields(Settings) if f.metadata.get("secret")]


def pairs(entries: tuple[str, ...]) -> dict[str, str]:
    """Flags such as `--cache-config local,size=1`, as {"local,size": "1"}. The last one wins."""
    return {name.strip(): value for name, _, value in (entry.partition("=") for entry in entries)}
