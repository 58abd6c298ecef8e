"""Reads the flags of `vllm serve` that `clearspan serve --llm` passes on.

They arrive in model.json, as a list of words. vLLM's own parser turns them into further keys of
that file, so each flag means just what it does under `vllm serve`.
"""

import json
import re
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from msgspec.structs import replace

from ..sdk import Fault, Finding, Reporter, clip, near_match
from ..sdk.codes import CONFIG_INVALID
from ..sdk.llm import as_flag

_HELP = "`vllm serve --help=all` lists its flags"
_UNKNOWN = re.compile(r"unrecognized arguments: (?:.*? )??(--?[A-Za-z][^\s=]*)")
# The gateway takes these from the command line itself, to route requests while the model loads.
_NAMING_KEYS = ("served_model_name", "lora_modules")
# Each pattern matches a way in which messages speak of model.json, and is applied in this order.
_REWORDINGS = (
    (r"^model\.json of model", "the command line of model"),
    (r'`"(\w+)": true`', r"`\1`"),
    (r'`"(\w+)": "?([\w.]+)"?`', r"`\1 \2`"),
    (r"`model`", "`--llm`"),
    (r"is a key of the model's model\.json.*", "goes after `--`"),
    (r"(in|to) multi_lora\.json", r"\1 `--lora-modules`"),
    (r"^in model\.json, |(?<=`) in model\.json", ""),
    (r"\bin (the model's )?model\.json", "among vLLM's flags"),
    (r"(the model's )?model\.json", "vLLM's flags"),
)
_GENERATED_FILE = re.compile(r"(model|multi_lora)\.json")
_KEY = re.compile(r"(?<!model )(?<!adapter )(?<!parser )`([a-z]\w*)( [\w.]+)?`")


class _RefusedError(Exception):
    """The command line cannot be used. The arguments are the problem and the hint."""


def parse_command_line(
    parser: ArgumentParser, words: Sequence[str], reporter: Reporter
) -> dict[str, Any]:
    """Return the value of each flag that `words` gives, under its key. Raises Fault."""
    try:
        return _parse(parser, words)
    except _RefusedError as error:
        problem, hint = error.args
        message = f"model `{reporter.model}` failed to load: {clip(problem, 1500)}"
        raise Fault(reporter.finding(CONFIG_INVALID, message, hint, where="--llm")) from None


def in_terms_of_flags(finding: Finding, keys: Collection[str]) -> Finding:
    """Reword a finding for someone who gave flags, and never saw a model.json.

    `keys` are the arguments that vLLM takes, each of which is then spelled as its flag.
    """

    def reword(text: str) -> str:
        for pattern, replacement in _REWORDINGS:
            text = re.sub(pattern, replacement, text)
        return _KEY.sub(lambda m: f"`{_option(m[1])}{m[2] or ''}`" if m[1] in keys else m[0], text)

    # Any other message may be about a request, whose options can share a name with a flag.
    if finding.message.startswith("model.json of"):
        finding = replace(finding, message=reword(finding.message))
    if _GENERATED_FILE.search(str(finding.context.get("where", ""))):
        return replace(finding.with_context(where="--llm"), hint=reword(finding.hint), source="")
    if _GENERATED_FILE.search(finding.hint):
        return replace(finding, hint=reword(finding.hint))
    return finding


def _parse(parser: ArgumentParser, words: Sequence[str]) -> dict[str, Any]:
    options = parser._option_string_actions

    def refuse(message: str) -> NoReturn:
        # Only the flag's name is repeated, since the value of a misspelled one may be a secret.
        if unknown := _UNKNOWN.match(message):
            meant = near_match(unknown[1], [name for name in options if name.startswith("--")])
            hint = f"did you mean `{meant}`?" if meant else _HELP
            raise _RefusedError(f"this vLLM has no flag `{unknown[1]}`", hint)
        raise _RefusedError(f"vLLM refuses its flags: {message}", _HELP)

    parser.error = refuse  # type: ignore[method-assign]
    for action in parser._actions:  # The result then holds only what was given.
        action.default = SUPPRESS
    words = [part for word in words for part in _spell_out(parser, word)]
    try:
        values = vars(parser.parse_args(words))
    except IndexError:  # vLLM looks past the end for the value of a flag such as `--a.b`.
        refuse(f"`{words[-1]}` needs a value")
    except _RefusedError:
        raise
    except Exception as error:  # vLLM does not check the file of --config before it uses it.
        refuse(f"`--config`: {error}" if "--config" in words else str(error))
    if "--config" in words:
        values.pop("model", None)  # As in vLLM, the command line's model wins over the file's.
    if stray := values.get("model_tag") or values.get("model"):
        raise _RefusedError(
            f"vLLM's flags name a second model, `{stray}`",
            "the model goes after --llm, and a switch such as `--enforce-eager` takes no value",
        )
    for key in values.keys() & _NAMING_KEYS:
        raise _RefusedError(
            f"`{_option(key)}` is abbreviated, or is in the file of `--config`",
            "write it in full after `--`, where clearspan reads it too",
        )
    return values


def _spell_out(parser: ArgumentParser, word: str) -> Iterator[str]:
    """Rewrite the forms of --llm-arg that vLLM lacks: `--switch=false` and `--list=[...]`."""
    option, equals, value = word.partition("=")
    options = parser._option_string_actions
    action = options.get(option) if equals else None
    if action is None:
        yield word
    elif action.nargs in (0, "?") and isinstance(is_on := as_flag(value), bool):
        negation = f"--no-{option.removeprefix('--')}"
        if is_on or negation in options:
            yield option if is_on else negation
    elif action.nargs in ("+", "*") and (items := _json_list(value)):
        yield from (option, *items)
    elif option == "--config":  # vLLM reads the file only if its name is a word of its own.
        yield from (option, value)
    else:
        yield word


def _json_list(text: str) -> list[str]:
    with suppress(ValueError):
        if isinstance(items := json.loads(text), list):
            return [item if isinstance(item, str) else json.dumps(item) for item in items]
    return []


def _option(key: str) -> str:
    return f"--{key.replace('_', '-')}"
