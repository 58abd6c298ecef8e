"""Hints that fit any library's model file: one that is damaged, or that needs native code."""

from pathlib import Path

from ..findings.nearby import LFS_POINTER, describe_folder, find_file, visible_names
from ..protocol.frames import Load


def damaged_file_hint(file: Path) -> str | None:
    """Return a hint if the file's first bytes show how its copy went wrong."""
    try:
        with file.open("rb") as stream:
            head = stream.read(64)
    except OSError:
        return None
    if not head:
        return "the file is empty; copy it again"
    if head.startswith(LFS_POINTER):
        return "the file is only a Git LFS pointer; run `git lfs pull`"
    if head.lstrip().lower().startswith((b"<!doctype", b"<html")):
        return "the file is a web page; download the raw file instead"
    return None


def custom_operator_hint(load: Load, loader: str) -> str:
    """Say how to serve a model whose operators need a library. `loader` is the call to load it."""
    root = Path(load.directory)
    folder = root / load.version
    configured = load.config.get("model_operations", {}).get("op_library_filename", ())
    names = [Path(path).name for path in configured]
    names += [name for each in (folder, root) for name in visible_names(each) if ".so" in name]
    found = find_file(root, names, load.version)
    nearby = (
        f"there is {load.label}/{found}" if found else describe_folder(root, folder, load.label)
    )
    return (
        "this engine loads no library of custom operators, even from `model_operations`, so "
        f"serve it from a Python model that calls {loader}; {nearby}"
    )
