"""The other names by which OpenAI clients may ask for a model.

Those clients send the name that `vllm serve` was given, such as `HuggingFaceTB/SmolLM2-135M`,
which cannot be a folder's name. Aliases are kept in two parameters of the config. So any kind of
model can declare them, and a gateway learns a node's when it copies that node's config.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from clearspan_engines.checks.model_json import ModelJson
from clearspan_engines.findings.finding import Fault
from clearspan_engines.protocol.signature import Signature

from .config.schema import ModelConfig
from .model_source import ModelSource

NAMES_PARAMETER = "CLEARSPAN_OPENAI_NAMES"
ADAPTERS_PARAMETER = "CLEARSPAN_OPENAI_ADAPTERS"
ALIAS_PARAMETERS = (NAMES_PARAMETER, ADAPTERS_PARAMETER)


@dataclass(frozen=True)
class Aliases:
    """The names that stand for a model itself, and those of its LoRA adapters."""

    names: tuple[str, ...] = ()
    adapters: tuple[str, ...] = ()

    def __contains__(self, name: str) -> bool:
        return name in self.names or name in self.adapters


def is_language_model(signature: Signature) -> bool:
    """Say whether a model has the tensors through which the OpenAI routes call it."""
    takes = {"text_input", "return_num_input_tokens"} <= signature.inputs.keys()
    return takes and "text_output" in signature.outputs


def aliases_in(config: ModelConfig) -> Aliases:
    return Aliases(_read(config, NAMES_PARAMETER), _read(config, ADAPTERS_PARAMETER))


def add_vllm_aliases(source: ModelSource) -> None:
    """Put the names from the newest version's model.json and multi_lora.json in the config."""
    version = max(source.versions, default=1)
    file = source.model_file(version)
    if not file.is_file():  # Reading a pipe would never end.
        return
    with suppress(Fault):  # The worker reports a file that cannot be used.
        model_json = ModelJson(file, file.name, source.name, str(version))
        _add(source.config, NAMES_PARAMETER, _as_names(model_json.values.get("served_model_name")))
        _add(source.config, ADAPTERS_PARAMETER, tuple(model_json.adapters))


def copy_aliases(theirs: ModelConfig, ours: ModelConfig) -> None:
    """Give a remote model its node's aliases, apart from a kind that it declares itself."""
    for key in ALIAS_PARAMETERS:
        if key not in ours.parameters:
            _add(ours, key, _read(theirs, key))


def _read(config: ModelConfig, key: str) -> tuple[str, ...]:
    """Read a parameter that holds one name, or a JSON list of them."""
    text = config.parameters[key].string_value if key in config.parameters else ""
    with suppress(ValueError, RecursionError):
        if isinstance(listed := json.loads(text), list):
            return _as_names(listed)
    return _as_names(text)


def _add(config: ModelConfig, key: str, names: tuple[str, ...]) -> None:
    if names:
        config.parameters[key].string_value = json.dumps(_as_names([*names, *_read(config, key)]))


def _as_names(value: Any) -> tuple[str, ...]:
    items = value if isinstance(value, list) else [value]
    names = (item for item in items if isinstance(item, str) and item and item.isprintable())
    return tuple(dict.fromkeys(names))
