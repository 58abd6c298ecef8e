"""Reads the flags of `clearspan serve`, which are tritonserver's and a few of our own."""

import argparse
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from clearspan_engines.findings.finding import Finding, near_match

from ..settings import Settings, boolean, size
from .ignored_flags import IGNORED, flag_warnings

_TLS_FILES = ("server_cert", "server_key", "root_cert")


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
    ignored = {flag: values.pop(flag) for flag in IGNORED if flag in values}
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
    return settings, flag_warnings(ignored, settings)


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
    for flag in IGNORED:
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
