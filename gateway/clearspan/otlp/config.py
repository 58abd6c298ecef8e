"""Reads the standard `OTEL_*` variables and Triton's `--trace-config`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import quote, urlsplit

from ..parse_values import count, one_of, positive
from .sampling import RatioSampler

T = TypeVar("T")

_OTLP = "OTEL_EXPORTER_OTLP_"
_VARIABLE_OF_FLAG = {
    "opentelemetry,url": f"{_OTLP}TRACES_ENDPOINT",
    "opentelemetry,bsp_max_queue_size": "OTEL_BSP_MAX_QUEUE_SIZE",
    "opentelemetry,bsp_schedule_delay": "OTEL_BSP_SCHEDULE_DELAY",
    "opentelemetry,bsp_max_export_batch_size": "OTEL_BSP_MAX_EXPORT_BATCH_SIZE",
}
_RESOURCE_FLAG = "opentelemetry,resource"
FLAG_KEYS = frozenset(("mode", "level", "rate", "count", _RESOURCE_FLAG, *_VARIABLE_OF_FLAG))
_SAMPLERS = [
    prefix + name
    for prefix in ("", "parentbased_")
    for name in ("always_on", "always_off", "traceidratio")
]


@dataclass(frozen=True)
class ExportConfig:
    """The export settings that the gateway acts on. The sender finds the rest in `variables`."""

    protocol: str
    sampler: RatioSampler
    max_queued: int
    delay_secs: float
    max_batch_spans: int
    timeout_secs: float
    url_scheme: str  # This is the scheme of our own HTTP port, for the `url.scheme` attribute.
    variables: dict[str, str]  # This becomes the sender's environment.
    ignored: tuple[str, ...] = ()  # Each entry says what is wrong with one variable.


def read_config(
    flags: Sequence[str], environment: Mapping[str, str], *, serves_https: bool = False
) -> ExportConfig | None:
    """Return the export settings, or None if export is off. A flag wins over a variable.

    A bad flag or endpoint raises ValueError, naming the cause. Any other bad variable gives way to
    its default, as OpenTelemetry's specification asks, since it may be meant for another SDK.
    """
    entries = [(key.strip(), value) for key, _, value in (flag.partition("=") for flag in flags)]
    mode = dict(entries).get("mode", "triton").lower()
    if mode not in ("triton", "opentelemetry"):
        raise ValueError("--trace-config mode: expected triton or opentelemetry")
    by_flag = mode == "opentelemetry"
    variables = dict(environment) | (_flag_variables(entries, environment) if by_flag else {})
    source = {variable: f"--trace-config {key}" for key, variable in _VARIABLE_OF_FLAG.items()}
    ignored: list[str] = []

    def read(parse: Callable[[str], T], default: str, *names: str) -> T:
        name = next((name for name in names if variables.get(name, "").strip()), "")
        try:
            return parse(variables[name].strip() if name else default)
        except ValueError as error:
            origin = name if variables[name] == environment.get(name) else source[name]
            if origin != name or name in endpoints:
                raise ValueError(f"{origin}: {error}") from None
            ignored.append(f"{name} is ignored, and {default} is used: {error}")
            del variables[name]
            return parse(default)

    endpoints = (f"{_OTLP}TRACES_ENDPOINT", f"{_OTLP}ENDPOINT")
    exporters = read(lambda text: text.lower().replace(" ", ""), "", "OTEL_TRACES_EXPORTER")
    is_wanted = (
        "otlp" in exporters.split(",") if exporters else by_flag or read(str, "", *endpoints)
    )
    if not is_wanted or read(str.lower, "", "OTEL_SDK_DISABLED") == "true":
        return None
    protocols = (f"{_OTLP}TRACES_PROTOCOL", f"{_OTLP}PROTOCOL")
    protocol = read(one_of("http/protobuf", "grpc"), "http/protobuf", *protocols)
    if protocol != "grpc":
        read(_http_url, "http://localhost:4318", *endpoints)
    # Triton's trace level is OFF until it is set.
    default_sampler = "always_off" if by_flag else "parentbased_always_on"
    sampler = read(one_of(*_SAMPLERS), default_sampler, "OTEL_TRACES_SAMPLER")
    share = float(sampler.endswith("always_on"))
    if sampler.endswith("traceidratio"):
        share = read(_share, "1", "OTEL_TRACES_SAMPLER_ARG")
    # The specification counts milliseconds, but Python's exporters read this variable as seconds.
    # So they are given the time as an argument, and do not see the variable.
    timeouts = (f"{_OTLP}TRACES_TIMEOUT", f"{_OTLP}TIMEOUT")
    timeout_ms = read(positive, "10000", *timeouts)
    variables = {name: value for name, value in variables.items() if name not in timeouts}
    return ExportConfig(
        protocol,
        RatioSampler(share, follows_parent=sampler.startswith("parentbased_")),
        read(positive, "2048", "OTEL_BSP_MAX_QUEUE_SIZE"),
        read(count, "1000", "OTEL_BSP_SCHEDULE_DELAY") / 1000,
        read(positive, "512", "OTEL_BSP_MAX_EXPORT_BATCH_SIZE"),
        timeout_ms / 1000,
        "https" if serves_https else "http",
        variables,
        tuple(ignored),
    )


def _flag_variables(
    entries: list[tuple[str, str]], environment: Mapping[str, str]
) -> dict[str, str]:
    """Translate `--trace-config` entries to the variables that mean the same."""
    variables = {_VARIABLE_OF_FLAG[key]: text for key, text in entries if key in _VARIABLE_OF_FLAG}
    if url := variables.get(f"{_OTLP}TRACES_ENDPOINT"):
        # Triton's URL is always for HTTP, and may leave the scheme out.
        variables[f"{_OTLP}TRACES_ENDPOINT"] = url if "://" in url else f"http://{url}"
        variables[f"{_OTLP}TRACES_PROTOCOL"] = "http/protobuf"
    resource = [environment.get("OTEL_RESOURCE_ATTRIBUTES", "")]
    for name, equals, value in (text.partition("=") for k, text in entries if k == _RESOURCE_FLAG):
        if not (name and equals):
            raise ValueError(f"--trace-config {_RESOURCE_FLAG}: expected KEY=VALUE")
        resource.append(f"{name}={quote(value)}")
        if name == "service.name":
            variables["OTEL_SERVICE_NAME"] = value
    return variables | {"OTEL_RESOURCE_ATTRIBUTES": ",".join(filter(None, resource))}


def _http_url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(
            f"expected a URL such as http://collector:4318; for gRPC, set {_OTLP}PROTOCOL=grpc"
        )
    return text


def _share(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise ValueError("expected a number from 0 to 1")
    return float(text)
