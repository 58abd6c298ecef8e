"""Looks around a model's folder for a file that was not where it was expected.

Results are relative to that folder, and nothing outside it is read, because clients see hints.
"""

import os
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from itertools import islice
from pathlib import Path

from .finding import name_list
from .places import under_label

# A clone without Git LFS has a stub that begins like this in place of each large file.
LFS_POINTER = b"version https://git-lfs"
# A model's folder may hold a data set or a whole environment, so a search gives up after this many.
_MAX_VISITED = 2000
_MAX_LISTED = 8


def find_file(root: Path, names: Collection[str], version: str = "") -> str | None:
    """Return the shallowest path below `root` that ends in one of `names`.

    With a `version`, its folder is searched first, and those of other versions not at all, since
    their files are their own. Links to folders are not followed.
    """
    folders, budget = deque([root]), _MAX_VISITED
    while folders and budget:
        entries = _entries(folder := folders.popleft(), budget)
        budget -= len(entries)
        if version and folder == root:
            entries = [e for e in entries if e.name == version or not e.name.isdigit()]
        for entry in sorted(entries, key=lambda entry: (entry.name != version, entry.name)):
            if entry.name in names and os.path.exists(entry):  # noqa: PTH110 - it must not raise
                return str(Path(entry).relative_to(root))
            # An installed package may well have a `model.py` or a `config.json` of its own.
            if entry.name != "site-packages" and entry.is_dir(follow_symlinks=False):
                folders.append(Path(entry))
    return None


def visible_names(folder: Path) -> list[str]:
    """List a folder, without hidden files and Python's caches."""
    return sorted(entry.name for entry in _entries(folder, _MAX_VISITED))


def describe_folder(root: Path, folder: Path, label: str) -> str:
    """Say what `folder` holds, or else its nearest parent that exists. `label` names `root`."""
    while folder != root and not os.path.isdir(folder):  # noqa: PTH112 - it must not raise
        folder = folder.parent
    shown, names = under_label(label, folder.relative_to(root)), visible_names(folder)
    return f"{shown} holds {name_list(names, _MAX_LISTED)}" if names else f"{shown} is empty"


def _entries(folder: Path, limit: int) -> list[os.DirEntry[str]]:
    with suppress(OSError, ValueError), os.scandir(folder) as entries:
        found = islice(entries, limit)
        return [entry for entry in found if not entry.name.startswith((".", "__pycache__"))]
    return []
