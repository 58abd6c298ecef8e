"""The commands to try after the tour, spelled so that they can be pasted."""

import os
import shlex
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from rich.text import Text

from ..settings import Settings
from . import scenarios
from .client import HOST


def suggestions(
    ids: Mapping[scenarios.Scenario, str], http_port: int | None, state_dir: Path, width: int
) -> Iterator[Text]:
    """Yield the lines to print. With no port, the commands read the stopped server's folder."""
    purposes = {
        "stats": "how each model is doing",
        f"trace {ids[scenarios.stream_joined_with_input]}": "a streaming ensemble, step by step",
        f"why {ids[scenarios.dead_task]}": "why the task died",
        f"why {ids[scenarios.doubling_stream]}": "where the stream began to double",
        "why --model search": "why the whole service is slow",
    }
    if http_port is None:
        source = f" --state-dir {shlex.quote(str(state_dir))}"
    else:
        source = "" if http_port == Settings().http_port else f" --url http://{HOST}:{http_port}"
        purposes[f"replay {ids[scenarios.empty_tensor]}"] = "send a failed request again"
    commands = {f"  {_program()} {words}{source}": purpose for words, purpose in purposes.items()}
    column = max(map(len, commands))
    side_by_side = column + len("  # ") + max(map(len, commands.values())) <= width
    for command, purpose in commands.items():
        remark = Text(f"  # {purpose}", "dim")
        if side_by_side:
            yield Text.assemble(command.ljust(column), remark)
        else:
            yield from (remark, Text(command))


def _program() -> str:
    """Return how to run clearspan. After `make demo`, the virtualenv is not on the user's PATH."""
    program = Path(sys.argv[0]).absolute()
    found = shutil.which("clearspan")
    if program.name != "clearspan" or (found and program.samefile(found)):
        return "clearspan"
    return shlex.quote(min(str(program), os.path.relpath(program), key=len))
