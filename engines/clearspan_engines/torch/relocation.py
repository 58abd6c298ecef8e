"""Loads a `.pt2` file without touching the GPU that it was exported on.

`torch.export.load` has no `map_location`. It puts each tensor on the device that the file names,
which fails if that GPU is absent, and otherwise takes memory and a CUDA context there. So it is
given a copy of the archive, in which the devices have been rewritten.

An archive names devices in two ways. Its JSON files, for the graph and the raw weights, have
objects such as `{"type": "cuda", "index": 0}`. Its pickles, for the example inputs, subclasses of
Tensor and the weights of older formats, are files from `torch.save`.
"""

import io
import json
import shutil
import zipfile
from pathlib import Path, PurePosixPath
from typing import IO, Any


def open_for_device(torch: Any, file: Path, device: Any) -> IO[bytes]:
    """Open the file itself if it names no GPU but `device`, and otherwise a rewritten copy."""
    with zipfile.ZipFile(file) as archive:
        names = [name for name in archive.namelist() if not _is_extra(name)]
        rewriter = _JsonRewriter({"type": device.type, "index": device.index})
        documents = {
            name: rewriter.rewrite(archive.read(name)) for name in names if name.endswith(".json")
        }
        if not rewriter.has_moved:
            return file.open("rb")
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as copy:
            for name in names:
                if name in documents:
                    copy.writestr(name, documents[name])
                elif name.endswith(".pt") or PurePosixPath(name).name in rewriter.pickled:
                    copy.writestr(name, _pickle_on_cpu(torch, archive.read(name)))
                else:
                    with archive.open(name) as old, copy.open(name, "w", force_zip64=True) as new:
                        shutil.copyfileobj(old, new)
    buffer.seek(0)
    return buffer


class _JsonRewriter:
    """Replaces every CUDA device in JSON, and notes the files that hold a pickled tensor."""

    def __init__(self, device: dict[str, Any]) -> None:
        self._device = device
        self.has_moved = False
        self.pickled: set[str] = set()

    def rewrite(self, text: bytes) -> bytes:
        if b'"cuda"' not in text:  # Most files are from the CPU, and a graph is slow to parse.
            return text
        return json.dumps(json.loads(text, object_hook=self._visit)).encode()

    def _visit(self, value: dict[str, Any]) -> dict[str, Any]:
        if value.get("use_pickle") is True and value.get("tensor_meta"):
            self.pickled.add(value["path_name"])
        if value.get("type") == "cuda" and value.keys() <= self._device.keys():
            self.has_moved |= value != self._device
            return self._device
        return value


def _is_extra(name: str) -> bool:
    """Say whether the exporter added this member with `extra_files`. It may then hold anything."""
    # The newer format has all its files in one folder, which is named after the archive.
    folders = PurePosixPath(name).parts[:-1]
    return folders[:1] == ("extra_files",) or folders[1:2] == ("extra",)


def _pickle_on_cpu(torch: Any, pickled: bytes) -> bytes:
    if not pickled:  # A program may have no example inputs.
        return pickled
    # `torch.export.load` would unpickle the same objects, so this trusts the file no further.
    value = torch.load(io.BytesIO(pickled), map_location="cpu", weights_only=False)
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()
