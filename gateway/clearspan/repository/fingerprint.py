"""Tells whether a model's files have changed, and names the code that served a request."""

import os
from collections.abc import Iterator
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path

from .model_source import ModelSource

# A large file is hashed by its size and some samples, since reading it all would slow a load.
_SAMPLES = 16
_SAMPLE_BYTES = 64 << 10

# A stamp holds the name, size, modification time and inode of each file.
Stamp = frozenset[tuple[str, int, int, int]]


def stamp(directory: Path, version: int | None = None) -> Stamp:
    """Return a value that changes when a file is written, touched, added or removed.

    If `version` is given, the folders of other versions are left out.
    """
    return frozenset(
        (name, status.st_size, status.st_mtime_ns, status.st_ino)
        for name, status in model_files(directory, version)
    )


def digest(source: ModelSource, version: int) -> str:
    """Hash a version's config and files. The result is the same on any machine."""
    hasher = blake2b(source.config.SerializeToString(deterministic=True), digest_size=6)
    for name, status in sorted(model_files(source.directory, version)):
        if name.endswith(".pbtxt"):
            continue
        hasher.update(os.fsencode(f"{name.removeprefix(f'{version}/')}:{status.st_size}:"))
        if (source.directory / name).is_file():
            stride = max(_SAMPLE_BYTES, status.st_size // _SAMPLES)
            with suppress(OSError), (source.directory / name).open("rb") as file:
                for start in range(0, status.st_size, stride):
                    file.seek(start)
                    hasher.update(file.read(_SAMPLE_BYTES))
    return hasher.hexdigest()


def model_files(
    directory: Path, version: int | None = None
) -> Iterator[tuple[str, os.stat_result]]:
    """Yield each file's relative path and status, without hidden files and environments."""
    seen: set[str] = set()
    for folder, subfolders, names in os.walk(directory, followlinks=True):
        real = os.path.realpath(folder)
        # A link may lead in a circle, and an environment has too many files to read at each poll.
        if real in seen or "pyvenv.cfg" in names or "conda-meta" in subfolders:
            subfolders.clear()
            continue
        seen.add(real)
        is_top = folder == str(directory)
        subfolders[:] = [
            name
            for name in sorted(subfolders)
            if not name.startswith((".", "__pycache__"))
            and not (is_top and version is not None and name.isdigit() and name != str(version))
        ]
        for name in names:
            path = Path(folder, name)
            if not name.startswith(".") or name in (".keep", ".gitkeep"):
                with suppress(OSError):
                    yield path.relative_to(directory).as_posix(), path.stat()
