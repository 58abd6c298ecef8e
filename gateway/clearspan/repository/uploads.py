"""Holds the files of models that were sent with a load request."""

import shutil
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from clearspan_engines.findings.catalogue.requests import MALFORMED_REQUEST
from clearspan_engines.findings.finding import Fault

FILE_PREFIX = "file:"


class Uploads:
    """A temporary folder that holds one model folder for each upload."""

    def __init__(self) -> None:
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._lock = threading.Lock()  # Uploads are written on threads.

    def write(self, model: str, files: Mapping[str, bytes]) -> Path:
        """Write the files to a new model folder, and return it.

        Raises Fault if a name would lead out of that folder, or if a file cannot be written.
        """
        if len(_parts(model, model)) != 1:
            raise _refusal(model, model)
        paths = {_parts(key.removeprefix(FILE_PREFIX), model): data for key, data in files.items()}
        with self._lock:
            if self._scratch is None:
                self._scratch = tempfile.TemporaryDirectory(prefix="clearspan-uploads-")
        directory = Path(tempfile.mkdtemp(dir=self._scratch.name), "uploaded", model)
        try:
            for parts, data in paths.items():
                directory.joinpath(*parts).parent.mkdir(parents=True, exist_ok=True)
                directory.joinpath(*parts).write_bytes(data)
        except OSError as error:
            self.discard(directory)
            message = f"the files sent for model `{model}` cannot be written: {error.strerror}"
            raise Fault(
                MALFORMED_REQUEST(message, "check their paths and the free space")
            ) from error
        return directory

    def holds(self, directory: Path) -> bool:
        return self._scratch is not None and directory.is_relative_to(self._scratch.name)

    def discard(self, directory: Path) -> None:
        """Delete `directory` if it is an upload."""
        if self.holds(directory):
            shutil.rmtree(directory.parent.parent, ignore_errors=True)

    def close(self) -> None:
        if self._scratch is not None:
            self._scratch.cleanup()


def _parts(path: str, model: str) -> tuple[str, ...]:
    """Split a relative path. Raises Fault if it could lead out of the model's folder."""
    parts = PurePosixPath(path).parts
    if not parts or path.startswith("/") or ".." in parts or not path.isprintable():
        raise _refusal(path, model)
    return parts


def _refusal(path: str, model: str) -> Fault:
    return Fault(
        MALFORMED_REQUEST(
            f"in the load request for model `{model[:200]}`, `{path[:200]}` is not a plain name "
            "or relative path",
            "name files as `file:1/model.py`, with no `..` and no leading `/`",
        )
    )
