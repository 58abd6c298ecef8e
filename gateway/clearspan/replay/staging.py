"""Builds a repository out of links to the user's models, so that a trial changes no file of theirs.

A staged model is a folder of links. It has a config of its own, and may hold only one version.
"""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ..repository import layout
from .errors import ReplayError


class StagedRepository:
    """A temporary repository at `path`, for a private server to load."""

    def __init__(self, path: Path, directories: Mapping[str, Path], config_name: str) -> None:
        """`directories` maps each model's name to its folder."""
        self.path = path
        self.directories = {name: folder.absolute() for name, folder in directories.items()}
        self._config_name = config_name
        for name in self.directories:
            self.stage(name)
        # Models may share code or data that lies beside their folders.
        for repository in dict.fromkeys(folder.parent for folder in self.directories.values()):
            _link_the_rest(path, repository)

    def config_file(self, name: str) -> Path:
        """Return the user's file that holds a model's config. It may not exist."""
        custom = self.directories[name] / "configs" / f"{self._config_name}.pbtxt"
        is_custom = self._config_name and layout.exists(custom)
        return custom if is_custom else self.directories[name] / "config.pbtxt"

    def stage(self, name: str, config: str | None = None, version: int | None = None) -> None:
        """Stage a model anew: with this text as its config, and serving only this version."""
        source, staged = self.directories[name], self.path / name
        versions = layout.versions_on_disk(source)
        if version is not None and version not in versions:
            has = ", ".join(map(str, versions)) or "none"
            raise ReplayError(f"{source} has no version {version}. Its versions are: {has}.")
        hidden = {str(other) for other in versions if version not in (None, other)}
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir()
        for entry in layout.names_in(source):
            if entry not in (*hidden, "config.pbtxt"):
                (staged / entry).symlink_to(source / entry)
        if config is not None:
            (staged / "config.pbtxt").write_text(config, encoding="utf-8")
        elif layout.exists(self.config_file(name)):
            (staged / "config.pbtxt").symlink_to(self.config_file(name))


@contextmanager
def staged_repository(
    directories: Mapping[str, Path], config_name: str = ""
) -> Iterator[StagedRepository]:
    with tempfile.TemporaryDirectory(prefix="clearspan-models-") as folder:
        # Findings show a model's folder with its parent's name, so that is the user's own.
        first = next(iter(directories.values())).absolute()
        path = Path(folder, first.parent.name or "models")
        path.mkdir()
        _link_the_rest(path.parent, first.parent.parent)  # A project's code may lie there.
        yield StagedRepository(path, directories, config_name)


def _link_the_rest(staged: Path, source: Path) -> None:
    """Link each entry of `source` that `staged` lacks."""
    for name in set(layout.names_in(source)) - set(layout.names_in(staged)):
        (staged / name).symlink_to(source / name)
