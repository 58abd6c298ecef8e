"""Reports the NVIDIA driver and its devices, and whether a library's build suits that driver."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..repository.gpus import Gpus
from ..wording import size
from .libraries import Library
from .results import CheckResult

# Asking NVML instead could hang this process on a broken driver.
_KERNEL_MODULE = Path("/proc/driver/nvidia/version")
# A build runs on any driver for the same major version of CUDA, or for a later one.
_OLDEST_DRIVERS = {11: 450, 12: 525, 13: 580}


def check_driver(gpus: Gpus) -> Iterator[CheckResult]:
    facts = [f"version {version}"] if (version := _driver_version()) else []
    if gpus.cuda_version:
        facts.append(f"supports CUDA {_spell(gpus.cuda_version)}")
    if gpus.problem:
        message = "; ".join([*facts, gpus.problem])
        yield CheckResult("driver", "failed" if gpus.is_broken else "warning", message, gpus.hint)
    elif gpus.devices:
        yield CheckResult("driver", "ok", ", ".join(facts))
    else:
        message = "no NVIDIA driver is installed, or CUDA_VISIBLE_DEVICES hides every GPU"
        yield CheckResult("driver", "skipped", f"{message}, so models run on the CPU")
    for index, device in enumerate(gpus.devices):
        major, minor = device.capability
        message = f"{device.name}, {size(device.memory_bytes)}, compute capability {major}.{minor}"
        yield CheckResult(f"GPU {index}", "ok", f"{message}, UUID {device.uuid}")


def check_build(library: Library, gpus: Gpus) -> CheckResult:
    """Compare the CUDA that a library was built for with the newest that the driver supports."""
    name, version = library.module, library.version
    if not library.cuda:
        if not gpus.visible:
            return CheckResult(name, "ok", f"{version}, built for the CPU")
        message = f"{version}, built without CUDA, so its models cannot use this machine's GPUs"
        return CheckResult(name, "warning", message, library.cuda_build_hint)
    message = f"{version}, built for CUDA {library.cuda}"
    major = library.cuda.partition(".")[0]
    needed, supported = int(major) if major.isdecimal() else 0, gpus.cuda_version // 1000
    if not gpus.visible or needed <= supported:
        return CheckResult(name, "ok", message)
    oldest = _OLDEST_DRIVERS.get(needed)
    driver = f"driver {oldest} or later" if oldest else f"a driver for CUDA {needed}"
    return CheckResult(
        name,
        "failed",
        f"{message}, which needs {driver}; this one supports CUDA {_spell(gpus.cuda_version)}",
        f"upgrade the driver, or install a build of {name} for CUDA {supported}",
    )


def _driver_version() -> str:
    with suppress(OSError):
        if match := re.search(r"\b\d{3,}(\.\d+)+\b", _KERNEL_MODULE.read_text().partition("\n")[0]):
            return match[0]
    return ""


def _spell(cuda_version: int) -> str:
    return f"{cuda_version // 1000}.{cuda_version % 1000 // 10}"
