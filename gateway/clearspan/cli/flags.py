"""Reads the flags of `clearspan serve`, which are tritonserver's and a few of our own."""

import argparse
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from clearspan_engines.contract.catalogue.workers import FLAG_IGNORED
from clearspan_engines.contract.findings import Finding, near_match

from ..settings import Settings, boolean, pairs, size
from ..tracing.export.config import FLAG_KEYS

_NO_POOLS = "clearspan sizes its own threads and memory"
_NO_GPU = "each engine's library manages its own GPU memory"
_ALL_TRACED = "every request is recorded anyway; see `clearspan traces`"
_NO_CLOUD = "clearspan serves only the KServe v2 endpoints"
_IGNORED = {
    **dict.fromkeys(
        (
            "--http-thread-count",
            "--grpc-infer-thread-count",
            "--grpc-infer-allocation-pool-size",
            "--grpc-max-response-pool-size",
            "--buffer-manager-thread-count",
            "--pinned-memory-pool-byte-size",
            "--metrics-interval-ms",
            "--host-policy",
        ),
        _NO_POOLS,
    ),
    **dict.fromkeys(
        (
            "--cuda-memory-pool-byte-size",
            "--cuda-virtual-address-size",
            "--min-supported-compute-capability",
            "--model-load-gpu-limit",
            "--enable-peer-access",
        ),
        _NO_GPU,
    ),
    **dict.fromkeys(
        ("--trace-file", "--trace-level", "--trace-rate", "--trace-count", "--trace-log-frequency"),
        _ALL_TRACED,
    ),
    **dict.fromkeys(
        (
            "--allow-sagemaker",
            "--sagemaker-port",
            "--sagemaker-safe-port-range",
            "--sagemaker-thread-count",
            "--allow-vertex-ai",
            "--vertex-ai-port",
            "--vertex-ai-thread-count",
            "--vertex-ai-default-model",
        ),
        _NO_CLOUD,
    ),
    **dict.fromkeys(
        ("--backend-directory", "--cache-directory", "--repoagent-directory"),
        "clearspan loads no plug-ins; its engines and cache are built in",
    ),
    **dict.fromkeys(("--rate-limit", "--rate-limit-resource"), "there is no rate limiter"),
    "--model-namespacing": "model names must be unique across repositories",
    "--response-cache-byte-size": "use --cache-config local,size=BYTES",
}
_OFF = ("false", "0", "off", "no")
_TLS_FILES = ("server_cert", "server_key", "root_cert")
_METRICS_SETTINGS = ("counter_latencies", "summary_latencies", "summary_quantiles")


def read_flags(
    arguments: Sequence[str], environment: Mapping[str, str]
) -> tuple[Settings, list[Finding]]:
    """The settings, and a warning for each flag that has no effect. Exits 2 on a bad flag."""
    parser = _parser()
    given, unknown = parser.parse_known_args(arguments)
    if unknown:
        flag = unknown[0].partition("=")[0]
        meant = near_match(flag, parser._option_string_actions)
        parser.error(f"unknown argument {flag!r}" + (f"; did you mean {meant}?" if meant else ""))
    values = vars(given)
    ignored = {
        flag: why for flag, why in _IGNORED.items() if values.pop(flag, "no").lower() not in _OFF
    }
    for field in dataclasses.fields(Settings):
        variable = f"CLEARSPAN_{field.name.upper()}"
        # An empty key is a secret that failed to arrive, and must not mean that none is needed.
        is_set = environment.get(variable) or (
            field.metadata.get("guard") and variable in environment
        )
        if field.metadata.get("ours") and field.name not in values and is_set:
            try:
                values[field.name] = field.metadata["parse"](environment[variable])
            except ValueError as error:
                parser.error(f"{variable}: {error}")
    values |= {name: tuple(value) for name, value in values.items() if isinstance(value, list)}
    settings = Settings(**values)
    if problem := _contradiction(settings) or _access_contradiction(settings, values):
        parser.error(problem)
    ignored |= dict(_ignored_settings(settings))
    return settings, [
        FLAG_IGNORED(f"{flag} has no effect: {why}", "remove it to silence this", where=flag)
        for flag, why in ignored.items()
    ]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="clearspan serve",
        usage="%(prog)s --model-repository DIR [flags]",
        description="Serve a Triton model repository. Takes tritonserver's flags; those that have "
        "no meaning here give a warning.",
        argument_default=argparse.SUPPRESS,
    )
    groups = {
        False: parser.add_argument_group("as in tritonserver"),
        True: parser.add_argument_group("clearspan's own, also read from CLEARSPAN_FLAG_NAME"),
    }
    for field in dataclasses.fields(Settings):
        parse, default = field.metadata["parse"], field.default
        options: dict[str, Any] = {"nargs": "?", "const": True} if parse is boolean else {}
        if isinstance(default, tuple):
            options["action"] = "append"
        groups[field.metadata.get("ours", False)].add_argument(
            *filter(None, (f"--{field.name.replace('_', '-')}", field.metadata.get("alias"))),
            dest=field.name,
            type=_explaining(parse, field.metadata.get("secret", False)),
            metavar=parse.__name__ if "|" in parse.__name__ else parse.__name__.upper(),
            help=field.metadata["help"] + _default_text(default, parse),
            **options,
        )
    for flag in _IGNORED:
        parser.add_argument(flag, dest=flag, nargs="?", const="true", help=argparse.SUPPRESS)
    return parser


def _explaining(parse: Callable[[str], Any], secret: bool) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(
                str(error) if secret else f"{text!r}: {error}"
            ) from None

    return convert


def _default_text(default: Any, parse: Callable[[str], Any]) -> str:
    if default in (None, "", ()):
        return ""
    text = str(default)
    if parse is size:
        text = f"{default >> 20}MiB" if default >> 20 else f"{default >> 10}KiB"
    return f" Default: {text.lower() if parse is boolean else text}."


def _contradiction(settings: Settings) -> str:
    if not settings.model_repository:
        return "--model-repository is required; to try the bundled models, run `clearspan demo`"
    if remote := [
        path
        for path in settings.model_repository
        if path.parts[:1] in (("s3:",), ("gs:",), ("as:",))
    ]:
        return f"{remote[0].parts[0]}// repositories are not supported; copy or mount the folder"
    if settings.load_model and settings.model_control_mode != "explicit":
        return "--load-model needs --model-control-mode explicit"
    if not (settings.allow_http or settings.allow_grpc):
        return "--allow-http and --allow-grpc are both false, so nothing would be served"
    return ""


def _access_contradiction(settings: Settings, given: Mapping[str, Any]) -> str:
    for port in ("http", "grpc"):
        files = {name for name in _TLS_FILES if getattr(settings, f"{port}_{name}")}
        is_mutual = getattr(settings, f"{port}_use_ssl_mutual")
        if is_mutual or getattr(settings, f"{port}_use_ssl"):
            for name in _TLS_FILES[: 3 if is_mutual else 2]:
                if name not in files:
                    flag = f"--{port}-use-ssl{'-mutual' if is_mutual else ''}"
                    return f"{flag} needs --{port}-{name.replace('_', '-')}"
        elif files and f"{port}_use_ssl" not in given:
            return f"a certificate or key is given, but --{port}-use-ssl is not; say true or false"
    for flag, groups in (
        ("--http-restricted-api", settings.http_restricted_api),
        ("--grpc-restricted-protocol", settings.grpc_restricted_protocol),
    ):
        apis = [api for group in groups for api in set(group.apis)]
        if twice := [api for api in apis if apis.count(api) > 1]:
            return f"{flag} has `{twice[0]}` in more than one group"
    return ""


def _ignored_settings(settings: Settings) -> Iterator[tuple[str, str]]:
    """Flags of which only some settings are read. Values are left out: one may be a password."""
    for key in pairs(settings.metrics_config).keys() - set(_METRICS_SETTINGS):
        yield f"--metrics-config {key}", f"only {', '.join(_METRICS_SETTINGS)} are read"
    for key in pairs(settings.cache_config).keys() - {"local,size"}:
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
        for key in tracing.keys() - FLAG_KEYS:
            yield f"--trace-config {key}", f"only {', '.join(sorted(FLAG_KEYS))} are read"
