"""Reads the flags of `clearspan serve`, which are tritonserver's and a few of our own."""

import argparse
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from clearspan_engines.checks.model_json import LISTENER_KEYS
from clearspan_engines.findings.finding import Finding, near_match

from ..parse_values import boolean, size
from ..settings import FLAGS, Flag, Settings
from .contradictions import find_contradiction
from .ignored_flags import IGNORED, flag_warnings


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
    if problem := find_contradiction(settings, values, for_vllm):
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
