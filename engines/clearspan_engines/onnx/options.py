"""Turns the settings of Triton's ONNX backend into the options of a session and its runs."""

from collections.abc import Callable
from typing import Any

from ..sdk.parameters import switch, whole_number
from ..sdk.tensor_engine import TensorEngine

_OPTIMIZATION_LEVELS = {-1: "ORT_ENABLE_BASIC", 1: "ORT_ENABLE_EXTENDED", 2: "ORT_DISABLE_ALL"}
ARENA_SHRINKAGE = "memory.enable_memory_arena_shrinkage"
_SPINNING = "session.intra_op.allow_spinning"
_AFFINITIES = "session.intra_op_thread_affinities"
DENORMAL_AS_ZERO = "session.set_denormal_as_zero"
_FATAL_ONLY = 4


def numbered_choice(*names: str) -> Callable[[str], str]:
    """Make a parser for a choice that Triton takes by number, and ONNX Runtime by name."""
    by_number = {str(number): name for number, name in enumerate(names)}

    def parse(text: str) -> str:
        if text not in by_number and text not in names:
            raise ValueError(" or ".join(f"{key} ({name})" for key, name in by_number.items()))
        return by_number.get(text, text)

    return parse


def session_options(runtime: Any, engine: TensorEngine) -> Any:
    setting, config = engine.parameters.get, engine.load.config
    options = runtime.SessionOptions()
    options.intra_op_num_threads = _pool_size(engine)
    options.inter_op_num_threads = setting("inter_op_thread_count", whole_number, 0)
    options.enable_cpu_mem_arena = uses_arena(engine)
    options.enable_mem_pattern = setting("enable_mem_pattern", switch, True)
    modes = numbered_choice("ORT_SEQUENTIAL", "ORT_PARALLEL")
    mode = setting("execution_mode", modes, "ORT_SEQUENTIAL")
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


def run_options(runtime: Any, engine: TensorEngine, gpu: int | None) -> Any:
    options = runtime.RunOptions()
    options.log_severity_level = _FATAL_ONLY  # A failed run is logged as a finding.
    if devices := shrunk_arenas(engine.parameters.get(ARENA_SHRINKAGE, str, ""), gpu):
        options.add_run_config_entry(ARENA_SHRINKAGE, devices)
    return options


def shrunk_arenas(listed: str, gpu: int | None) -> str:
    """Make each GPU in a list such as "cpu:0;gpu:0" the session's own, or drop it if it has none.

    All instances have one config, and ONNX Runtime fails every run that names an arena it lacks.
    """
    own = "" if gpu is None else f"gpu:{gpu}"
    arenas = (own if each.partition(":")[0] == "gpu" else each for each in listed.split(";"))
    return ";".join(dict.fromkeys(filter(None, arenas)))


def uses_arena(engine: TensorEngine) -> bool:
    return engine.parameters.get("enable_mem_arena", switch, True)
