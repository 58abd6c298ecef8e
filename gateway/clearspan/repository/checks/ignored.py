"""Warns of settings that Triton acts on, but that have no effect here."""

from collections.abc import Iterator

from clearspan_engines.findings.catalogue.configs import SETTING_IGNORED
from clearspan_engines.findings.finding import Finding

from ...batching.policy import JOINING_ENGINES
from ..config.schema import Message, protocol_type
from ..model_source import ModelSource
from .messages import ENSEMBLE_HINT, ignored_parameter, parameter_finding

# Each field is given with the hint for it.
_IGNORED = {
    "model_repository_agents": "no agent runs, so do its work (checksums, decryption) beforehand",
    "cc_model_filenames": "`default_model_filename` is loaded on every GPU",
    "model_operations": "no custom operation library is loaded",
}
_IGNORED_UNLESS_JOINED = {
    "batch_input": "only ONNX and PyTorch models get these; read the shapes in `execute`",
    "batch_output": "only ONNX and PyTorch outputs are scattered; answer each request by itself",
}
_IGNORED_IN_GROUPS = {
    "rate_limiter": "instances never wait for shared resources; limit them with `count`",
    "secondary_devices": "the instances use only their main device",
}
_IGNORED_IN_ENSEMBLES = ("instance_group", "model_warmup", *_IGNORED_UNLESS_JOINED)
_IGNORED_IN_REMOTES = (*_IGNORED_IN_ENSEMBLES, "dynamic_batching")
_FORCE_CPU = "FORCE_CPU_ONLY_INPUT_TENSORS"


def check_ignored(source: ModelSource) -> Iterator[Finding]:
    if not source.engine:
        return
    hints = _IGNORED | ({} if source.engine in JOINING_ENGINES else _IGNORED_UNLESS_JOINED)
    if source.engine == "ensemble":
        hints |= dict.fromkeys(_IGNORED_IN_ENSEMBLES, ENSEMBLE_HINT)
    elif source.engine == "remote":
        hint = "the remote server does that; move it to the config there"
        hints |= dict.fromkeys(_IGNORED_IN_REMOTES, hint)

    def warn(part: Message, hints: dict[str, str], *path: str | int) -> Iterator[Finding]:
        present = {field.name for field, value in part.ListFields() if str(value)}
        for name, hint in hints.items():
            if name in present:
                message = f"`{name}` of model `{source.name}` has no effect"
                yield source.finding(SETTING_IGNORED, (*path, name), message, hint, field=name)

    yield from warn(source.config, hints)
    for index, group in enumerate(source.config.instance_group):
        yield from warn(group, _IGNORED_IN_GROUPS, "instance_group", index)
    if source.engine == "python":
        yield from _check_input_placement(source)


def _check_input_placement(source: ModelSource) -> Iterator[Finding]:
    """Inputs always arrive in host memory here, which is what Triton does for the value "yes"."""
    value = source.parameters.get(_FORCE_CPU, "yes")
    if value not in ("yes", "no"):
        problem = f"is `{value}`, for which Triton would refuse the model"
        hint = "remove it, or write `yes`: inputs always arrive in host memory"
        yield parameter_finding(source, SETTING_IGNORED, _FORCE_CPU, problem, hint)
    elif value == "no" and _could_get_gpu_inputs(source):
        hint = (
            "inputs always arrive in host memory, so move them in `execute`, as in "
            "`torch.from_dlpack(tensor).to(device)`, and remove the parameter"
        )
        yield ignored_parameter(source, _FORCE_CPU, hint)


def _could_get_gpu_inputs(source: ModelSource) -> bool:
    """Say whether Triton could leave an input on a GPU. It never does that with strings."""
    config = source.config
    # `clearspan check` may run far from the GPUs that the config asks for.
    asks_for_gpu = any(group.kind == group.KIND_GPU for group in config.instance_group)
    datatypes = {protocol_type(tensor.data_type) for tensor in config.input}
    return (asks_for_gpu or source.options.gpus.visible > 0) and datatypes != {"BYTES"}
