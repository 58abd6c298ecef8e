"""Every finding code, with its explanation, in one module for each area."""

from ..finding import Code
from . import (
    configs,
    devices,
    lifecycles,
    llms,
    model_files,
    object_storage,
    remotes,
    requests,
    telemetry,
    tensors,
    waste,
    workers,
)

AREAS: dict[str, list[Code]] = {
    title: [value for value in vars(module).values() if isinstance(value, Code)]
    for title, module in {
        "Configs and repositories": configs,
        "Object storage": object_storage,
        "ONNX and PyTorch models": model_files,
        "Requests and limits": requests,
        "Tensors": tensors,
        "Lifecycles": lifecycles,
        "Loads, workers and the server": workers,
        "Wasted time": waste,
        "GPUs and memory": devices,
        "Language models": llms,
        "Remote servers": remotes,
        "Telemetry": telemetry,
    }.items()
}
CATALOGUE = {code.name: code for codes in AREAS.values() for code in codes}
