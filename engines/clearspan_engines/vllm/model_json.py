"""Reads model.json and multi_lora.json, the two files of a vLLM model's version folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..contract.catalogue.configs import CONFIG_INVALID, FILE_INVALID, FILE_MISSING, SETTING_IGNORED
from ..contract.findings import Code, Fault, Finding, near_match
from ..worker.desk import Desk

_NO_EFFECT = "remove it"
_STRUCTURED = 'use `"structured_outputs_config": {"backend": ...}`'
_SPECULATIVE = "use `speculative_config`"
# Keys that repositories written for an older vLLM carry, each with what to do about it.
_RETIRED = {
    "cuda_graph_sizes": "use `cudagraph_capture_sizes`",
    "device": "remove it: the build of vLLM decides the device",
    "disable_async_output_proc": _NO_EFFECT,
    "disable_cascade_attn": _NO_EFFECT,
    "disable_log_requests": "remove it: requests are logged only with `enable_log_requests`",
    "disable_mm_preprocessor_cache": 'use `"mm_processor_cache_gb": 0`',
    "engine_use_ray": _NO_EFFECT,
    "guided_decoding_backend": _STRUCTURED,
    "lora_extra_vocab_size": _NO_EFFECT,
    "max_context_len_to_capture": _NO_EFFECT,
    "max_seq_len_to_capture": _NO_EFFECT,
    "multi_step_stream_outputs": _NO_EFFECT,
    "num_scheduler_steps": _NO_EFFECT,
    "num_speculative_tokens": _SPECULATIVE,
    "preemption_mode": _NO_EFFECT,
    "scheduler_delay_factor": _NO_EFFECT,
    "speculative_model": _SPECULATIVE,
    "swap_space": _NO_EFFECT,
    "task": 'for embeddings, use `"runner": "pooling"`',
    "tokenizer_pool_extra_config": _NO_EFFECT,
    "tokenizer_pool_size": _NO_EFFECT,
    "tokenizer_pool_type": _NO_EFFECT,
    "use_v2_block_manager": _NO_EFFECT,
    "worker_use_ray": 'use `"distributed_executor_backend": "ray"`',
}


class ModelJson:
    """The methods raise Fault."""

    def __init__(self, desk: Desk, file: Path) -> None:
        self._desk = desk
        self._file = file
        self.adapters_file = file.with_name("multi_lora.json")
        self._values = self._read(file)
        if not isinstance(self._values.get("model"), str):
            hint = "set it to a Hugging Face model's name, or to a folder of weights"
            raise Fault(self._finding(CONFIG_INVALID, file, "has no `model`", hint))

    def engine_arguments(self, types: Mapping[str, Any]) -> dict[str, Any]:
        """`types` are the annotations of the arguments that the installed vLLM takes."""
        arguments = {}
        for key, value in self._values.items():
            if key in types:
                arguments[key] = _as_flag(value) if "bool" in str(types[key]) else value
            elif key in _RETIRED:
                problem = f"sets `{key}`, which vLLM has retired, so it is dropped"
                self._desk.report(self._about_key(SETTING_IGNORED, key, problem, _RETIRED[key]))
            else:
                meant = near_match(key, types)
                hint = f"did you mean `{meant}`?" if meant else "see vLLM's engine arguments"
                problem = f"sets `{key[:200]}`, which is not an engine argument of this vLLM"
                raise Fault(self._about_key(CONFIG_INVALID, key, problem, hint, near_match=meant))
        arguments["model"] = self._locate(arguments["model"])
        return arguments

    def check_one_device(self) -> None:
        for key in ("tensor_parallel_size", "pipeline_parallel_size"):
            if str(self._values.get(key, 1)) != "1":
                problem = f"sets `{key}`, but an instance of KIND_GPU has only one GPU"
                hint = "use `instance_group [ { kind: KIND_MODEL } ]` in config.pbtxt"
                raise Fault(self._about_key(CONFIG_INVALID, key, problem, hint))

    def adapters(self) -> dict[str, str]:
        """The LoRA adapters' folders by name. There are none while LoRA is off."""
        if _as_flag(self._values.get("enable_lora")) is not True:
            return {}
        folders = self._read(self.adapters_file)
        for name, folder in folders.items():
            if not isinstance(folder, str):
                hint = 'write it as {"name": "folder"}'
                problem = f"gives no folder for the adapter `{name}`"
                raise Fault(self._finding(FILE_INVALID, self.adapters_file, problem, hint))
        return {name: self._locate(folder) for name, folder in folders.items()}

    def _locate(self, name: str) -> str:
        """A relative path may also start at the version's folder, so a model can be moved whole."""
        beside = self._file.parent / name
        return str(beside) if not Path(name).exists() and beside.exists() else name

    def _read(self, file: Path) -> dict[str, Any]:
        try:
            values = json.loads(file.read_bytes())
        except FileNotFoundError:
            hint = 'add it, as {"name": "folder"}, or remove `enable_lora` from model.json'
            raise Fault(self._finding(FILE_MISSING, file, "is not there", hint)) from None
        except (OSError, ValueError) as error:
            problem, line = f"cannot be read as JSON: {error}", getattr(error, "lineno", 0)
            hint = "JSON has no comments, no trailing commas, and `true` in lower case"
            raise Fault(self._finding(FILE_INVALID, file, problem, hint, line)) from None
        if not isinstance(values, dict):
            hint = 'write it as {"key": value}'
            raise Fault(self._finding(FILE_INVALID, file, "is not a JSON object", hint))
        return values

    def _about_key(self, code: Code, key: str, problem: str, hint: str, **context: Any) -> Finding:
        lines = self._file.read_text(errors="replace").splitlines()
        line = next((number for number, text in enumerate(lines, 1) if f'"{key}"' in text), 0)
        return self._finding(code, self._file, problem, hint, line, setting=key, **context)

    def _finding(
        self, code: Code, file: Path, problem: str, hint: str, line: int = 0, **context: Any
    ) -> Finding:
        where = self._desk.places.show_file(file) + (f":{line}" if line else "")
        message = f"{file.name} of model `{self._desk.model}` {problem}"
        return self._desk.finding(code, message, hint, where=where, **context)


def _as_flag(value: Any) -> Any:
    """Triton's own examples quote their booleans, and to Python "false" is true."""
    flags = {"true": True, "false": False}
    return flags.get(value.lower(), value) if isinstance(value, str) else value
