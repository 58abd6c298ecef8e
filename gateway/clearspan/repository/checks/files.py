"""Checks that a model has the config, the version folders and the files that it needs."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from clearspan_engines.findings.catalogue.configs import (
    CONFIG_INVALID,
    CONFIG_MISSING,
    CONFIG_TEMPLATE,
    FILE_INVALID,
    FILE_MISSING,
    VERSION_MISSING,
)
from clearspan_engines.findings.finding import Code, Finding, name_list, near_match
from clearspan_engines.findings.nearby import LFS_POINTER, describe_folder, find_file, visible_names
from clearspan_engines.findings.places import under_label
from clearspan_engines.protocol.tensors import byte_size

from .. import layout
from ..config.backends import BACKENDS, REMOTE_ADVICE
from ..config.schema import FieldPath, Message, protocol_type
from ..model_source import ModelSource

_MODEL_DIRECTORY = "$$TRITON_MODEL_DIRECTORY/"
_TEMPLATE_NAME = re.compile(r"templ|tmpl|tpl|jinja|example|sample|\.(j2|in)$", re.IGNORECASE)


@dataclass(frozen=True)
class _NeededFile:
    """A file that the config's `field` names. Messages call it by its `role`."""

    role: str
    folder: str  # This is relative to the model's folder.
    name: str
    field: FieldPath
    min_bytes: int = 0
    may_be_folder: bool = False


def absent_config(source: ModelSource) -> Finding | None:
    """Return the finding for a model with no config file, or None if it needs none."""
    model = f"model `{source.name}`"
    describes_itself = source.engine == "vllm" or (bool(source.engine) and source.provisional)
    for name in layout.config_lookalikes(source.directory)[:1]:
        template = _TEMPLATE_NAME.search(name)
        return source.finding(
            CONFIG_TEMPLATE if template else CONFIG_MISSING,
            (),
            f"{model} has no config.pbtxt, only {'the template ' if template else ''}`{name}`",
            "fill it in and save it as config.pbtxt" if template else "rename it to config.pbtxt",
            severity="warning" if describes_itself else "error",
        )
    names = layout.names_in(source.directory)
    if not source.versions and not any(name.startswith("model.") for name in names):
        nested = [name for name in names if layout.looks_like_model(source.directory / name)]
        hint = "add them, or move the folder out of the repository"
        if nested:
            hint = f"it holds the models {name_list(nested)}, so use it as the repository"
        message = f"folder `{source.name}` has neither a config.pbtxt nor a version folder"
        return source.finding(CONFIG_MISSING, (), message, hint)
    if not source.options.auto_complete:
        message = f"{model} has no config.pbtxt, and auto-complete is switched off"
        hint = "add a config.pbtxt, or leave out --disable-auto-complete-config"
        return source.finding(CONFIG_MISSING, (), message, hint)
    if source.engine and not describes_itself:
        message = f"{model} has neither config.pbtxt nor `auto_complete_config`, so no tensors"
        hint = "add a config.pbtxt that lists its inputs and outputs"
        return source.finding(CONFIG_MISSING, (), message, hint, severity="warning")
    return None


def check_versions(source: ModelSource) -> Iterator[Finding]:
    """Report a model that has no version folder, or whose policy names one that is absent."""
    on_disk = layout.versions_on_disk(source.directory)
    policy, model = source.config.version_policy, f"model `{source.name}`"
    if not on_disk:
        # An unreadable config may be an ensemble's, which needs no folder.
        if source.has_workers and (source.readable or source.config.backend):
            message = f"{model} has no version folder, such as {source.label}/1"
            yield VERSION_MISSING(
                message, _version_hint(source), model=source.name, where=source.label
            )
    elif not source.readable:
        return
    elif absent := sorted(set(policy.specific.versions) - set(on_disk)):
        yield source.finding(
            VERSION_MISSING,
            ("version_policy", "specific", "versions"),
            f"the version_policy of {model} lists {absent}, but its version folders are {on_disk}",
            "add the folders, or take those versions out of the policy",
            severity="warning" if source.versions else "error",
        )
    elif not source.versions:
        message = f"the version_policy of {model} serves none of its versions {on_disk}"
        hint = "set `num_versions` or `versions`, or remove the policy to serve the latest"
        yield source.finding(VERSION_MISSING, ("version_policy",), message, hint)


def _version_hint(source: ModelSource) -> str:
    names = layout.names_in(source.directory)
    filename = source.config.default_model_filename or next(
        (name for name in names if name.startswith("model.")), "model.py"
    )
    if filename in names:
        return f"move {filename} into a numbered folder: {source.label}/1/{filename}"
    for name in names:
        number = re.fullmatch(r"(?:v|version)?[ _-]?([0-9]{1,9})(?:\.0)*", name, re.IGNORECASE)
        if number and layout.is_folder(source.directory / name):
            return f"rename `{name}` to `{int(number[1])}`: a version folder is a plain number"
    if found := find_file(source.directory, (filename,)):
        return f"move {source.label}/{found} into a numbered folder: {source.label}/1/{filename}"
    nearby = describe_folder(source.directory, source.directory, source.label)
    return f"put the model in a numbered folder: {source.label}/1/{filename}; {nearby}"


def check_files(source: ModelSource) -> Iterator[Finding]:
    """Report each file that the config names, but that is missing or cannot be used."""
    for needed in _needed_files(source):
        shown = "/".join(part for part in (source.label, needed.folder, needed.name) if part)
        subject = f"the {needed.role} of model `{source.name}`, {shown},"
        if fault := _file_problem(source, needed):
            code, problem, hint = fault
            message = f"{subject} {problem}"
            version = needed.folder if needed.folder.isdigit() else ""
            yield source.finding(code, needed.field, message, hint, file=shown, version=version)
        elif needed.field[-1] == "label_filename" and (line := _non_utf8_line(source, needed)):
            message = f"{subject} is not UTF-8 at line {line}, so clients get garbled labels"
            finding = source.finding(
                FILE_INVALID, needed.field, message, "save it as UTF-8", file=shown
            )
            yield finding.with_severity("warning")  # The model still loads, as it does in Triton.


def _non_utf8_line(source: ModelSource, needed: _NeededFile) -> int | None:
    with suppress(OSError):
        lines = (source.directory / needed.name).read_bytes().splitlines()
        for number, line in enumerate(lines, 1):
            # UTF-16 with no byte order mark is valid UTF-8, but it is full of zero bytes.
            if b"\0" in line or line.decode(errors="replace").encode() != line:
                return number
    return None


def _needed_files(source: ModelSource) -> Iterator[_NeededFile]:
    config = source.config
    for index, output in enumerate(config.output):
        if output.label_filename:
            field: FieldPath = ("output", index, "label_filename")
            yield _NeededFile("label file", "", output.label_filename, field)
    if not (source.engine and source.has_workers):
        return
    if config.default_model_filename:
        field = ("default_model_filename",)
        for version in source.versions:
            # An ONNX model with external weights is a folder.
            may_be_folder = source.engine == "onnx"
            yield _NeededFile(
                "model file", str(version), source.model_filename(version), field, 0, may_be_folder
            )
    for index, sample in enumerate(config.model_warmup):
        for name, tensor in sorted(sample.inputs.items()):
            if sample.batch_size and tensor.HasField("input_data_file"):
                field = ("model_warmup", index, "inputs", name, "input_data_file")
                yield _NeededFile(
                    "warm-up data", "warmup", tensor.input_data_file, field, _size(tensor)
                )
    for index, state in enumerate(config.sequence_batching.state):
        for first in state.initial_state[:1]:
            if first.HasField("data_file"):
                field = ("sequence_batching", "state", index, "initial_state", 0, "data_file")
                yield _NeededFile(
                    "initial state", "initial_state", first.data_file, field, _size(first)
                )
    if source.engine == "python" and (path := source.parameters.get("EXECUTION_ENV_PATH")):
        # A path elsewhere may exist only on the machine that serves.
        name = path.removeprefix(_MODEL_DIRECTORY).lstrip("/")
        if path.startswith(_MODEL_DIRECTORY) and ".." not in name:
            field = ("parameters", "EXECUTION_ENV_PATH")
            yield _NeededFile("Python environment", "", name, field, may_be_folder=True)


def _size(tensor: Message) -> int:
    return byte_size(protocol_type(tensor.data_type), tensor.dims) or 0


def _file_problem(source: ModelSource, needed: _NeededFile) -> tuple[Code, str, str] | None:
    """Return the code, the problem and a hint if a file cannot be used, or else None."""
    # A load request can supply the config, and must not be a way to read the machine's files.
    if os.path.normpath(Path("model", needed.folder, needed.name)).split("/")[0] in ("", ".."):
        return (
            CONFIG_INVALID,
            "is outside the repository",
            "copy or link it into the model's folder",
        )
    path = source.directory / needed.folder / needed.name
    try:
        if needed.may_be_folder and path.is_dir():
            return None
        if not path.is_file():
            return FILE_MISSING, *_why_absent(source, needed, path)
        with path.open("rb") as file:
            start = file.read(len(LFS_POINTER))
        size = path.stat().st_size
    except OSError as error:
        return FILE_INVALID, f"cannot be read: {error.strerror}", "check its name and permissions"
    if start == LFS_POINTER:
        return FILE_INVALID, "is only a Git LFS pointer", "run `git lfs pull`"
    if size < needed.min_bytes:
        problem = f"has {size} bytes, but its type and dims need {needed.min_bytes}"
        return FILE_INVALID, problem, "write the raw elements in row-major order, or correct `dims`"
    return None


def _why_absent(source: ModelSource, needed: _NeededFile, path: Path) -> tuple[str, str]:
    """Return the problem and a hint for a path at which there is no file."""
    if path.is_symlink() and not path.exists():
        return "is a broken link", "restore its target; in a container, mount the target too"
    if path.exists():
        return "is not a file", "put the file itself there"
    return "does not exist", _absent_hint(source, needed, path)


def _absent_hint(source: ModelSource, needed: _NeededFile, path: Path) -> str:
    """Point to the file that was likely meant, or else say what is there."""
    root, path = source.directory, Path(os.path.normpath(path))
    if not path.is_relative_to(root) or path == root:
        return "add the file"
    setting, folder = needed.field[-1], under_label(source.label, path.parent.relative_to(root))
    if found := find_file(root, (path.name,), needed.folder if needed.folder.isdigit() else ""):
        return f"move {source.label}/{found} into {folder}"
    beside = visible_names(path.parent)
    if needed.role == "model file" and (other := _other_backends_file(source, beside)):
        return other
    alike = [name for name in beside if _may_be_renamed(name, path)]
    # Python and JSON files often lie beside a model as its helpers, so a lone one proves nothing.
    only = alike[0] if len(alike) == 1 and path.suffix not in (".py", ".json") else None
    if guess := near_match(path.name, alike) or only:
        return f"the folder has `{guess}`: rename it, or name it in `{setting}`"
    nearby = describe_folder(root, path.parent, source.label)
    return f"add the file, or name the right one in `{setting}`; {nearby}"


def _may_be_renamed(name: str, wanted: Path) -> bool:
    """Say whether a file is of the wanted type, or has the wanted name but for its ending."""
    name, wanted_name = name.lower(), wanted.name.lower()
    is_same_type = bool(wanted.suffix) and name.endswith(wanted.suffix.lower())
    stem = wanted_name.partition(".")[0]
    # `model.onnx` and `model.py` differ by more than a slip, but `labels` and `labels.txt` do not.
    is_same_stem = name.partition(".")[0] == stem and (stem != "model" or name == stem)
    return is_same_type or is_same_stem or name.startswith(wanted_name)


def _other_backends_file(source: ModelSource, names: list[str]) -> str | None:
    """Return a hint if the version's folder holds the model file of a different backend."""
    for backend in BACKENDS:
        if backend.filename in names and backend.name != source.config.backend:
            lead = f"the folder has `{backend.filename}`, which is for the backend `{backend.name}`"
            if backend.engine:
                return f"{lead}: name that backend in the config, or add the file"
            return f"{lead}: add the file, or {REMOTE_ADVICE}"
    return None
