"""Turns the settings of Triton's ONNX backend into session options and execution providers."""

from collections.abc import Callable
from typing import Any

from ..sdk.parameters import switch, whole_number
from ..sdk.tensor_engine import TensorEngine

CPU, CUDA, TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"
Providers = dict[str, dict[str, str]]  # This maps each provider's name to its options.

_OPTIMIZATION_LEVELS = {-1: "ORT_ENABLE_BASIC", 1: "ORT_ENABLE_EXTENDED", 2: "ORT_DISABLE_ALL"}
ARENA_SHRINKAGE = "memory.enable_memory_arena_shrinkage"
_SPINNING = "session.intra_op.allow_spinning"
_AFFINITIES = "session.intra_op_thread_affinities"
DENORMAL_AS_ZERO = "session.set_denormal_as_zero"
_FATAL_ONLY = 4


def _numbered(*names: str) -> Callable[[str], str]:
    """Make a parser for a choice that Triton takes by number, and ONNX Runtime by name."""
    by_number = {str(number): name for number, name in enumerate(names)}

    def parse(text: str) -> str:
        if text not in by_number and text not in names:
            raise ValueError(" or ".join(f"{key} ({name})" for key, name in by_number.items()))
        return by_number.get(text, text)

    return parse


_CUDA_SETTINGS: dict[str, Callable[[str], str]] = {
    "cudnn_conv_algo_search": _numbered("EXHAUSTIVE", "HEURISTIC", "DEFAULT"),
    "arena_extend_strategy": _numbered("kNextPowerOfTwo", "kSameAsRequested"),
    "gpu_mem_limit": lambda text: str(whole_number(text)),
    "do_copy_in_default_stream": lambda text: str(int(switch(text))),
}
_TENSORRT_NAMES = {
    "max_workspace_size_bytes": "trt_max_workspace_size",
    "int8_calibration_table_name": "trt_int8_calibration_table_name",
    "int8_use_native_calibration_table": "trt_int8_use_native_calibration_table",
}
_PRECISIONS = {"FP32": {}, "FP16": {"trt_fp16_enable": "True"}, "INT8": {"trt_int8_enable": "True"}}


def session_options(runtime: Any, engine: TensorEngine) -> Any:
    setting, config = engine.parameters.get, engine.load.config
    options = runtime.SessionOptions()
    options.intra_op_num_threads = _pool_size(engine)
    options.inter_op_num_threads = setting("inter_op_thread_count", whole_number, 0)
    options.enable_cpu_mem_arena = uses_arena(engine)
    options.enable_mem_pattern = setting("enable_mem_pattern", switch, True)
    mode = setting("execution_mode", _numbered("ORT_SEQUENTIAL", "ORT_PARALLEL"), "ORT_SEQUENTIAL")
    options.execution_mode = getattr(runtime.ExecutionMode, mode)
    level = config.get("optimization", {}).get("graph", {}).get("level")
    if name := _OPTIMIZATION_LEVELS.get(level):
        options.graph_optimization_level = getattr(runtime.GraphOptimizationLevel, name)
    instances = sum(group["count"] for group in config["instance_group"])
    if instances > 1 and _SPINNING not in engine.parameters.given:
        # An idle instance's threads would spin on the cores that a busy one needs.
        options.add_session_config_entry(_SPINNING, "0")
    for key in engine.parameters.given:
        if key.startswith("session."):
            options.add_session_config_entry(key, setting(key, str, ""))
    return options


def _pool_size(engine: TensorEngine) -> int:
    """Return the session's intra-op thread count, or 0 to leave that to ONNX Runtime."""
    load = engine.load
    # ONNX Runtime refuses a list of affinities unless it has one for each thread of the pool.
    is_pinned = _AFFINITIES in engine.parameters.given
    share = 0 if is_pinned else load.threads
    each = engine.parameters.get("intra_op_thread_count", whole_number, share)
    if is_pinned or not (each and load.shared_by):
        return each
    # The count includes the thread that calls `run`. A shared session has one such thread for each
    # instance, and one pool for all their other threads.
    return load.shared_by * (each - 1) + 1


def run_options(runtime: Any, engine: TensorEngine) -> Any:
    options = runtime.RunOptions()
    options.log_severity_level = _FATAL_ONLY  # A failed run is logged as a finding.
    if devices := engine.parameters.get(ARENA_SHRINKAGE, str, ""):
        options.add_run_config_entry(ARENA_SHRINKAGE, devices)
    return options


def uses_arena(engine: TensorEngine) -> bool:
    return engine.parameters.get("enable_mem_arena", switch, True)


def wanted_providers(engine: TensorEngine) -> Providers:
    """Return the execution providers that the config asks for, the most preferred first."""
    load = engine.load
    accelerators = load.config.get("optimization", {}).get("execution_accelerators", {})
    for accelerator in accelerators.get("cpu_execution_accelerator", ()):
        hint = "remove it; on the CPU, only ONNX Runtime's default provider is used"
        engine.parameters.warn_ignored(accelerator["name"], hint)
    device = {"device_id": str(load.device_id)}
    cuda = {key: engine.parameters.get(key, parse, "") for key, parse in _CUDA_SETTINGS.items()}
    cuda = device | {key: value for key, value in cuda.items() if value}
    providers: Providers = {}
    for accelerator in accelerators.get("gpu_execution_accelerator", ()):
        given = accelerator.get("parameters", {})
        if accelerator["name"] == "tensorrt":
            providers[TENSORRT] = _tensorrt_options(engine, given) | device
        elif accelerator["name"] == "cuda":
            cuda |= _cuda_options(engine, given) | device
        else:
            reason = f"there is no GPU execution accelerator `{accelerator['name']}`"
            raise engine.load_fault(reason, "name `tensorrt` or `cuda`")
    return (providers | {CUDA: cuda} if load.device_kind == "GPU" else {}) | {CPU: {}}


def _cuda_options(engine: TensorEngine, given: dict[str, str]) -> dict[str, str]:
    try:
        return {key: _CUDA_SETTINGS.get(key, str)(value) for key, value in given.items()}
    except ValueError as error:
        reason = f"a parameter of its `cuda` accelerator is not {error}"
        raise engine.load_fault(reason, f"check {', '.join(given)}") from None


def _tensorrt_options(engine: TensorEngine, given: dict[str, str]) -> dict[str, str]:
    options = {}
    for key, value in given.items():
        if key != "precision_mode":
            name = _TENSORRT_NAMES.get(key, key)
            is_switch = name.endswith(("_enable", "_calibration_table"))
            options[name] = {"1": "True", "0": "False"}.get(value, value) if is_switch else value
        elif value in _PRECISIONS:
            options |= _PRECISIONS[value]
        else:
            reason = f"TensorRT has no precision_mode `{value}`"
            raise engine.load_fault(reason, f"write one of {', '.join(_PRECISIONS)}")
    return options
