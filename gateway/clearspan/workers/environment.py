"""Finds the Python that runs a model: ours, or the one that EXECUTION_ENV_PATH names."""

import asyncio
import os
import re
import sys
import tarfile
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from clearspan_engines.findings.finding import name_list
from clearspan_engines.findings.nearby import find_file, visible_names

from .template import Template

_MODEL_DIRECTORY = "$$TRITON_MODEL_DIRECTORY"
_ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_WHAT_TO_NAME = "name a virtualenv's folder or a conda-pack archive, with numpy in it"


class UnusableEnvironmentError(ValueError):
    """EXECUTION_ENV_PATH leads to no Python. The text says why, and `hint` what to do."""

    def __init__(self, problem: str, hint: str) -> None:
        super().__init__(problem)
        self.hint = hint


@dataclass(frozen=True)
class Interpreter:
    """A Python to start a worker with, and the environment variables that it needs.

    If it has a `template`, the worker is forked from that, and has the template's variables.
    """

    python: str = sys.executable
    variables: dict[str, str] = field(default_factory=dict)
    template: Template | None = None


class Environments:
    """Unpacks each archive once, and removes them all when it is closed."""

    def __init__(self, template: Template | None = None) -> None:
        """`template` forks the workers that run under the server's own Python."""
        self._template = template
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._unpacked: dict[tuple[Path, int], Path] = {}
        self._lock = asyncio.Lock()

    async def interpreter(self, setting: str, model_directory: Path) -> Interpreter:
        """Find the Python for a value of EXECUTION_ENV_PATH. Raises UnusableEnvironmentError."""
        if not setting:
            return Interpreter(template=self._template)
        path = Path(setting.replace(_MODEL_DIRECTORY, str(model_directory))).absolute()
        if not os.path.exists(path):  # noqa: PTH110 - Path.exists raises on a forbidden path
            raise await asyncio.to_thread(_explain_absent, setting, model_directory)
        try:
            root = path if path.is_dir() else await self._unpack(path)
        except (OSError, EOFError, tarfile.TarError) as error:
            reason = getattr(error, "strerror", None) or error
            message = f"it is neither a folder nor a usable tar archive: {reason}"
            raise UnusableEnvironmentError(message, _unpacking_hint(path, error)) from error
        for name in ("python", "python3"):
            if (python := root / "bin" / name).is_file():
                variables = {
                    "PATH": _prepend(root / "bin", "PATH"),
                    "LD_LIBRARY_PATH": _prepend(root / "lib", "LD_LIBRARY_PATH"),
                    "PYTHONNOUSERSITE": "1",
                }
                return Interpreter(str(python), variables)
        raise UnusableEnvironmentError("it has no working bin/python", _no_python_hint(root))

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


def _explain_absent(setting: str, model_directory: Path) -> UnusableEnvironmentError:
    """Say how the path was read. Only the model's folder is described, since clients see this."""
    problem = "the server finds nothing at that path"
    if "TRITON_MODEL_DIRECTORY" in setting and _MODEL_DIRECTORY not in setting:
        return UnusableEnvironmentError(problem, f"spell the prefix as `{_MODEL_DIRECTORY}`")
    if re.search(r"^~|\$", setting.replace(_MODEL_DIRECTORY, "")):
        problem += f", in which only `{_MODEL_DIRECTORY}` is expanded"
    elif not setting.startswith(("/", _MODEL_DIRECTORY)):
        problem += ", which is relative and so starts at the server's working directory"
    if found := find_file(model_directory, (Path(setting).name,)):
        hint = f"it is in the model's folder, so write `{_MODEL_DIRECTORY}/{found}`"
    elif archives := [n for n in visible_names(model_directory) if n.endswith(_ARCHIVE_SUFFIXES)]:
        hint = (
            f"the model's folder holds {name_list(archives)}; to use one, write "
            f"`{_MODEL_DIRECTORY}/{archives[0]}`"
        )
    else:
        hint = (
            "give an absolute path that exists where the server runs, or put the environment in "
            f"the model's folder and write `{_MODEL_DIRECTORY}/NAME`"
        )
    return UnusableEnvironmentError(problem, hint)


def _unpacking_hint(path: Path, error: Exception) -> str:
    if path.parent.name == "bin" and path.name.startswith("python"):
        return "name the environment's folder, without the /bin/python"
    if isinstance(error, getattr(tarfile, "FilterError", ())):
        return "pack it with conda-pack; a virtualenv links to a Python outside, so name its folder"
    if isinstance(error, OSError):
        return "check its permissions, and that the folder in TMPDIR has room to unpack it"
    return f"check that the file is whole, and not a zip file or a Git LFS pointer; {_WHAT_TO_NAME}"


def _no_python_hint(root: Path) -> str:
    if os.path.islink(root / "bin/python"):  # noqa: PTH114 - Path.is_symlink can raise
        return "bin/python links to a Python that is not here: create the environment here"
    if any(os.path.lexists(root / name / "bin/python") for name in visible_names(root)):
        return "the environment is one folder further down: name that folder, or pack its contents"
    return f"the model runs under the environment's own Python, so {_WHAT_TO_NAME}"


def _extract(archive: Path, target: Path) -> None:
    if not hasattr(tarfile, "data_filter"):
        raise tarfile.TarError("unpacking it safely needs Python 3.11.4 or later")
    with tarfile.open(archive) as tar:
        tar.extractall(target, filter="data")  # This refuses paths that leave the folder.


def _prepend(folder: Path, variable: str) -> str:
    return os.pathsep.join(filter(None, (str(folder), os.environ.get(variable))))
