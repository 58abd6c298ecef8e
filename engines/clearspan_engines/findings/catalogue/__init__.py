"""Every finding code, with its explanation, in one module for each area."""

from ..finding import Code
from . import configs, devices, lifecycles, llms, remotes, requests, telemetry, tensors, workers

AREAS: dict[str, list[Code]] = {
    title: [value for value in vars(module).values() if isinstance(value, Code)]
    for title, module in {
        "Configs and repositories": configs,
        "Requests and limits": requests,
        "Tensors": tensors,
        "Lifecycles": lifecycles,
        "Loads, workers and the server": workers,
        "GPUs and memory": devices,
        "Language models": llms,
        "Remote servers": remotes,
        "Telemetry": telemetry,
    }.items()
}
CATALOGUE = {code.name: code for codes in AREAS.values() for code in codes}
