"""Checks the interpreter, and the limits that the machine or its container sets."""

import math
import os
import platform
import resource
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil

from clearspan_engines.protocol.shared_memory import create_file

from ..detectors.cpu_quota import cgroup_folders, cpu_quota
from ..wording import counted, size
from .results import CheckResult

_PACKAGES = ("numpy", "msgspec", "uvloop", "grpcio", "protobuf", "fastapi", "tritonclient")
# Only these are shown, since any other variable may hold a secret.
_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "NVIDIA_VISIBLE_DEVICES",
    "NVIDIA_DRIVER_CAPABILITIES",
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
    "OMP_NUM_THREADS",
)
_FEW_OPEN_FILES = 4096
_LITTLE_MEMORY_BYTES = 512 << 20
_LITTLE_SHM_BYTES = 16 << 20
_LITTLE_SHM_FOR_VLLM_BYTES = 1 << 30


def check_interpreter() -> Iterator[CheckResult]:
    python = f"{platform.python_implementation()} {platform.python_version()}"
    yield CheckResult("Python", "ok", f"{python}, {sys.executable}")
    system = f"{platform.system()} {platform.release()} {platform.machine()}"
    with suppress(OSError):
        system += f", {platform.freedesktop_os_release()['PRETTY_NAME']}"
    yield CheckResult("system", "ok", f"{system}, {' '.join(platform.libc_ver())}".rstrip(", "))
    versions = {name: installed_version(name) for name in _PACKAGES}
    if missing := [name for name, version in versions.items() if not version]:
        hint = "install clearspan again, with its dependencies"
        yield CheckResult("packages", "failed", f"not installed: {', '.join(missing)}", hint)
    else:
        yield CheckResult("packages", "ok", ", ".join(map(" ".join, versions.items())))
    if given := [f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ]:
        yield CheckResult("variables", "ok", " ".join(given))


def installed_version(distribution: str) -> str:
    """Return a distribution's version, or "" if it is not installed."""
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return ""


def check_limits(has_vllm: bool) -> Iterator[CheckResult]:
    yield check_open_files(*resource.getrlimit(resource.RLIMIT_NOFILE))
    yield check_cpu(len(os.sched_getaffinity(0)), cpu_quota())
    memory = psutil.virtual_memory()
    yield check_memory(memory.total, memory.available, memory_limit())
    yield _check_anonymous_memory()
    yield check_dev_shm(Path("/dev/shm"), has_vllm)
    yield _check_temporary_folder()


def check_open_files(soft: int, hard: int) -> CheckResult:
    """Judge the hard limit, since the server raises its own soft one."""
    message = f"soft limit {soft:,}, hard limit {hard:,}"
    if hard >= _FEW_OPEN_FILES:
        return CheckResult("open files", "ok", message)
    return CheckResult(
        "open files",
        "warning",
        f"{message}, and each connection takes one",
        "raise the hard limit to 65,536, with LimitNOFILE or the container's `--ulimit nofile`",
    )


def check_cpu(cores: int, quota: float) -> CheckResult:
    limit = "no quota" if math.isinf(quota) else f"a quota of {quota:g}"
    message = f"{counted(cores, 'core')}, {limit}"
    if quota >= 1:
        return CheckResult("CPU", "ok", message)
    hint = "raise the container's CPU limit to 1 or more; throttling pauses all requests at once"
    return CheckResult("CPU", "warning", message, hint)


def memory_limit(root: Path = Path("/")) -> float:
    """Return how many bytes the cgroup and its ancestors allow, or infinity."""
    limits = [math.inf]
    for folder in cgroup_folders("memory", root):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # With no limit, version 2 writes `max`.
                limits.append(int((folder / name).read_text()))
    return min(limits)


def check_memory(total_bytes: int, available_bytes: int, limit_bytes: float) -> CheckResult:
    limit = f"a limit of {size(limit_bytes)}" if limit_bytes < total_bytes else "no limit"
    message = f"{size(available_bytes)} available of {size(total_bytes)}, {limit}"
    if min(available_bytes, limit_bytes) >= _LITTLE_MEMORY_BYTES:
        return CheckResult("memory", "ok", message)
    hint = "free some memory or raise the container's limit, since each instance is a process"
    return CheckResult("memory", "warning", message, hint)


def _check_anonymous_memory() -> CheckResult:
    try:
        os.close(create_file())
    except OSError as error:
        hint = "large tensors reach the workers through it, so a sandbox must allow that call"
        return CheckResult("memfd", "failed", f"memfd_create failed: {error}", hint)
    return CheckResult("memfd", "ok", "workers can share memory with the gateway")


def check_dev_shm(folder: Path, has_vllm: bool) -> CheckResult:
    """Only warn, since clearspan's own tensors do not go through /dev/shm."""
    users = "vLLM, multiprocessing and clients' shared memory use it"
    try:
        tempfile.TemporaryFile(dir=folder).close()
        usage = shutil.disk_usage(folder)
    except OSError as error:
        message = f"it cannot be written: {error.strerror}"
        return CheckResult("/dev/shm", "warning", message, f"mount a tmpfs there; {users}")
    message = f"{size(usage.free)} free of {size(usage.total)}"
    if usage.free >= (_LITTLE_SHM_FOR_VLLM_BYTES if has_vllm else _LITTLE_SHM_BYTES):
        return CheckResult("/dev/shm", "ok", message)
    hint = f"clear it, or enlarge it with the container's `--shm-size`; {users}"
    return CheckResult("/dev/shm", "warning", message, hint)


def _check_temporary_folder() -> CheckResult:
    try:
        folder = tempfile.gettempdir()  # It returns only a folder in which it could write a file.
    except OSError:
        hint = "set TMPDIR to a writable folder; with a read-only root, mount one at /tmp"
        return CheckResult("TMPDIR", "failed", "no temporary folder can be written", hint)
    return CheckResult("TMPDIR", "ok", f"{folder}, {size(shutil.disk_usage(folder).free)} free")
