"""Imports a model's code as Triton does, so that sibling and relative imports both work."""

import importlib.util
import sys
from importlib import machinery
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from ..sdk import remember_source

# A model may import `pb_utils` under either of Triton's names for it.
BACKEND_MODULES = ("triton_python_backend_utils", "c_python_backend_utils")


class _UncachedLoader(machinery.SourceFileLoader):
    """Leaves no __pycache__ in the repository, where it could also outlive a quick edit."""

    def get_code(self, fullname: str) -> CodeType:
        source = self.get_data(self.path)
        remember_source(self.path, source)
        return self.source_to_code(source, self.path)


def import_model(file: Path, model_directory: Path, version: str) -> ModuleType:
    version_directory = model_directory / version

    def find_in_repository(entry: str) -> Any:
        if not Path(entry).is_relative_to(model_directory) or "site-packages" in entry:
            raise ImportError(entry)  # This leaves the entry to the next hook.
        return machinery.FileFinder(
            entry,
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (_UncachedLoader, machinery.SOURCE_SUFFIXES),
            (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
        )

    sys.path_hooks.insert(0, find_in_repository)
    # The empty entry is the working directory. Triton searches it first. Here it is last, so that
    # a stray `random.py` there cannot replace a module that the worker or the model relies on.
    sys.path += [str(version_directory), str(model_directory), ""]
    name = ".".join(file.relative_to(model_directory).with_suffix("").parts)
    name = name.removesuffix(".__init__")
    # The version's folder is the package, which gives `from .sibling import x` its meaning. It is
    # sought only in the model's folder, since a stray `1.py` elsewhere on the path would win.
    package = machinery.PathFinder.find_spec(name.partition(".")[0], [str(model_directory)])
    _run_module(package, version_directory)
    importlib.import_module(name.rpartition(".")[0])
    spec = importlib.util.spec_from_loader(name, _UncachedLoader(name, str(file)))
    return _run_module(spec, file)


def _run_module(spec: machinery.ModuleSpec | None, path: Path) -> ModuleType:
    if spec is None:
        raise ImportError(f"cannot import {path}")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    if spec.loader:
        spec.loader.exec_module(module)
    return module
