"""A model's name, backend and devices, and the settings that have no effect here."""

from collections.abc import Iterator

from clearspan_engines.findings.catalogue.configs import (
    CONFIG_INVALID,
    ENGINE_UNSUPPORTED,
    GPU_MISSING,
    SETTING_IGNORED,
)
from clearspan_engines.findings.finding import Finding, name_list, near_match

from ..config.backends import BACKENDS, EXPORT_ADVICE, backend_named
from ..config.schema import FieldPath
from ..model_source import ModelSource

_IGNORED = {
    "model_repository_agents": "no agent runs, so do its work (checksums, decryption) beforehand",
    "batch_input": "the model is not given these tensors; compute them from its requests",
    "batch_output": "outputs are not scattered; have the model answer each request itself",
    "cc_model_filenames": "`default_model_filename` is loaded on every GPU",
    "model_operations": "no custom operation library is loaded",
}
_IGNORED_IN_GROUPS = {
    "rate_limiter": "instances never wait for shared resources; limit them with `count`",
    "secondary_devices": "the instances use only their main device",
}
_IGNORED_IN_ENSEMBLES = ("instance_group", "model_warmup")
_IGNORED_IN_REMOTES = (*_IGNORED_IN_ENSEMBLES, "dynamic_batching")


def check_name(source: ModelSource) -> Iterator[Finding]:
    if source.config.name != source.name:
        yield source.finding(
            CONFIG_INVALID,
            ("name",),
            f"the config in folder `{source.name}` names the model `{source.config.name}`",
            "remove `name`, which defaults to the folder's, or rename the folder",
        )


def check_backend(source: ModelSource) -> Iterator[Finding]:
    config, model = source.config, f"model `{source.name}`"
    backend = backend_named(config.backend)

    def invalid(field: str, problem: str, hint: str) -> Finding:
        return source.finding(CONFIG_INVALID, (field,), f"{model} {problem}", hint)

    if config.HasField("ensemble_scheduling") or "ensemble" in (config.platform, config.backend):
        hint = 'an ensemble has `platform: "ensemble"` and no `backend`'
        if config.backend:
            yield invalid("backend", f"is an ensemble, but has backend `{config.backend}`", hint)
        elif config.platform != "ensemble":
            yield invalid("platform", f"has steps, but the platform `{config.platform}`", hint)
        elif not config.ensemble_scheduling.step:
            hint = "list them in `ensemble_scheduling { step [ ... ] }`"
            yield invalid("platform", "is an ensemble with no steps", hint)
    elif backend and backend.engine:
        if backend.platform not in ("", config.platform):
            problem = f"has backend `{backend.name}`, but the platform `{config.platform}`"
            yield invalid("platform", problem, "remove whichever is wrong; one is enough")
    elif config.backend:
        guess = None if backend else _runnable_backend_like(config.backend)
        advice = backend.advice if backend else EXPORT_ADVICE
        yield source.finding(
            ENGINE_UNSUPPORTED,
            ("backend",) if ("backend",) in source.text.field_lines else ("platform",),
            f"{model} needs the backend `{config.backend}`, which clearspan does not have",
            f'did you mean `backend: "{guess}"`?' if guess else advice,
            backend=config.backend,
        )
    elif config.platform:
        guess = _runnable_backend_like(config.platform)
        hint = f"name a backend in its place: {name_list(_runnable_backends())}"
        if near_match(config.platform, ["ensemble"]):
            hint = 'write `platform: "ensemble"`'
        elif guess:
            hint = f'write `backend: "{guess}"` in its place'
        yield invalid("platform", f"has the unknown platform `{config.platform}`", hint)
    elif source.versions:  # without them, the missing folder is the fault
        files = name_list(
            backend.filename for backend in BACKENDS if backend.engine and backend.filename
        )
        folder = f"{source.label}/{source.versions[-1]}"
        problem = f"names no backend, and {folder} holds none of {files}"
        yield invalid("backend", problem, "add the model file, or set `backend` in config.pbtxt")


def _runnable_backends() -> list[str]:
    return [backend.name for backend in BACKENDS if backend.engine]


def _runnable_backend_like(word: str) -> str | None:
    by_engine = {backend.engine: backend.name for backend in BACKENDS if backend.engine}
    return by_engine.get(word.lower()) or near_match(word, _runnable_backends())


def check_devices(source: ModelSource) -> Iterator[Finding]:
    if not (source.engine and source.has_workers):
        return
    gpus, model = source.options.gpus, f"model `{source.name}`"
    groups = list(enumerate(source.config.instance_group))
    on_gpu = [(index, group) for index, group in groups if group.kind == group.KIND_GPU]
    if on_gpu and not gpus:
        required, problem = source.options.require_gpu, source.options.driver_problem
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


def check_ignored(source: ModelSource) -> Iterator[Finding]:
    if not source.engine:
        return
    present = {field.name for field, value in source.config.ListFields() if str(value)}
    ignored: list[tuple[FieldPath, str]] = [
        ((name,), hint) for name, hint in _IGNORED.items() if name in present
    ]
    if source.engine == "ensemble":
        hint = "an ensemble runs nothing itself; move it to the config of a step's model"
        ignored += [((name,), hint) for name in _IGNORED_IN_ENSEMBLES if name in present]
    elif source.engine == "remote":
        hint = "the remote server does that; move it to the config there"
        ignored += [((name,), hint) for name in _IGNORED_IN_REMOTES if name in present]
    for index, group in enumerate(source.config.instance_group):
        in_group = {field.name for field, value in group.ListFields() if str(value)}
        for name, hint in _IGNORED_IN_GROUPS.items():
            if name in in_group:
                ignored.append((("instance_group", index, name), hint))
    for path, hint in ignored:
        message = f"`{path[-1]}` of model `{source.name}` has no effect"
        yield source.finding(SETTING_IGNORED, path, message, hint, field=path[-1])
