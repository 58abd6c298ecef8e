"""Decides which files a private server is to serve, and stages them.

A candidate is laid over the present models, so it need hold only those that change.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from google.protobuf import text_format

from clearspan_engines.findings.finding import name_list

from ..replay.errors import ReplayError
from ..replay.staging import staged_repository
from ..replay.traffic import CapturedTraffic
from ..repository import layout
from ..repository.config.pbtxt.parser import parse
from ..repository.config.pbtxt.tokens import decode
from ..repository.config.schema import ModelConfig
from ..repository.model_source import ReadOptions
from ..repository.reader import read_model
from .targets import FolderTarget, Target, VersionTarget


@dataclass(frozen=True)
class ModelFolders:
    """Each model's folder, and the version to serve where that is not its config's choice."""

    label: str
    directories: dict[str, Path]
    config_name: str = ""
    versions: dict[str, int] = field(default_factory=dict)
    borrowed: Sequence[str] = ()  # A whole repository was named, and it lacks these models.

    def serves_same_files(self, other: "ModelFolders", models: Sequence[str]) -> bool:
        def files(side: ModelFolders, name: str) -> tuple[str, list[int]] | None:
            folder = side.directories.get(name)
            return (os.path.realpath(folder), side.served_versions(name)) if folder else None

        return all(files(self, name) == files(other, name) for name in models)

    def served_versions(self, name: str) -> list[int]:
        if name in self.versions:
            return [self.versions[name]]
        return read_model(self.directories[name], ReadOptions(self.config_name)).versions


def present_folders(traffic: CapturedTraffic, served: Mapping[str, list[int]]) -> ModelFolders:
    """Find the folders that the captures came from, as far as this machine has them.

    A new version may lie there already, so a model is held at the one that the server has.
    `served` gives a live server's versions. For a stopped server, the latest capture tells.
    """
    calls = traffic.latest_calls()
    captured = {name: Path(call.directory) for name, call in calls.items()}
    captured = {name: folder for name, folder in captured.items() if layout.is_folder(folder)}
    directories = {
        name: folder for own in captured.values() for name, folder in _models_in(own.parent).items()
    }
    present = ModelFolders("the present models", directories | captured, traffic.config_name)
    for name, folder in captured.items():
        would_serve = present.served_versions(name)
        version = max(served.get(name) or [int(calls[name].version or 1)])
        is_served = version in (would_serve[-1:] if name in served else would_serve)
        if not is_served and version in layout.versions_on_disk(folder):
            present.versions[name] = version
    return present


def lay_over(
    base: ModelFolders, target: FolderTarget | VersionTarget, pipeline: Sequence[str]
) -> ModelFolders:
    """Return `base` with the target's models in place. `pipeline` lists the captured models."""
    if isinstance(target, VersionTarget):
        if target.model not in pipeline:
            raise ReplayError(
                f"`{target.model}` took no part in the captured requests. "
                f"Their models are {name_list(pipeline)}."
            )
        if target.model not in base.directories:
            raise ReplayError(not_on_this_machine(target.model))
        _require_version(base, target, pipeline)
        label = f"version {target.version} of `{target.model}`"
        return replace(base, label=label, versions=base.versions | {target.model: target.version})
    path = Path(os.path.normpath(target.path.absolute()))
    versions, borrowed = {}, []
    if path.name.isdecimal() and layout.looks_like_model(path.parent):
        name = _model_name(path.parent, pipeline)
        found, versions = {name: path.parent}, {name: int(path.name)}
    elif layout.looks_like_model(path) and not _models_in(path).keys() & set(pipeline):
        found = {_model_name(path, pipeline): path}
    else:
        found = _models_in(path)
        borrowed = [name for name in pipeline if name not in found]
        if len(borrowed) == len(pipeline):
            raise ReplayError(
                f"{target.path} holds none of the models {name_list(pipeline)}. "
                f"Its folders are: {name_list(found)}."
            )
    # What lies beside a model's folder is taken from the first folder's repository that has it.
    is_repository = path not in found.values() and not versions
    directories = {**(found if is_repository else {}), **base.directories, **found}
    versions |= {name: version for name, version in base.versions.items() if name not in found}
    return ModelFolders(str(target.path), directories, base.config_name, versions, borrowed)


def named_version(base: ModelFolders, target: Target) -> VersionTarget | None:
    """Return the present repository's version that a target names, by number or by folder."""
    if isinstance(target, FolderTarget) and target.path.name.isdecimal():
        for name, folder in base.directories.items():
            if folder.resolve() == target.path.parent.resolve():
                return VersionTarget(name, int(target.path.name))
    return target if isinstance(target, VersionTarget) else None


def with_earlier_version(base: ModelFolders, model: str, version: int) -> ModelFolders:
    """Make sure that a version is not compared with itself, as when a server has both."""
    if base.served_versions(model)[-1:] != [version]:
        return base
    earlier = [each for each in layout.versions_on_disk(base.directories[model]) if each < version]
    if not earlier:
        raise ReplayError(
            f"Version {version} is the present one of `{model}`, and there is no earlier one."
        )
    label = f"version {earlier[-1]} of `{model}`"
    return replace(base, label=label, versions=base.versions | {model: earlier[-1]})


def not_on_this_machine(model: str) -> str:
    return (
        f"The folder from which `{model}` was served is not on this machine. Give --baseline with "
        "a copy of the present repository, or with the URL of a server that may take the load."
    )


@contextmanager
def staged(folders: ModelFolders) -> Iterator[Path]:
    """Yield a temporary repository that serves these folders and versions."""
    with staged_repository(folders.directories, folders.config_name) as repository:
        for name in folders.directories:
            config = _read_config(repository.config_file(name))
            is_changed = config is not None and _adapt(config, name, folders)
            text = text_format.MessageToString(config) if config and is_changed else None
            if is_changed or name in folders.versions:
                repository.stage(name, text, folders.versions.get(name))
        yield repository.path


def _require_version(base: ModelFolders, target: VersionTarget, pipeline: Sequence[str]) -> None:
    having = [
        name
        for name in pipeline
        if name in base.directories
        and target.version in layout.versions_on_disk(base.directories[name])
    ]
    if target.model not in having:
        hint = f" For a step's, write {having[0]}={target.version}." if having else ""
        folder = base.directories[target.model]
        raise ReplayError(f"{folder} has no version {target.version}.{hint}")


def _adapt(config: ModelConfig, name: str, folders: ModelFolders) -> bool:
    """Make a config fit the name and the versions that it is staged with. Say if it changed."""
    before = config.SerializeToString(deterministic=True)
    if config.name == folders.directories[name].name:
        config.name = name
    if name in folders.versions:
        config.ClearField("version_policy")
    for step in config.ensemble_scheduling.step:
        if step.model_name in folders.versions and step.model_version > 0:
            step.model_version = -1
    return bool(config.SerializeToString(deterministic=True) != before)


def _read_config(file: Path) -> ModelConfig | None:
    """Parse a config, or return None if it has faults, which the server will then explain."""
    with suppress(OSError, ValueError):
        parsed = parse(decode(file.read_bytes()))
        return None if parsed.faults else parsed.config
    return None


def _model_name(folder: Path, pipeline: Sequence[str]) -> str:
    """Say which model a folder is to replace. It may be a copy under another name."""
    config = _read_config(folder / "config.pbtxt")
    for name in (config.name if config else "", folder.name):
        if name in pipeline:
            return name
    # A copy such as `pooling_v2` or `pooling.new` begins with its original's name.
    if originals := [name for name in pipeline if folder.name.startswith(name)]:
        return max(originals, key=len)
    if len(pipeline) == 1:
        return pipeline[0]
    raise ReplayError(
        f"{folder} is one model's folder, but not that of {name_list(pipeline)}. "
        "Give it the name of the model that it is to replace."
    )


def _models_in(repository: Path) -> dict[str, Path]:
    try:
        return {folder.name: folder for folder in layout.model_directories(repository)}
    except OSError as error:
        raise ReplayError(f"{repository} cannot be listed: {error.strerror}.") from None
