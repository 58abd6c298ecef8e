"""Finds flags of `clearspan serve` that are valid one by one, but not together."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..repository.object_storage.urls import parse_url
from ..settings import Settings

_TLS_FILES = ("server_cert", "server_key", "root_cert")


def find_contradiction(
    settings: Settings, given: Mapping[str, Any], for_vllm: Sequence[str]
) -> str:
    """Say why these settings cannot be served, or return "" if they can.

    `given` has the settings that were not left to their defaults, and `for_vllm` the arguments
    after `--`.
    """
    return (
        _llm_contradiction(settings, for_vllm)
        or _serving_contradiction(settings)
        or _on_demand_contradiction(settings, given)
        or _access_contradiction(settings, given)
        or _console_contradiction(settings, given)
    )


def _serving_contradiction(settings: Settings) -> str:
    """Say what is wrong with the repositories, ports or log, or return "" if nothing is."""
    if not (settings.model_repository or settings.llm):
        return (
            "--model-repository is required, or --llm for one language model; "
            "to try the bundled models, run `clearspan demo`"
        )
    for url in settings.repository_urls:
        try:
            parse_url(url)
        except ValueError as error:
            return f"--model-repository: {error}"
    if settings.reload and settings.repository_urls:
        return "--reload watches local folders; to follow a URL, use --model-control-mode poll"
    if settings.load_model and not settings.loads_when_asked:
        return "--load-model needs --model-control-mode explicit or on-demand"
    if not (settings.allow_http or settings.allow_grpc):
        return "--allow-http and --allow-grpc are both false, so nothing would be served"
    if settings.access_log and not settings.log_info:
        return "--access-log writes info lines, which --log-info=false turns off"
    return ""


def _on_demand_contradiction(settings: Settings, given: Mapping[str, Any]) -> str:
    """Name a flag of on-demand mode that is given in another mode, or return "" if none is."""
    stray = [name for name in ("idle_unload_secs", "max_model_memory_bytes") if name in given]
    if stray and not settings.loads_on_demand:
        return f"--{stray[0].replace('_', '-')} needs --model-control-mode on-demand"
    return ""


def _llm_contradiction(settings: Settings, for_vllm: Sequence[str]) -> str:
    """Say what is wrong with the flags of --llm, or return "" if nothing is."""
    if for_vllm and not for_vllm[0].startswith("-"):
        return "only flags may follow `--`; the model's name or folder goes after --llm"
    if any(word.partition("=")[0] in ("-h", "--help") for word in for_vllm):
        return "`vllm serve --help=all` lists the flags that may follow `--`"
    if settings.llm:
        return ""
    if for_vllm:
        return "the flags after `--` are for vLLM, so they need --llm"
    stray = "--llm-arg" if settings.llm_arg else "--llm-env" if settings.llm_env else ""
    return f"{stray} needs --llm" if stray else ""


def _access_contradiction(settings: Settings, given: Mapping[str, Any]) -> str:
    """Say what is wrong with the TLS and restriction flags, or return "" if nothing is."""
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


def _console_contradiction(settings: Settings, given: Mapping[str, Any]) -> str:
    """Say why the console could not read from this server, or return "" if it could."""
    if not settings.ui:
        stray = [] if "ui" in given else [name for name in given if name.startswith("ui_")]
        return f"--{stray[0].replace('_', '-')} needs --ui" if stray else ""
    if not settings.allow_http:
        return "--ui reads the debug API, which --allow-http=false turns off"
    if settings.http_use_ssl_mutual:
        return (
            "--ui reads the debug API, and has no client certificate for --http-use-ssl-mutual; "
            "`clearspan ui --state-dir` reads the state folder instead"
        )
    if settings.reuse_http_port:
        return (
            "--ui would read from any of the servers that --reuse-http-port lets share the port; "
            "give them one --redis-url and one debug token, and run `clearspan ui`"
        )
    if settings.debug_token and not re.fullmatch(r"[!-~]([ -~]*[!-~])?", settings.debug_token):
        return "--ui needs a debug token of printable ASCII, with no space or newline at its ends"
    return ""
