"""Checks a model's instance groups against the GPUs of this machine."""

from collections.abc import Iterator

from clearspan_engines.findings.catalogue.configs import CONFIG_INVALID, GPU_MISSING
from clearspan_engines.findings.finding import Finding

from ..model_source import ModelSource

_NO_GPU_HINT = "run `clearspan doctor`, and check CUDA_VISIBLE_DEVICES and the container's `--gpus`"


def check_devices(source: ModelSource) -> Iterator[Finding]:
    """Report GPUs that are asked for but absent, and `gpus` in a group of another kind."""
    if not (source.engine and source.has_workers):
        return
    gpus, model = source.options.gpus.visible, f"model `{source.name}`"
    groups = list(enumerate(source.config.instance_group))
    if not gpus:
        yield from _check_without_gpus(source)
    for index, group in groups:
        path = ("instance_group", index, "gpus")
        if group.gpus and group.kind != group.KIND_GPU:
            message = f"{model} lists `gpus` in a group of {group.Kind.Name(group.kind)}"
            yield source.finding(CONFIG_INVALID, path, message, "remove `gpus`, or write KIND_GPU")
        elif gpus and (absent := [gpu for gpu in group.gpus if not 0 <= gpu < gpus]):
            message = f"{model} asks for GPU {absent[0]}, but this machine has {gpus}"
            hint = f"list only GPUs from 0 to {gpus - 1}, or remove `gpus` to use them all"
            yield source.finding(GPU_MISSING, path, message, hint, severity="error")


def _check_without_gpus(source: ModelSource) -> Iterator[Finding]:
    """Report the first group that would have used a GPU, if there were one."""
    gpus, required = source.options.gpus, source.options.require_gpu
    # A KIND_MODEL instance chooses its own device, and most choose the CPU without a word.
    expects_gpu = required or bool(gpus.problem)
    for index, group in enumerate(source.config.instance_group):
        if group.kind == group.KIND_GPU or (expects_gpu and group.kind == group.KIND_MODEL):
            if gpus.problem:
                fault = "cannot use a GPU"
            elif required:
                fault = "needs a GPU under --require-gpu, but this machine has no GPU"
            else:
                fault = "asks for KIND_GPU, but this machine has no GPU"
            outcome = "" if required else ", so it runs on the CPU"
            remedy = gpus.hint or _NO_GPU_HINT
            yield source.finding(
                GPU_MISSING,
                ("instance_group", index, "kind"),
                f"model `{source.name}` {fault}{outcome}" + (gpus.problem and f"; {gpus.problem}"),
                f"{remedy}; or write KIND_CPU in `instance_group`"
                + (", or leave out --require-gpu" if required else ""),
                severity="error" if required else "warning",
            )
            return
