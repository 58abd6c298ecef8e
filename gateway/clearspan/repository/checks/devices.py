"""Checks a model's instance groups against the GPUs of this machine."""

from collections.abc import Iterator

from clearspan_engines.findings.catalogue.configs import CONFIG_INVALID, GPU_MISSING
from clearspan_engines.findings.finding import Finding

from ..model_source import ModelSource


def check_devices(source: ModelSource) -> Iterator[Finding]:
    """Report GPUs that are asked for but absent, and `gpus` in a group of another kind."""
    if not (source.engine and source.has_workers):
        return
    gpus, model = source.options.gpus.visible, f"model `{source.name}`"
    groups = list(enumerate(source.config.instance_group))
    on_gpu = [(index, group) for index, group in groups if group.kind == group.KIND_GPU]
    if on_gpu and not gpus:
        required, problem = source.options.require_gpu, source.options.gpus.problem
        lead = (
            f"{model} cannot use a GPU"
            if problem
            else f"{model} asks for KIND_GPU, but this machine has no GPU"
        )
        yield source.finding(
            GPU_MISSING,
            ("instance_group", on_gpu[0][0], "kind"),
            lead + ("" if required else ", so it runs on the CPU") + (problem and f"; {problem}"),
            "check `nvidia-smi`, CUDA_VISIBLE_DEVICES and the container's `--gpus`; "
            + ("without --require-gpu it runs on the CPU" if required else "or write KIND_CPU"),
            severity="error" if required else "warning",
        )
    for index, group in groups:
        path = ("instance_group", index, "gpus")
        if group.gpus and group.kind != group.KIND_GPU:
            message = f"{model} lists `gpus` in a group of {group.Kind.Name(group.kind)}"
            yield source.finding(CONFIG_INVALID, path, message, "remove `gpus`, or write KIND_GPU")
        elif gpus and (absent := [gpu for gpu in group.gpus if not 0 <= gpu < gpus]):
            message = f"{model} asks for GPU {absent[0]}, but this machine has {gpus}"
            hint = f"list only GPUs from 0 to {gpus - 1}, or remove `gpus` to use them all"
            yield source.finding(GPU_MISSING, path, message, hint, severity="error")
