"""Hints for a file that a Python model's own code cannot find.

The path may have come from a request, so a hint never quotes it. It names only what is in the
model's folder, and lists a folder only during the load, before any client's files can be there.
"""

import os
import re
import traceback
from pathlib import Path

from ..findings.nearby import describe_folder, find_file
from ..protocol.frames import Load

# Many libraries report a missing file with an exception of their own, and no `filename`.
_SAYS_MISSING = re.compile(r"no such file|does(?: not|n't) exist|not found", re.IGNORECASE)
_FILE_NAME = re.compile(r"(?<![\w./~-])[\w./~-]*\w\.[A-Za-z]\w*")
_MAX_CANDIDATES = 3
_RELATIVE = "a relative path starts at the server's working directory, not at the model's folder"


def file_hint(error: BaseException, text: str, load: Load, *, is_loading: bool) -> str | None:
    """Return the hint for an exception about a missing file, or None if it is not one."""
    is_certain = isinstance(error, FileNotFoundError)
    if is_certain and _was_starting_a_program(error):
        return "install that program where the server runs, and have its folder in PATH"
    if not (is_certain or (is_loading and _SAYS_MISSING.search(text))):
        return None
    paths = _missing_paths(error, text)
    for path in paths:
        if found := find_file(Path(load.directory), (path.name,), load.version):
            lead = "" if path.is_absolute() else f"{_RELATIVE}; "
            return f"{lead}there is {load.label}/{found}: open it as `{_expression(found, load)}`"
    if not is_certain:
        return None
    return _absent_hint(paths[0] if paths else None, load, is_loading=is_loading)


def _absent_hint(path: Path | None, load: Load, *, is_loading: bool) -> str:
    root = Path(load.directory)
    folder = root / load.version
    if path is not None and path.is_relative_to(root) and path != root:
        hint, folder = "add the file, or correct its name", path.parent
    elif path is not None and path.parts[:1] == ("~",):
        return "nothing expands `~` here: pass the path through `os.path.expanduser`"
    else:
        lead = _RELATIVE
        if path is None or path.is_absolute():
            lead = "the path must exist where the server runs, so mount it into a container"
        hint = f"{lead}; for a file beside model.py, start from `pb_utils.get_model_dir()`"
    return f"{hint}; {describe_folder(root, folder, load.label)}" if is_loading else hint


def _missing_paths(error: BaseException, text: str) -> list[Path]:
    filename = getattr(error, "filename", None)
    if isinstance(filename, (str, bytes, os.PathLike)):
        names = [os.fsdecode(filename)]
    else:
        names = _FILE_NAME.findall(text)[:_MAX_CANDIDATES]
    # Path.exists would raise for a name that is too long.
    return [Path(os.path.normpath(n)) for n in names if n and not os.path.exists(n)]  # noqa: PTH110


def _expression(found: str, load: Load) -> str:
    """Write the code that gives the path of a file in the model's folder."""
    relative = os.path.relpath(found, load.version)
    return f'os.path.join(pb_utils.get_model_dir(), "{relative}")'


def _was_starting_a_program(error: BaseException) -> bool:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not frames or frames[-1].f_code.co_name != "_execute_child":
        return False
    # `subprocess` raises the same exception for a working directory that is missing.
    filename = getattr(error, "filename", None)
    return filename != frames[-1].f_locals.get("cwd") and "/" not in str(filename)
