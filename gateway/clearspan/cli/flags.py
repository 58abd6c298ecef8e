"""Reads the flags of `clearspan serve`, which are tritonserver's and a few of our own."""

import argparse
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from clearspan_engines.checks.model_json import LISTENER_KEYS
from clearspan_engines.findings.finding import Finding, near_match

from ..parse_values import boolean, size
from ..repository.object_storage.urls import parse_url
from ..settings import FLAGS, Flag, Settings
from .ignored_flags import IGNORED, flag_warnings

_TLS_FILES = ("server_cert", "server_key", "root_cert")


def read_flags(
    arguments: Sequence[str], environment: Mapping[str, str]
) -> tuple[Settings, list[Finding]]:
    """Return the settings, and a warning for each flag that has no effect.

    The command line wins over the environment. A bad flag ends the process with status 2.
    """
    parser = _parser()
    own, for_vllm = _split_at_dashes(arguments)
    given, unknown = parser.parse_known_args(own)
    if unknown:
        typed = unknown[0].partition("=")[0]
        has_llm = "llm" in given or bool(environment.get("CLEARSPAN_LLM"))
        hint = "; the flags of `vllm serve` go after `--`" if has_llm else ""
        if meant := near_match(typed, parser._option_string_actions):
            hint += f"; {'or ' if hint else ''}did you mean {meant}?"
        if has_llm and (ours := LISTENER_KEYS.get(typed.lstrip("-").replace("-", "_"))):
            hint = f"; use {ours}"
        elif not (has_llm or typed.startswith("-") or "model_repository" in given):
            hint = "; a language model goes after --llm, and a repository after --model-repository"
        parser.error(f"unknown argument {typed!r}{hint}")
    values = vars(given)
    ignored = {option: values.pop(option) for option in IGNORED if option in values}
    for flag in FLAGS:
        text = environment.get(flag.variable) if flag.is_own and flag.name not in values else None
        if text is not None and (text or flag.reject_empty):
            try:
                values[flag.name] = _parse_variable(flag, text)
            except (ValueError, argparse.ArgumentTypeError) as error:
                parser.error(f"{flag.variable}: {error}")
    values |= {name: tuple(value) for name, value in values.items() if isinstance(value, list)}
    if for_vllm:
        values["llm_arg"] = (*values.get("llm_arg", ()), *for_vllm)
    if values.get("reload"):  # A model that is broken at the start can be fixed while it waits.
        values.setdefault("exit_on_error", False)
    settings = Settings(**values)
    if problem := (
        _llm_contradiction(settings, for_vllm)
        or _contradiction(settings)
        or _on_demand_contradiction(settings, values)
        or _access_contradiction(settings, values)
        or _console_contradiction(settings, values)
    ):
        parser.error(problem)
    return settings, flag_warnings(ignored, settings)


def _split_at_dashes(arguments: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """Return our own arguments, and those after `--`, which are vLLM's."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    return arguments[:end], arguments[end + 1 :]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="clearspan serve",
        usage="%(prog)s --model-repository DIR [flags]\n"
        "       %(prog)s --llm NAME_OR_FOLDER [flags] [-- flags of `vllm serve`]",
        description="Serve a Triton model repository, or a language model on vLLM. Takes "
        "tritonserver's flags; those that have no meaning here give a warning.",
        argument_default=argparse.SUPPRESS,
    )
    groups = {
        False: parser.add_argument_group("as in tritonserver"),
        True: parser.add_argument_group("clearspan's own, also read from CLEARSPAN_FLAG_NAME"),
    }
    for flag in FLAGS:
        options: dict[str, Any] = {"nargs": "?", "const": True} if flag.parse is boolean else {}
        if isinstance(flag.default, tuple):
            options["action"] = "append"
        groups[flag.is_own].add_argument(
            *filter(None, (flag.option, flag.alias)),
            dest=flag.name,
            type=partial(_parse_argument, flag),
            metavar=value_name(flag),
            # argparse takes the help as a format string.
            help=(
                help_text(flag) + (f" Default: {text}." if (text := default_text(flag)) else "")
            ).replace("%", "%%"),
            **options,
        )
    for option in IGNORED:
        parser.add_argument(option, dest=option, nargs="?", const="true", help=argparse.SUPPRESS)
    return parser


def _parse_argument(flag: Flag, text: str) -> Any:
    """Parse a flag's value. argparse would replace a ValueError's message with its own."""
    try:
        return flag.parse(text)
    except ValueError as error:
        message = str(error) if flag.secret else f"{text!r}: {error}"
        raise argparse.ArgumentTypeError(message) from None


def _parse_variable(flag: Flag, text: str) -> Any:
    """Parse an environment variable. For a repeatable flag, it is a comma-separated list."""
    if isinstance(flag.default, tuple):
        items = filter(None, map(str.strip, flag.split(text)))
        return tuple(_parse_argument(flag, item) for item in items)
    return flag.parse(text)


def value_name(flag: Flag) -> str:
    """Return what stands for a flag's value in the help, such as PORT or none|failures|all."""
    name = flag.parse.__name__
    return name if "|" in name else name.upper()


def help_text(flag: Flag) -> str:
    return flag.help + (" May be repeated." if isinstance(flag.default, tuple) else "")


def default_text(flag: Flag) -> str:
    """Return a flag's default as it would be typed, or "" if it has none."""
    default = flag.default
    if default in (None, "", ()):
        return ""
    if flag.parse is size:
        return f"{default >> 20}MiB" if default >> 20 else f"{default >> 10}KiB"
    return str(default).lower() if flag.parse is boolean else str(default)


def _contradiction(settings: Settings) -> str:
    """Say why these settings cannot be served, or return "" if they can."""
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
