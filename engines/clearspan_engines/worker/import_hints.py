"""Hints for a module or a native library that cannot be loaded, which no edit of that line cures.

A hint never quotes the exception, since --redact keeps hints. It names only files of the model's
folder, and the packages in the tables here.
"""

import re
import sys
from pathlib import Path

from ..findings.nearby import find_file, visible_names
from ..findings.places import is_models_file
from ..protocol.frames import Load

# These packages are installed under a name that their import does not reveal.
_DISTRIBUTIONS = {
    "bs4": "beautifulsoup4",
    "cv2": "opencv-python-headless",
    "dateutil": "python-dateutil",
    "faiss": "faiss-cpu",
    "PIL": "pillow",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
}
_MISSING_LIBRARY = re.compile(r"([^\s/:]+): cannot open shared object file")
_LIBRARY_SOURCES = {
    r"libGL\.|libglib|libgthread": "install the system packages `libgl1` and `libglib2.0-0` or, "
    "for OpenCV, use `opencv-python-headless`",
    r"libgomp": "install the system package `libgomp1`",
    r"libsndfile": "install the system package `libsndfile1`",
    r"libcuda\.|libnvidia-": "that library comes with NVIDIA's driver: give the container a GPU "
    "(`--gpus`), or install the package's build for the CPU",
    r"libcu(dart|dnn|blas|fft|rand|solver|sparse|pti)|libnccl|libnv": "install the CUDA libraries "
    "of the version in that name, and list their folder in LD_LIBRARY_PATH; or install the "
    "package's build for the CUDA that is here",
}
_MISMATCHES = {
    r"version [`'](GLIBCXX|CXXABI)_": "the package needs a newer libstdc++ than the one that was "
    "loaded: install one (`libstdcxx-ng` with conda), or build the package on this system",
    r"version [`']GLIBC_": "the package was built for a newer glibc than this system has: use a "
    "newer base image, or build the package on this one",
    r"undefined symbol": "a compiled extension was built against another version of a library "
    "that it uses, or of Python: reinstall or rebuild it against the versions installed now",
    r"invalid ELF header|wrong ELF class|file too short": "that file is not a library for this "
    "machine: rebuild it here or, if it is a Git LFS pointer, run `git lfs pull`",
    r"numpy\.\w*core\.multiarray failed to import|numpy\.dtype size changed|_ARRAY_API not found": (
        "a compiled package was built for another major version of numpy: upgrade that package, "
        "or install the numpy that it was built for"
    ),
}


def import_hint(error: BaseException, text: str, load: Load, *, is_loading: bool) -> str | None:
    """Return the hint for a failed import or `dlopen`, or None if `error` is neither."""
    environment = _environment(load, is_loading=is_loading)
    if isinstance(error, ModuleNotFoundError):
        return _missing_module(error.name or "", load, environment)
    is_numpy_abi = isinstance(error, ValueError) and text.startswith("numpy.dtype size changed")
    if not (isinstance(error, (ImportError, OSError)) or is_numpy_abi):
        return None
    if missing := _MISSING_LIBRARY.search(text):
        return _missing_library(missing[1], load)
    if hint := _look_up(_MISMATCHES, text):
        return hint
    if isinstance(error, ImportError) and text.startswith("cannot import name"):
        return _missing_name(error, text, load, environment)
    return None


def _missing_module(name: str, load: Load, environment: str) -> str:
    package, _, submodule = name.partition(".")
    if submodule and (parent := sys.modules.get(package)) is not None:
        place = getattr(parent, "__file__", None) or next(iter(getattr(parent, "__path__", ())), "")
        if is_models_file(place, load.directory):
            return (
                f"that name resolves to {load.label}{place[len(load.directory) :]}: add the module "
                "there or, if an installed package was meant, rename the model's own"
            )
        if package in sys.stdlib_module_names:
            return f"the standard library of Python {_python_version()} has no such module"
        return _other_version("module", environment)
    if found := _find_module(package, load):
        return (
            f"there is {load.label}/{found}, but imports do not search that folder: move it to "
            f"{load.label}/{load.version}, or add its folder to `sys.path`"
        )
    if distribution := _DISTRIBUTIONS.get(package):
        return f"install `{distribution}` {environment}"
    return (
        f"install that package {environment} or, if it is your own module, put it beside "
        f"model.py in {load.label}/{load.version}"
    )


def _find_module(name: str, load: Load) -> str | None:
    root = Path(load.directory)
    found = find_file(root, (f"{name}.py", name), load.version)
    # A folder of data may share its name with a package, as `tokenizers` often does.
    is_code = found and any(n.endswith(".py") for n in (found, *visible_names(root / found)))
    return found if is_code else None


def _missing_name(error: ImportError, text: str, load: Load, environment: str) -> str | None:
    if "circular import" in text and not is_models_file(error.path or "", load.directory):
        return "reinstall that package, or rename any file of the model's that hides a package"
    if not error.path or is_models_file(error.path, load.directory):
        return None
    return _other_version("name", environment)


def _missing_library(name: str, load: Load) -> str:
    if found := find_file(Path(load.directory), (name,), load.version):
        return (
            f"there is {load.label}/{found}, but the system's loader does not search that folder: "
            "load it first by its full path with `ctypes.CDLL`, or start the server with the "
            "folder in LD_LIBRARY_PATH"
        )
    return _look_up(_LIBRARY_SOURCES, name) or (
        "install the system package that has that library or, if it is on this machine, start the "
        "server with its folder in LD_LIBRARY_PATH"
    )


def _other_version(what: str, environment: str) -> str:
    return (
        f"the installed version of that package has no such {what}: check the spelling, or "
        f"install the version that the code was written for {environment}"
    )


def _environment(load: Load, *, is_loading: bool) -> str:
    # An archive is unpacked to a temporary folder, where installing anything would be in vain.
    if "EXECUTION_ENV_PATH" in load.config.get("parameters", {}):
        return "in the environment that EXECUTION_ENV_PATH names"
    # Only a failed load names the path, so that a model that serves never shows it to clients.
    return "in the server's Python environment" + (f" ({sys.executable})" if is_loading else "")


def _python_version() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"


def _look_up(hints: dict[str, str], text: str) -> str | None:
    return next((hint for pattern, hint in hints.items() if re.search(pattern, text)), None)
