"""A model's view of the repository."""

from pathlib import Path

from ...sdk import queries
from . import _state
from ._errors import ask_gateway
from ._text import as_text


def get_model_dir() -> str:
    load = _state.worker.reporter.load
    return str(Path(load.directory, load.version))


def load_model(
    model_name: str, config: str = "", files: dict[str, bytes | str] | None = None
) -> None:
    contents = {
        as_text(path): data.encode() if isinstance(data, str) else bytes(memoryview(data))
        for path, data in (files or {}).items()
    }
    ask_gateway(
        queries.LoadModel(model=as_text(model_name), config=as_text(config), files=contents)
    )


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    ask_gateway(queries.UnloadModel(model=as_text(model_name), dependents=bool(unload_dependents)))


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    return bool(
        ask_gateway(queries.IsModelReady(model=as_text(model_name), version=as_text(model_version)))
    )
