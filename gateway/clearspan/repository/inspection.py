"""Has a child process read ONNX and PyTorch files for `clearspan check`.

This process must import no model library, and a damaged file can crash or hang one. One child
reads all the files, since importing PyTorch takes seconds. If it fails on a file, a new child goes
on with the next.
"""

import os
import select
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from time import monotonic

import msgspec

from clearspan_engines.findings.places import under_label
from clearspan_engines.protocol.inspection import FileToInspect, Inspected

from .config.json_form import config_to_json
from .model_source import ModelSource

# Each of these engines has an `inspection` module, which the child imports.
_INSPECTED_ENGINES = ("onnx", "torch")
# With -P, a file in the working directory cannot stand in for a library.
CHILD_COMMAND = (sys.executable, "-P", "-m", "clearspan_engines.sdk.inspect_main")


def files_to_inspect(source: ModelSource) -> Iterator[FileToInspect]:
    """Yield the served versions of a model, unless an error already keeps it from loading."""
    if source.engine not in _INSPECTED_ENGINES or source.failed:
        return
    for version in source.versions:
        yield FileToInspect(
            engine=source.engine,
            model=source.name,
            version=str(version),
            file=str(source.model_file(version)),
            where=under_label(source.label, Path(str(version), source.model_filename(version))),
            config=config_to_json(source.config),
            completes=source.options.auto_complete,
        )


def inspect_files(
    files: Sequence[FileToInspect], limit_secs: float, command: Sequence[str] = CHILD_COMMAND
) -> list[Inspected]:
    """Return what each file shows, giving each at most `limit_secs`."""
    results: list[Inspected] = []
    while len(results) < len(files):
        try:
            results += _ask_child(files[len(results) :], limit_secs, command)
        except (OSError, ValueError) as error:  # A path that is not Unicode cannot be sent.
            results.append(Inspected(obstacle=f"no process could be asked to read it: {error}"))
    return results


def _ask_child(
    files: Sequence[FileToInspect], limit_secs: float, command: Sequence[str]
) -> list[Inspected]:
    """Return one child's answers. If it stops early, the last one says why."""
    # A file, unlike a pipe, cannot block this process if the child never reads it.
    with tempfile.TemporaryFile() as requests:
        requests.write(msgspec.json.encode(files))
        requests.seek(0)
        child = subprocess.Popen(
            command, stdin=requests, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
    results: list[Inspected] = []
    with child:
        assert child.stdout is not None
        lines = _lines(child.stdout.fileno(), limit_secs)
        try:
            for _, line in zip(files, lines, strict=False):
                results.append(msgspec.json.decode(line, type=Inspected))
            if len(results) < len(files):
                results.append(Inspected(obstacle="the process that was reading it crashed"))
        except TimeoutError:
            results.append(Inspected(obstacle=f"it took over {limit_secs:g} s (--inspect-secs)"))
        finally:
            child.kill()
    return results


def _lines(descriptor: int, limit_secs: float) -> Iterator[bytes]:
    """Yield the lines from a pipe until it closes. Raises TimeoutError if one takes too long."""
    pending, deadline = b"", monotonic() + limit_secs
    while select.select([descriptor], [], [], max(0, deadline - monotonic()))[0]:
        if not (data := os.read(descriptor, 1 << 16)):
            return
        *lines, pending = (pending + data).split(b"\n")
        if lines:
            yield from lines
            deadline = monotonic() + limit_secs
    raise TimeoutError
