"""Warns of settings that Triton acts on, but that have no effect here."""

from collections.abc import Iterator

from clearspan_engines.findings.catalogue.configs import SETTING_IGNORED
from clearspan_engines.findings.finding import Finding

from ...batching.policy import JOINING_ENGINES
from ..config.schema import Message
from ..model_source import ModelSource
from .messages import ENSEMBLE_HINT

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
