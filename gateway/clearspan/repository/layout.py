"""Which folders of a repository are models, and which folders of a model are versions."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from .config.schema import ModelConfig

_STRAY_FOLDERS = {
    "__pycache__",
    "__MACOSX",
    "lost+found",
    "@eaDir",
    "$RECYCLE.BIN",
    "System Volume Information",
}
# This file marks a folder of models that were downloaded, and holds their repository's URL.
_ORIGIN_FILE = ".clearspan-origin"
_VERSION = re.compile(r"0|[1-9][0-9]{0,17}")


def model_directories(repository: Path) -> list[Path]:
    """List the model folders in order of name. Raises OSError if that cannot be done."""
    paths = sorted(repository.iterdir())
    return [path for path in paths if is_model_name(path.name) and is_folder(path)]


def is_model_name(name: str) -> bool:
    return bool(name) and not name.startswith(".") and name not in _STRAY_FOLDERS


def models_by_name(
    repositories: Iterable[Path], remote_models: Iterable[Path] = ()
) -> dict[str, list[Path]]:
    """Map each model's name to its folders, of which there are several only by mistake.

    `remote_models` has the folders of those in object storage. Raises OSError if a repository
    cannot be listed.
    """
    found: dict[str, list[Path]] = {}
    for repository in dict.fromkeys(path.absolute() for path in repositories):
        for directory in model_directories(repository):
            found.setdefault(directory.name, []).append(directory)
    for directory in remote_models:
        found.setdefault(directory.name, []).append(directory)
    return found


def label_of(directory: Path) -> str:
    """Return a model's folder as messages show it. Clients must not see the rest of its path."""
    # resolve() would follow a link, but a model is named by the link and not by its target.
    absolute = Path(os.path.normpath(directory.absolute()))
    return f"{origin_of(absolute.parent) or absolute.parent.name}/{absolute.name}"


def origin_of(repository: Path) -> str:
    """Return the URL from which a folder's models were downloaded, or "" if they are local."""
    try:
        return (repository / _ORIGIN_FILE).read_text(encoding="utf-8")
    except (OSError, ValueError):
        return ""


def write_origin(repository: Path, url: str) -> None:
    (repository / _ORIGIN_FILE).write_text(url, encoding="utf-8")


def names_in(directory: Path) -> list[str]:
    """List the names in a folder, or nothing if it cannot be listed."""
    try:
        return sorted(path.name for path in directory.iterdir())
    except (OSError, ValueError):
        return []


def is_folder(path: Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112 - Path.is_dir raises on a forbidden or long path


def exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 - Path.exists raises on such paths too


def versions_on_disk(directory: Path) -> list[int]:
    names = (name for name in names_in(directory) if _VERSION.fullmatch(name))
    return sorted(int(name) for name in names if is_folder(directory / name))


def served_versions(config: ModelConfig, on_disk: list[int]) -> list[int]:
    """Pick the versions that the config's `version_policy` serves. `on_disk` must be sorted."""
    policy = config.version_policy
    if policy.HasField("all"):
        return on_disk
    if policy.HasField("specific"):
        return [version for version in on_disk if version in policy.specific.versions]
    count = policy.latest.num_versions if policy.HasField("latest") else 1
    return on_disk[-count:] if count else []


def config_lookalikes(directory: Path) -> list[str]:
    """List files such as config.pbtxt.template, config_template.pbtxt or Config.pbtxt."""
    return [name for name in names_in(directory) if ".pbtx" in name.lower() and name[0] != "."]


def looks_like_model(directory: Path) -> bool:
    """Whether a folder is one model's, rather than a repository or something else."""
    return bool(config_lookalikes(directory)) or any(
        name.startswith("model.")
        for version in versions_on_disk(directory)
        for name in names_in(directory / str(version))
    )
