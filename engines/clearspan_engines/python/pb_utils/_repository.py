"""A model's view of the repository."""

from pathlib import Path

from . import _state
from ._errors import ask_gateway


def get_model_dir() -> str:
    load = _state.desk.load
    return str(Path(load.directory, load.version))


def load_model(model_name: str, config: str = "", files: dict[str, bytes] | None = None) -> None:
    ask_gateway("load_model", model=str(model_name), config=config, files=dict(files or {}))


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    ask_gateway("unload_model", model=str(model_name), dependents=bool(unload_dependents))


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    return bool(ask_gateway("model_ready", model=str(model_name), version=str(model_version)))
