"""Checks the keys of model.json against the arguments of the installed vLLM."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from ..sdk import Code, Fault, Finding, name_list, near_match
from ..sdk.codes import CONFIG_INVALID, SETTING_IGNORED
from ..sdk.llm import LISTENER_KEYS, ModelJson, as_flag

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
# Like LISTENER_KEYS, these configure vLLM's own HTTP server, but they are safe to drop.
_WITHOUT_EFFECT = (
    "allow_credentials", "allowed_headers", "allowed_methods", "allowed_origins", "root_path",
    "enable_ssl_refresh", "ssl_ciphers", "grpc_port", "enable_tokenizer_info_endpoint",
    "h11_max_header_count", "h11_max_incomplete_event_size",
)  # fmt: skip
_FILES = ("model", "chat_template", "tool_parser_plugin", "reasoning_parser_plugin")
_LISTS = ("served_model_name", "allowed_media_domains")
# vLLM takes an empty list to allow every host, so it is given one that no URL can name.
_NO_HOST = "(none)"


def engine_arguments(
    model_json: ModelJson, types: Mapping[str, Any], report: Callable[[Finding], None]
) -> dict[str, Any]:
    """Return model.json as arguments of `vllm serve`, or raise Fault for a key that cannot be one.

    `types` holds the annotations of the arguments that this vLLM takes.
    """
    arguments = {}
    for key, value in model_json.values.items():
        if key in LISTENER_KEYS:
            problem = f"sets `{key}`, but clients connect to clearspan, and not to vLLM"
            hint = f"remove it, and use {LISTENER_KEYS[key]}"
            raise Fault(_about_key(model_json, CONFIG_INVALID, key, problem, hint))
        if key in _WITHOUT_EFFECT:
            problem = f"sets `{key}`, which only vLLM's own HTTP server uses, so it is dropped"
            report(_about_key(model_json, SETTING_IGNORED, key, problem, _NO_EFFECT))
        elif key in types:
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
    for key in _FILES:
        if isinstance(arguments.get(key), str):
            arguments[key] = model_json.locate(arguments[key])
    for key in _LISTS:
        if isinstance(arguments.get(key), str):
            arguments[key] = [arguments[key]]
    arguments.pop("lora_modules", None)  # These are among the adapters of `model_json`.
    return arguments


def with_defaults(arguments: dict[str, Any], model: str, hosts: Collection[str]) -> dict[str, Any]:
    """Add the model's name, and the hosts that --media-host allows."""
    allowed = [host.lower() for host in (*hosts, *(arguments.get("allowed_media_domains") or ()))]
    return {"use_tqdm_on_load": False, **arguments} | {
        "served_model_name": arguments.get("served_model_name") or [model],
        "allowed_media_domains": allowed or [_NO_HOST],
    }


def check_tool_parser(model_json: ModelJson, known: Collection[str]) -> None:
    """Raise Fault for a fault in the choice of parser, which vLLM would find after the load."""
    name = model_json.values.get("tool_call_parser")
    if name is None and as_flag(model_json.values.get("enable_auto_tool_choice")) is True:
        key, problem = "enable_auto_tool_choice", "enables tools, but sets no `tool_call_parser`"
    elif name is not None and name not in known:
        key, problem = "tool_call_parser", f"names the unknown tool parser `{str(name)[:200]}`"
    else:
        return
    meant = name and near_match(str(name), known)
    hint = f"did you mean `{meant}`?" if meant else f"choose one of {name_list(known, 100)}"
    raise Fault(_about_key(model_json, CONFIG_INVALID, key, problem, hint))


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
