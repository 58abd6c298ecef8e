"""Reads model.json and multi_lora.json, the two files of a vLLM model's version folder.

This needs no vLLM, so `clearspan check` finds the same faults in them as a worker would.
"""

import json
import os
from pathlib import Path
from typing import Any

from ..findings.catalogue.configs import CONFIG_INVALID, FILE_INVALID, FILE_MISSING
from ..findings.finding import Code, Fault, Finding

# This key holds flags of `vllm serve`, as a list of words. Only `clearspan serve --llm` writes it.
COMMAND_LINE = "command_line"
# These arguments of `vllm serve` are about its own HTTP server. Each maps to what does that here.
LISTENER_KEYS = {
    "api_key": "--api-key",
    "host": "--http-address",
    "middleware": "a proxy in front of the server",
    "port": "--http-port",
    "ssl_ca_certs": "the TLS flags in docs/security.md",
    "ssl_cert_reqs": "the TLS flags in docs/security.md",
    "ssl_certfile": "the TLS flags in docs/security.md",
    "ssl_keyfile": "the TLS flags in docs/security.md",
    "uds": "--http-address and --http-port",
}


class ModelJson:
    """The contents of both files. Making one raises Fault if either cannot be used."""

    def __init__(self, file: Path, shown: str, model: str, version: str) -> None:
        """Read both files. `shown` is the path of model.json as messages give it."""
        self.file = file
        self.adapters_file = file.with_name("multi_lora.json")
        self._shown_folder = shown.removesuffix(file.name)
        self._model, self._version = model, version
        self.values = self._read(file)
        if not isinstance(self.values.get("model"), str):
            hint = "set it to a Hugging Face model's name, or to a folder of weights"
            raise Fault(self.finding(CONFIG_INVALID, file, "has no `model`", hint))
        # These are the folders of the LoRA adapters by name, from either file.
        self.adapters = self._read_adapters()

    def locate(self, name: str) -> str:
        """Resolve a path, which may be relative to the version's folder so that models can move."""
        beside = self.file.parent / name
        # Unlike `Path.exists`, this does not raise for a chat template that is given as its text.
        return str(beside) if not os.path.exists(name) and os.path.exists(beside) else name  # noqa: PTH110

    def finding(
        self, code: Code, file: Path, problem: str, hint: str, line: int = 0, **context: Any
    ) -> Finding:
        where = self._shown_folder + file.name + (f":{line}" if line else "")
        message = f"{file.name} of model `{self._model}` {problem}"
        return code(message, hint, model=self._model, version=self._version, where=where, **context)

    def _read_adapters(self) -> dict[str, str]:
        folders = self._read_lora_modules()
        is_enabled = as_flag(self.values.get("enable_lora")) is True
        if is_enabled and (not folders or self.adapters_file.exists()):
            folders |= self._read(self.adapters_file)
        for name, folder in folders.items():
            if not isinstance(folder, str):
                hint = 'write it as {"name": "folder"}'
                problem = f"gives no folder for the adapter `{name}`"
                raise Fault(self.finding(FILE_INVALID, self.adapters_file, problem, hint))
        return {name: self.locate(folder) for name, folder in folders.items()}

    def _read_lora_modules(self) -> dict[str, Any]:
        """Read the adapters as `vllm serve` lists them: `name=folder`, or `{"name", "path"}`."""
        modules, folders = self.values.get("lora_modules") or [], {}
        for module in modules if isinstance(modules, list) else [modules]:
            if isinstance(module, dict):
                name, folder = module.get("name"), module.get("path")
            else:
                name, _, folder = str(module).partition("=")
            if not (name and folder and isinstance(name, str) and isinstance(folder, str)):
                problem = "has an entry of `lora_modules` that lacks a name or a folder"
                hint = 'write it as ["name=folder"]'
                raise Fault(self.finding(CONFIG_INVALID, self.file, problem, hint))
            folders[name] = folder
        return folders

    def _read(self, file: Path) -> dict[str, Any]:
        try:
            values = json.loads(file.read_bytes())
        except FileNotFoundError:
            hint = 'add it, as {"name": "folder"}, or remove `enable_lora` from model.json'
            raise Fault(self.finding(FILE_MISSING, file, "is not there", hint)) from None
        except (OSError, ValueError, RecursionError) as error:
            problem, line = f"cannot be read as JSON: {error}", getattr(error, "lineno", 0)
            hint = "JSON has no comments, no trailing commas, and `true` in lower case"
            raise Fault(self.finding(FILE_INVALID, file, problem, hint, line)) from None
        if not isinstance(values, dict):
            hint = 'write it as {"key": value}'
            raise Fault(self.finding(FILE_INVALID, file, "is not a JSON object", hint))
        return values


def as_flag(value: Any) -> Any:
    """Turn "true" and "false" into booleans, because Triton's own examples quote them."""
    flags = {"true": True, "false": False}
    return flags.get(value.lower(), value) if isinstance(value, str) else value
