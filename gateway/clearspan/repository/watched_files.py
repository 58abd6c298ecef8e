"""Which of a model's files --reload watches, and what it notes of each."""

import os
import re
import zlib
from contextlib import suppress
from pathlib import Path
from stat import S_ISREG
from time import time_ns
from typing import NamedTuple

from .fingerprint import model_files
from .layout import versions_on_disk

# These are logs, and what editors and merge tools leave beside a file. Vim probes with `4913`.
_SCRATCH_NAME = re.compile(
    r"4913|#.*#|.*(~|___jb_(tmp|old)___|\.(sw[a-px]|crswap|bak|orig|rej|pyc|log|tmp(\.[\d.]+)?))"
)
# A model never writes these. A name that ends in a slash is a folder.
_DEFINITION = re.compile(r"config\.pbtxt|configs/.*|\d+/model\.py|.*/")
# Some file systems keep times in steps of 2 s, within which only the contents show a second save.
_COARSE_CLOCK_NS = 3 * 10**9
_MAX_CHECKSUM_BYTES = 1 << 20


class FileState(NamedTuple):
    """What differs after a save. `changed_ns` is the ctime, which no tool can set back."""

    size: int = 0
    inode: int = 0
    modified_ns: int = 0
    changed_ns: int = 0
    checksum: int = 0


# This maps the path of each file, relative to its model's folder, to its state.
Snapshot = dict[str, FileState]


def take_snapshot(directories: list[Path], previous: Snapshot) -> Snapshot:
    """Note the files of a model, which has several folders only by mistake, or none once removed.

    Only files that changed a moment ago are read. The others keep their `previous` checksum.
    """
    if not directories:
        return {}
    directory, *duplicates = directories
    snapshot = {f"{name}/": FileState() for name in (*versions_on_disk(directory), *duplicates)}
    for name, status in model_files(directory):
        if not _SCRATCH_NAME.fullmatch(name.rpartition("/")[2]):
            snapshot[name] = _state_of(directory, name, status, previous.get(name, FileState()))
    if not any(map(is_definition, snapshot)):
        # It is no model yet. If it has this server's state or output, each load would change it.
        return {name: state for name, state in snapshot.items() if is_code(name)}
    return snapshot


def forget_code_changed_since(files: Snapshot, since_ns: int) -> Snapshot:
    """Blank the state of code that changed after a wall time, so that it counts as saved."""
    return {
        name: FileState() if is_code(name) and state.changed_ns > since_ns else state
        for name, state in files.items()
    }


def is_definition(name: str) -> bool:
    """Say whether this is a model's config, its main file, or the folder of a version."""
    return _DEFINITION.fullmatch(name) is not None


def is_code(name: str) -> bool:
    """Say whether this is a definition or a module. A vLLM model's `model.json` counts as one."""
    return name.endswith((".py", "/model.json")) or is_definition(name)


def _state_of(directory: Path, name: str, status: os.stat_result, previous: FileState) -> FileState:
    state = FileState(
        status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns, previous.checksum
    )
    is_recent = abs(time_ns() - status.st_ctime_ns) < _COARSE_CLOCK_NS
    if is_recent and S_ISREG(status.st_mode) and status.st_size <= _MAX_CHECKSUM_BYTES:
        with suppress(OSError):
            return state._replace(checksum=zlib.crc32((directory / name).read_bytes()))
    return state
