"""Gives each embedded model the imports that it would have in a process of its own.

Two models may each have a `utils.py`, and so may the tests that load them, but `sys.modules` has
room for one. So a model's modules and its entries of `sys.path` are in place only while its scope
is entered. Installed packages are shared, since many cannot be imported twice.
"""

import linecache
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, all_suffixes
from pathlib import Path
from typing import Any

from ..python import for_children
from ..python.importing import BACKEND_MODULES, import_model

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class ImportScope:
    """One model's modules. At most one scope may be entered at a time."""

    def __init__(self, directory: Path, version: str) -> None:
        # The host waits during a load, so whatever is added to `sys.path` then is the model's.
        self.is_loading = True
        self._directory, self._version = directory, version
        self._folders = [str(directory / version), str(directory)]
        # In a worker, installed packages come before the model's files, and nothing else does.
        installed = [entry for entry in sys.path if _is_installed(entry)]
        self._own_names = {
            name
            for folder in self._folders
            for name in _importable_names(Path(folder))
            if name not in sys.stdlib_module_names and not _is_regular_module(name, installed)
        }
        self._modules: dict[str, Any] = {}
        self._path_before: list[str] = []
        self._path_after: list[str] = []
        self._hooks: list[Any] = []
        self._hidden: dict[str, Any] = {}
        self._host_modules: set[str] = set()
        self._host_path: list[str] = []
        self.forget_files()

    def enter(self) -> None:
        """Put the model's modules in place of any others that have the same names."""
        # A helper that the test has imported from the model's folder is shared, with its patches.
        shared = {
            name
            for name in self._own_names
            if not name.isdigit() and self._folders_of(name) & set(self._folders)
        }
        taken = {*self._own_names - shared, *map(_top_level, self._modules), *BACKEND_MODULES}
        names = [name for name in list(sys.modules) if _top_level(name) in taken]
        self._hidden = {name: sys.modules.pop(name) for name in names}
        self._host_modules, self._host_path = set(sys.modules), sys.path.copy()
        sys.modules.update(self._modules)
        # Without this name, `mock.patch("model.f")` would import a second copy, and patch that.
        if main_module := self._modules.get(f"{self._version}.model"):
            sys.modules.setdefault("model", main_module)
        sys.path[:] = [*self._path_before, *sys.path, *self._path_after]
        sys.path_hooks[:0] = self._hooks
        sys.meta_path.insert(0, self)

    def leave(self) -> None:
        """Take out what the model has imported or added, and put back what it had hidden."""
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        self._hooks = [hook for hook in sys.path_hooks if _is_repository_hook(hook)]
        sys.path_hooks[:] = [hook for hook in sys.path_hooks if hook not in self._hooks]
        new_names = [name for name in list(sys.modules) if name not in self._host_modules]
        # A namespace package works its folders out from `sys.path`, so they are read first.
        folders_of = {name: self._folders_of(name) for name in map(_top_level, new_names)}
        self._take_path_entries()
        added = {*self._path_before, *self._path_after} - {""}
        own_folders = {str(Path(entry).absolute()) for entry in added} | set(self._folders)
        own = {name for name, folders in folders_of.items() if folders & own_folders}
        own = {name for name in own if name not in self._host_modules} | set(BACKEND_MODULES)
        self._modules = {
            name: sys.modules.pop(name) for name in new_names if _top_level(name) in own
        }
        sys.modules.update(self._hidden)
        self._hidden = {}

    def forget_files(self) -> None:
        """Drop what Python remembers of the model's files, which a test may write again."""
        caches: tuple[dict[str, Any], ...] = (sys.path_importer_cache, linecache.cache)
        for cache in caches:
            for path in list(cache):
                if f"{path}/".startswith(f"{self._directory}/"):
                    cache.pop(path, None)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Find the model's own files ahead of the tests' folders, as an import hook."""
        return PathFinder.find_spec(name, self._folders) if name in self._own_names else None

    def _take_path_entries(self) -> None:
        kept: list[str] = []
        known = {*self._path_before, *self._path_after}
        self._path_before, self._path_after = [], []
        for entry in sys.path:
            if entry in self._host_path:
                self._host_path.remove(entry)  # A second copy of it is the model's.
                kept.append(entry)
            elif entry in known or self._is_models_entry(entry):
                (self._path_after if kept else self._path_before).append(entry)
            else:
                kept.append(entry)
        sys.path[:] = kept

    def _is_models_entry(self, entry: str) -> bool:
        """Say whether the model or its engine added a new entry, and not a package or the host."""
        if entry in for_children.__path__ or Path(entry).is_relative_to(self._directory):
            return True
        return self.is_loading and not _is_installed(entry)

    @staticmethod
    def _folders_of(name: str) -> set[str]:
        """Return the entries of `sys.path` from which a top-level module was imported."""
        # A lazy module would run on any other attribute, so only its dictionary is read.
        try:
            spec = object.__getattribute__(sys.modules[name], "__dict__")["__spec__"]
            places = list(spec.submodule_search_locations or [spec.origin])
        except (AttributeError, KeyError, TypeError):
            return set()
        return {str(Path(place).absolute().parent) for place in places if place}


def _top_level(name: str) -> str:
    return name.partition(".")[0]


def _is_installed(entry: str) -> bool:
    text = str(entry)
    return text.startswith(_STANDARD_LIBRARY) or "site-packages" in text or "dist-packages" in text


def _is_regular_module(name: str, path: Sequence[str]) -> bool:
    spec = PathFinder.find_spec(name, path)
    return spec is not None and spec.origin is not None


def _is_repository_hook(hook: object) -> bool:
    return getattr(hook, "__module__", None) == import_model.__module__


def _importable_names(folder: Path) -> Iterator[str]:
    for path in folder.glob("*"):
        is_code = path.name.endswith(tuple(all_suffixes())) or any(path.glob("*.py"))
        if is_code and not path.name.startswith((".", "__")):  # `__main__` stays the host's.
            yield _top_level(path.name)
