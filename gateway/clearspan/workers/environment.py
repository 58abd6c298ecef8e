"""Finds the Python that runs a model: ours, or the one that EXECUTION_ENV_PATH names."""

import asyncio
import os
import sys
import tarfile
import tempfile
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Interpreter:
    """A Python to start a worker with, and the environment variables that it needs."""

    python: str = sys.executable
    variables: dict[str, str] = field(default_factory=dict)


class Environments:
    """Unpacks each archive once, and removes them all when it is closed."""

    def __init__(self) -> None:
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._unpacked: dict[tuple[Path, int], Path] = {}
        self._lock = asyncio.Lock()

    async def interpreter(self, setting: str, model_directory: Path) -> Interpreter:
        """Find the Python for a value of EXECUTION_ENV_PATH. Raises ValueError with the reason."""
        if not setting:
            return Interpreter()
        path = Path(setting.replace("$$TRITON_MODEL_DIRECTORY", str(model_directory))).absolute()
        try:
            root = path if path.is_dir() else await self._unpack(path)
        except (OSError, EOFError, tarfile.TarError) as error:
            reason = getattr(error, "strerror", None) or error
            message = f"it is neither a folder nor a usable tar archive: {reason}"
            raise ValueError(message) from error
        for name in ("python", "python3"):
            if (python := root / "bin" / name).is_file():
                variables = {
                    "PATH": _prepend(root / "bin", "PATH"),
                    "LD_LIBRARY_PATH": _prepend(root / "lib", "LD_LIBRARY_PATH"),
                    "PYTHONNOUSERSITE": "1",
                }
                return Interpreter(str(python), variables)
        raise ValueError("it has no working bin/python")

    def close(self) -> None:
        if self._scratch is not None:
            self._scratch.cleanup()

    async def _unpack(self, archive: Path) -> Path:
        async with self._lock:
            key = (archive, archive.stat().st_mtime_ns)
            if key not in self._unpacked:
                if self._scratch is None:
                    self._scratch = tempfile.TemporaryDirectory(prefix="clearspan-env-")
                target = Path(tempfile.mkdtemp(dir=self._scratch.name))
                await asyncio.to_thread(_extract, archive, target)
                self._unpacked[key] = target
            return self._unpacked[key]


def _extract(archive: Path, target: Path) -> None:
    if not hasattr(tarfile, "data_filter"):
        raise tarfile.TarError("unpacking it safely needs Python 3.11.4 or later")
    with tarfile.open(archive) as tar:
        tar.extractall(target, filter="data")  # This refuses paths that leave the folder.


def _prepend(folder: Path, variable: str) -> str:
    return os.pathsep.join(filter(None, (str(folder), os.environ.get(variable))))
