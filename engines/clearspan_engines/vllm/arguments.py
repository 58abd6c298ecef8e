"""Checks the keys of model.json against the engine arguments of the installed vLLM."""

from collections.abc import Callable, Mapping
from typing import Any

from ..sdk import Code, Fault, Finding, near_match
from ..sdk.codes import CONFIG_INVALID, SETTING_IGNORED
from ..sdk.llm import ModelJson, as_flag

_NO_EFFECT = "remove it"
_STRUCTURED = 'use `"structured_outputs_config": {"backend": ...}`'
_SPECULATIVE = "use `speculative_config`"
# Repositories that were written for an older vLLM have these keys. Each maps to its hint.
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


def engine_arguments(
    model_json: ModelJson, types: Mapping[str, Any], report: Callable[[Finding], None]
) -> dict[str, Any]:
    """Return model.json as engine arguments, or raise Fault for a key that vLLM never had.

    `types` holds the annotations of the arguments that this vLLM takes.
    """
    arguments = {}
    for key, value in model_json.values.items():
        if key in types:
            arguments[key] = as_flag(value) if "bool" in str(types[key]) else value
        elif key in _RETIRED:
            problem = f"sets `{key}`, which vLLM has retired, so it is dropped"
            report(_about_key(model_json, SETTING_IGNORED, key, problem, _RETIRED[key]))
        else:
            meant = near_match(key, types)
            hint = f"did you mean `{meant}`?" if meant else "see vLLM's engine arguments"
            problem = f"sets `{key[:200]}`, which is not an engine argument of this vLLM"
            raise Fault(
                _about_key(model_json, CONFIG_INVALID, key, problem, hint, near_match=meant)
            )
    arguments["model"] = model_json.locate(arguments["model"])
    return arguments


def check_one_device(model_json: ModelJson) -> None:
    """Raise Fault if the arguments need several GPUs."""
    for key in ("tensor_parallel_size", "pipeline_parallel_size"):
        if str(model_json.values.get(key, 1)) != "1":
            problem = f"sets `{key}`, but an instance of KIND_GPU has only one GPU"
            hint = "use `instance_group [ { kind: KIND_MODEL } ]` in config.pbtxt"
            raise Fault(_about_key(model_json, CONFIG_INVALID, key, problem, hint))


def _about_key(
    model_json: ModelJson, code: Code, key: str, problem: str, hint: str, **context: Any
) -> Finding:
    lines = model_json.file.read_text(errors="replace").splitlines()
    line = next((number for number, text in enumerate(lines, 1) if f'"{key}"' in text), 0)
    return model_json.finding(code, model_json.file, problem, hint, line, setting=key, **context)
