"""Fills in Triton's defaults for what a config leaves out, since clients and models read them."""

from collections.abc import Collection

from ..gpus import Gpus
from .backends import default_filename, infer_backend
from .schema import Message, ModelConfig
from .vllm import complete_vllm_config

_SEQUENCE_IDLE_MICROSECONDS = 1_000_000
_ONNX_CPU_INSTANCES = 2


def fill_backend(config: ModelConfig, version_files: Collection[str]) -> str:
    """Fill in the backend, platform and model file, and return the engine, if we have one."""
    if config.HasField("ensemble_scheduling") and not (config.platform or config.backend):
        config.platform = "ensemble"
    if config.platform == "ensemble":
        return "ensemble"
    backend = infer_backend(config, version_files)
    if backend is None:
        return ""
    config.backend = backend.name
    config.platform = config.platform or backend.platform
    if not config.default_model_filename:
        config.default_model_filename = default_filename(backend, version_files)
    if backend.engine == "vllm":
        complete_vllm_config(config)
    return backend.engine


def fill_defaults(config: ModelConfig, name: str, gpus: Gpus, require_gpu: bool = False) -> None:
    """Fill in every default but the backend. Doing it again changes nothing."""
    config.name = config.name or name
    if not config.version_policy.WhichOneof("policy_choice"):
        config.version_policy.latest.num_versions = 1
    if config.HasField("dynamic_batching"):
        _prefer_full_batches(config.dynamic_batching, config.max_batch_size)
    if config.HasField("sequence_batching"):
        sequences = config.sequence_batching
        if not sequences.max_sequence_idle_microseconds:
            sequences.max_sequence_idle_microseconds = _SEQUENCE_IDLE_MICROSECONDS
        if sequences.HasField("oldest"):
            _prefer_full_batches(sequences.oldest, config.max_batch_size)
    if config.platform == "ensemble":
        config.model_transaction_policy.SetInParent()  # Its steps decide `decoupled`, at load.
    elif config.backend != "remote":  # A remote model has no workers here.
        for pinned in ("input_pinned_memory", "output_pinned_memory"):
            if not config.optimization.HasField(pinned):
                getattr(config.optimization, pinned).enable = True
        _fill_instance_groups(config, gpus, require_gpu)


def _prefer_full_batches(batcher: Message, max_batch_size: int) -> None:
    if max_batch_size > 0 and not batcher.preferred_batch_size:
        batcher.preferred_batch_size.append(max_batch_size)


def _fill_instance_groups(config: ModelConfig, gpus: Gpus, require_gpu: bool) -> None:
    # A broken driver may hide GPUs, and a model must not leave them for the CPU without a finding.
    # A container that was given no GPU has no driver at all, which only --require-gpu can reveal.
    prefers_gpu = gpus.visible or gpus.problem or require_gpu
    if not config.instance_group:
        config.instance_group.add(name=config.name)
    for index, group in enumerate(config.instance_group):
        group.name = group.name or f"{config.name}_{index}"
        if group.kind == group.KIND_AUTO:
            group.kind = group.KIND_GPU if prefers_gpu or group.gpus else group.KIND_CPU
        if group.count < 1:
            onnx_on_cpu = config.backend == "onnxruntime" and group.kind == group.KIND_CPU
            group.count = _ONNX_CPU_INSTANCES if onnx_on_cpu else 1
        if group.kind == group.KIND_GPU and not group.gpus:
            group.gpus.extend(range(gpus.visible))


def move_to_cpu(config: ModelConfig) -> None:
    """Turn each KIND_GPU group into a KIND_CPU one, for a machine that has no GPU."""
    for group in config.instance_group:
        if group.kind == group.KIND_GPU:
            group.kind = group.KIND_CPU
            group.ClearField("gpus")
