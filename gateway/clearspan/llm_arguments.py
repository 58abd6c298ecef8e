"""Reads the text of --llm and --llm-arg, and as much of vLLM's command line as the gateway needs.

vLLM's own parser reads the rest, in the worker, since only it knows each flag's type.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile

_KEY = re.compile(r"(?:--)?([A-Za-z][\w-]*)((?:\.[\w-]+)*\+?)", re.ASCII)


def name_or_folder(text: str) -> str:
    if not (text.strip() and text.isprintable()):
        raise ValueError("give a Hugging Face model's name, or a folder of weights")
    return text


def llm_argument(text: str) -> str:
    """Turn KEY=VALUE, or a KEY alone, into a word of vLLM's command line."""
    key, equals, value = text.partition("=")
    if not (match := _KEY.fullmatch(key)):
        raise ValueError("write it as KEY=VALUE, such as max_model_len=4096")
    return f"{as_option(match[1])}{match[2]}{equals}{value}"


llm_argument.__name__ = "key=value"  # `serve --help` shows a flag's parser by its name.


def as_option(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def split_llm_arguments(text: str) -> list[str]:
    """Split a list of KEY=VALUE at its commas, but not at those inside a JSON value."""
    items = []
    while text:
        searched_from = 0
        if opening := re.match(r"[^,=]*=(?=[\[{])", text):
            try:
                searched_from = json.JSONDecoder().raw_decode(text, opening.end())[1]
            except (ValueError, RecursionError):
                raise ValueError(f"the value of `{opening[0][:-1].strip()}` is not JSON") from None
        tail, _, rest = text[searched_from:].partition(",")
        items.append(text[:searched_from] + tail)
        text = rest
    return items


def take_list(words: Sequence[str], option: str) -> tuple[list[str], list[str]]:
    """Take a flag that has a list of values out of vLLM's command line.

    Returns the values and the other words. As in vLLM, the last of repeated flags wins.
    """
    values: list[str] = []
    others: list[str] = []
    position = 0
    while position < len(words):
        key, equals, value = words[position].partition("=")
        position += 1
        if key.replace("_", "-") != option:
            others.append(words[position - 1])
            continue
        if equals:
            values = _listed(value)
        else:
            values = list(takewhile(lambda word: not word.startswith("-"), words[position:]))
            position += len(values)
        if not (values and all(value and value.isprintable() for value in values)):
            raise ValueError(f"{option} needs one or more values, of printable text")
    return values, others


def _listed(text: str) -> list[str]:
    """Read the value of KEY=VALUE, which is one item or a JSON list of them."""
    with suppress(ValueError, RecursionError):
        if isinstance(items := json.loads(text), list):
            return [item if isinstance(item, str) else json.dumps(item) for item in items]
    return [text]
