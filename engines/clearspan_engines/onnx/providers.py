"""Turns the accelerators of Triton's ONNX backend into ONNX Runtime's execution providers.

Triton uses ONNX Runtime's C API, which takes "1" for true and the like. The Python binding has a
stricter parser of its own for TensorRT, so each value is parsed here and written as that wants it.
A key that is not listed here is passed on as it is, for ONNX Runtime to judge.
"""

import re
from collections.abc import Callable, Mapping

from ..sdk.parameters import switch, whole_number
from ..sdk.tensor_engine import TensorEngine
from .options import numbered_choice

CPU, CUDA, TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"
Providers = dict[str, dict[str, str]]  # This maps each provider's name to its options.
# A parser returns the value as ONNX Runtime wants it, or raises a ValueError that says what fits.
_Parsers = Mapping[str, Callable[[str], str]]


def _zero_or_one(text: str) -> str:
    return str(int(switch(text)))


def _true_or_false(text: str) -> str:
    return str(switch(text))


def _size(text: str) -> str:
    return str(whole_number(text))


def _integer(text: str) -> str:
    if not re.fullmatch("[+-]?[0-9]{1,9}", text):
        raise ValueError("an integer")
    return str(int(text))


def _precision(text: str) -> str:
    if text not in _PRECISIONS:
        raise ValueError(f"one of {', '.join(_PRECISIONS)}")
    return text


# These may also be among the model's own `parameters`.
_CUDA_PARAMETERS: _Parsers = {
    "cudnn_conv_algo_search": numbered_choice("EXHAUSTIVE", "HEURISTIC", "DEFAULT"),
    "arena_extend_strategy": numbered_choice("kNextPowerOfTwo", "kSameAsRequested"),
    "gpu_mem_limit": _size,
    "do_copy_in_default_stream": _zero_or_one,
}
_CUDA_SWITCHES = (
    "cudnn_conv1d_pad_to_nc1d", "cudnn_conv_use_max_workspace", "enable_cuda_graph", "enable_cudnn",
    "enable_skip_layer_norm_strict_mode", "fuse_conv_bias", "has_user_compute_stream",
    "prefer_nhwc", "tunable_op_enable", "tunable_op_tuning_enable", "use_ep_level_unified_stream",
    "use_tf32",
)  # fmt: skip
_CUDA_PARSERS: _Parsers = {**_CUDA_PARAMETERS, **dict.fromkeys(_CUDA_SWITCHES, _zero_or_one)}

_TENSORRT_SWITCHES = (
    "int8_use_native_calibration_table", "trt_bf16_enable", "trt_build_heuristics_enable",
    "trt_context_memory_sharing_enable", "trt_cuda_graph_enable", "trt_detailed_build_log",
    "trt_dla_enable", "trt_dump_ep_context_model", "trt_dump_subgraphs", "trt_engine_cache_enable",
    "trt_engine_decryption_enable", "trt_engine_hw_compatible", "trt_force_sequential_engine_build",
    "trt_force_timing_cache", "trt_fp16_enable", "trt_int8_enable",
    "trt_int8_use_native_calibration_table", "trt_layer_norm_fp32_fallback", "trt_sparsity_enable",
    "trt_timing_cache_enable", "trt_weight_stripped_engine_enable",
)  # fmt: skip
_TENSORRT_INTEGERS = (
    "trt_auxiliary_streams", "trt_builder_optimization_level", "trt_dla_core",
    "trt_ep_context_embed_mode", "trt_max_partition_iterations", "trt_min_subgraph_size",
)  # fmt: skip
_TENSORRT_PARSERS: _Parsers = {
    **dict.fromkeys(_TENSORRT_SWITCHES, _true_or_false),
    **dict.fromkeys(_TENSORRT_INTEGERS, _integer),
    **dict.fromkeys(("max_workspace_size_bytes", "trt_max_workspace_size"), _size),
    "precision_mode": _precision,
}
_TENSORRT_NAMES = {
    "max_workspace_size_bytes": "trt_max_workspace_size",
    "int8_calibration_table_name": "trt_int8_calibration_table_name",
    "int8_use_native_calibration_table": "trt_int8_use_native_calibration_table",
}
_PRECISIONS: dict[str, dict[str, str]] = {
    "FP32": {},
    "FP16": {"trt_fp16_enable": "True"},
    "BF16": {"trt_bf16_enable": "True"},
    "INT8": {"trt_int8_enable": "True"},
}

_NO_GRAPHS = (
    "remove it; a CUDA graph replays one run's addresses and shapes, so it would ignore the inputs "
    "of later batches"
)
_NO_ADDRESSES = "remove it; a config cannot name a stream or a function of the worker's process"
# These options are never passed on. Each maps to the hint for it.
_WITHHELD = {
    **dict.fromkeys(("enable_cuda_graph", "trt_cuda_graph_enable"), _NO_GRAPHS),
    **dict.fromkeys(("has_user_compute_stream", "user_compute_stream"), _NO_ADDRESSES),
    **{f"gpu_external_{name}": _NO_ADDRESSES for name in ("alloc", "free", "empty_cache")},
}


def wanted_providers(engine: TensorEngine) -> Providers:
    """Return the execution providers that the config asks for, the most preferred first."""
    load = engine.load
    accelerators = load.config.get("optimization", {}).get("execution_accelerators", {})
    for accelerator in accelerators.get("cpu_execution_accelerator", ()):
        hint = "remove it; on the CPU, only ONNX Runtime's default provider is used"
        engine.parameters.warn_ignored(accelerator["name"], hint)
    device = {"device_id": str(load.device_id)}
    providers: Providers = {}
    cuda: dict[str, str] = {}
    for accelerator in accelerators.get("gpu_execution_accelerator", ()):
        name, given = accelerator["name"], accelerator.get("parameters", {})
        if name == "tensorrt":
            options = _parse(engine, name, given, _TENSORRT_PARSERS)
            precision = _PRECISIONS[options.pop("precision_mode", "FP32")]
            renamed = {_TENSORRT_NAMES.get(key, key): value for key, value in options.items()}
            providers[TENSORRT] = renamed | precision | device
        elif name == "cuda":
            cuda |= _parse(engine, name, given, _CUDA_PARSERS)
        else:
            reason = f"there is no GPU execution accelerator `{name}`"
            raise engine.load_fault(reason, "name `tensorrt` or `cuda`")
    # As in Triton, a parameter of the model wins over the accelerator's.
    for key, parse in _CUDA_PARAMETERS.items():
        if value := engine.parameters.get(key, parse, ""):
            cuda[key] = value
    return (providers | {CUDA: cuda | device} if load.device_kind == "GPU" else {}) | {CPU: {}}


def _parse(
    engine: TensorEngine, accelerator: str, given: dict[str, str], parsers: _Parsers
) -> dict[str, str]:
    """Return an accelerator's parameters as ONNX Runtime wants them, or raise Fault."""
    options = {}
    for key, text in given.items():
        if not text:  # Triton skips an empty value, which ONNX Runtime would refuse.
            continue
        try:
            value = parsers.get(key, str)(text)
        except ValueError as error:
            reason = f"`{key}` of its `{accelerator}` accelerator is `{text}`"
            raise engine.load_fault(reason, f"make it {error}", field=key) from None
        if key not in _WITHHELD:
            options[key] = value
        elif value not in ("0", "False") and engine.load.device_kind == "GPU":
            engine.parameters.warn_ignored(key, _WITHHELD[key])
    return options
