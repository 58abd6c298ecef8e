"""Finds the models that a model may call, from its files alone."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from ..repository import layout
from ..repository.model_source import ModelSource

_QUOTED = re.compile(r"""["']([^"'\s]+)["']""")
_MAX_SEARCHED_FILES = 200


def named_callees(model: ModelSource) -> list[str]:
    """List an ensemble's steps, or the models that a Python model's code or parameters name."""
    if model.engine != "python":
        return [step.model_name for step in model.config.ensemble_scheduling.step]
    code = "\n".join(_python_sources(model.directory))
    if "InferenceRequest" not in code:
        return []
    values = (parameter.string_value for parameter in model.config.parameters.values())
    words = {*_QUOTED.findall(code), *values}
    beside = layout.model_directories(model.directory.parent)
    return [folder.name for folder in beside if folder.name in words]


def _python_sources(directory: Path) -> Iterator[str]:
    for file in islice(directory.glob("**/*.py"), _MAX_SEARCHED_FILES):
        with suppress(OSError):
            yield file.read_text(errors="replace")
