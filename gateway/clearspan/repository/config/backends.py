"""Triton's backends: how a config or a folder names each, and which of our engines runs it."""

import ast
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from .schema import ModelConfig

REMOTE_ADVICE = (
    'keep it on a Triton server, and call it from here with `backend: "remote"` and an `endpoint` '
    "parameter"
)
EXPORT_ADVICE = "export it to ONNX, or run it from a Python model (`1/model.py`)"


@dataclass(frozen=True)
class Backend:
    """A backend of Triton's, with one kind of model file that it reads."""

    name: str
    filename: str
    platform: str = ""
    engine: str = ""  # This is empty if clearspan has no engine for it.
    advice: str = EXPORT_ADVICE  # If there is no engine, this says how to run the model here.


_USE_ONNX_SOURCE = 'serve the ONNX file that it was built from, with `backend: "onnxruntime"`'
_USE_VLLM = 'serve the weights with `backend: "vllm"`, or from a decoupled Python model'
# As in Triton, the first match wins: a Python model often has its weights beside it.
BACKENDS = (
    Backend("tensorflow", "model.savedmodel", "tensorflow_savedmodel"),
    Backend("tensorflow", "model.graphdef", "tensorflow_graphdef"),
    Backend("tensorrt", "model.plan", "tensorrt_plan", advice=_USE_ONNX_SOURCE),
    Backend("onnxruntime", "model.onnx", "onnxruntime_onnx", engine="onnx"),
    Backend("openvino", "model.xml"),
    Backend("pytorch", "model.pt", "pytorch_libtorch", engine="torch"),
    Backend("pytorch", "model.pt2", "pytorch_libtorch", engine="torch"),
    Backend("python", "model.py", engine="python"),
    Backend("vllm", "model.json", engine="vllm"),
    Backend("tensorrtllm", "", advice=_USE_VLLM),
    Backend("remote", "", engine="remote"),
)


def backend_named(name: str) -> Backend | None:
    return next((backend for backend in BACKENDS if backend.name == name), None)


def infer_backend(config: ModelConfig, version_files: Collection[str]) -> Backend | None:
    """Return the backend that a config names or implies, or else that a version's files imply."""
    if config.backend:
        return backend_named(config.backend)
    if config.platform:
        matches = (backend for backend in BACKENDS if backend.platform == config.platform)
    elif suffix := Path(config.default_model_filename).suffix:
        matches = (backend for backend in BACKENDS if backend.filename.endswith(suffix))
    else:
        matches = (backend for backend in BACKENDS if backend.filename in version_files)
    return next(matches, None)


def default_filename(backend: Backend, version_files: Collection[str]) -> str:
    """Return a backend's model file. If it reads several kinds, prefer one that is present."""
    same = (backend.name, backend.platform)
    kinds = (other.filename for other in BACKENDS if (other.name, other.platform) == same)
    return next((filename for filename in kinds if filename in version_files), backend.filename)


def may_auto_complete(config: ModelConfig, model_file: Path) -> bool:
    """Whether loading the model may add to its config. When in doubt, the answer is yes."""
    if config.backend == "python":
        return _may_define_hook(model_file)
    if config.backend == "pytorch":
        return False
    tensors = [*config.input, *config.output]
    return not (config.input and config.output and all(t.data_type and t.dims for t in tensors))


def parse_python(path: Path) -> ast.Module:
    """Parse a Python file without running it. Raises OSError or SyntaxError."""
    if not path.is_file():  # Reading a pipe would never end.
        raise FileNotFoundError(path)
    with warnings.catch_warnings(action="ignore"):
        try:
            return ast.parse(path.read_bytes())
        except (ValueError, RecursionError, MemoryError) as error:
            raise SyntaxError(str(error)) from error


def _may_define_hook(model_file: Path) -> bool:
    try:
        module = parse_python(model_file)
        if b"auto_complete_config" in model_file.read_bytes():
            return True
    except (OSError, SyntaxError):
        return True
    # A class that is imported, derived or decorated may get the hook from another file.
    return not any(
        isinstance(node, ast.ClassDef)
        and node.name == "TritonPythonModel"
        and not (node.bases or node.keywords or node.decorator_list)
        for node in module.body
    )
