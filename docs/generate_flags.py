"""Writes docs/flags.md from the settings. Run it as `python docs/generate_flags.py`."""

import re
import textwrap
from itertools import groupby
from pathlib import Path

from clearspan.cli.flags import default_text, help_text, value_name
from clearspan.cli.ignored_flags import IGNORED
from clearspan.parse_values import APIS
from clearspan.settings import FLAGS, Flag

PAGE = Path(__file__).with_name("flags.md")
INTRODUCTION = f"""\
# Flags

These are all the flags of `clearspan serve`. Write each as `--flag value` or `--flag=value`.

A flag that is listed with an environment variable is clearspan's own, and the command line wins
over the variable. The others are tritonserver's. Its [remaining flags](#accepted-and-ignored) are
accepted and ignored.

| Value | What to write |
|---|---|
| `BOOLEAN` | `true`, `1`, `on` or `yes`; `false`, `0`, `off` or `no`. The flag alone means true. |
| `SIZE` | Bytes, as in `1048576`, `64MiB` or `2g`. All units are powers of 1024. |
| `SECONDS` | A number above 0, which may have a fraction. |
| `COUNT`, `POSITIVE`, `DEPTH` | A whole number: from 0, from 1, and from 1 to 500. |
| `PORT` | 0 to 65535. With 0, the server takes any free port. |
| `REGEX` | A regular expression. It ignores case unless it starts with `(?-i)`. |
| `RESTRICTION` | `API,API:NAME=VALUE`. The APIs are {", ".join(f"`{api}`" for api in APIS)}. |

This page is generated from `gateway/clearspan/settings.py` by `python docs/generate_flags.py`."""
IGNORED_INTRODUCTION = """\
These flags of tritonserver have no effect, so that its command line works unchanged. Each gives the
warning `flag_ignored`, unless its value is `false`, `0`, `off` or `no`."""


def page() -> str:
    blocks = [INTRODUCTION]
    for topic, flags in groupby(FLAGS, lambda flag: flag.topic):
        rows = ["| Flag | Default | Meaning |", "|---|---|---|", *map(_row, flags)]
        blocks += [f"## {topic}", "\n".join(rows)]
    blocks += ["## Accepted and ignored", IGNORED_INTRODUCTION]
    for reason, options in groupby(IGNORED, IGNORED.get):
        item = f"- {', '.join(f'`{option}`' for option in options)}: {reason}."
        blocks.append(textwrap.fill(item, 100, subsequent_indent="  ", break_on_hyphens=False))
    return "\n\n".join(blocks) + "\n"


def _row(flag: Flag) -> str:
    names = [f"`{flag.option} {value_name(flag)}`"]
    names += [f"or `{flag.alias}`"] if flag.alias else []
    names += [f"`{flag.variable}`"] if flag.is_own else []
    # A default that is not a value of the flag is given in words, at the end of its help.
    meaning, _, in_words = help_text(flag).partition(" Default: ")
    default = f"`{text}`" if (text := default_text(flag)) else in_words.removesuffix(".")
    meaning = re.sub(r"\S+=[^\s,.]+|\S*\*", r"`\g<0>`", meaning)
    cells = ("<br>".join(names), default, meaning)
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


if __name__ == "__main__":
    PAGE.write_text(page())
