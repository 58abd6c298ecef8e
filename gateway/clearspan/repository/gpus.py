"""Finds the NVIDIA GPUs that a worker would see, by asking the CUDA driver in a child process.

CUDA itself then applies CUDA_VISIBLE_DEVICES, numbers the devices and counts MIG instances. The
gateway never initialises CUDA, which would cost it memory, and a broken driver can hang or crash
whatever calls it.
"""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec

from clearspan_engines.findings.finding import clip

_QUERY_SCRIPT = Path(__file__).with_name("cuda_query.py")
_DEVICE_NODES = Path("/dev")
# Without persistence mode, the driver takes seconds to start each GPU of the machine.
_LIMIT_SECS = 60.0
_NOT_INSTALLED = re.compile(r"(^| )libcuda\.so\.1: .*No such file")

_NO_DEVICE = 100  # This is CUDA_ERROR_NO_DEVICE.
_GENERAL_HINT = "run `nvidia-smi`, and look for the driver's `NVRM` lines in `dmesg`"
# The keys are values of CUresult, in cuda.h.
_HINTS = {
    34: "the toolkit's stub of libcuda hides the driver's: take `stubs` out of LD_LIBRARY_PATH",
    _NO_DEVICE: "check CUDA_VISIBLE_DEVICES, the container's `--gpus` and `nvidia-smi -L`; a GPU "
    "in MIG mode needs an instance",
    101: "check that CUDA_VISIBLE_DEVICES names each GPU only once",
    802: "start `nvidia-fabricmanager`, in the same version as the driver",
    803: "libcuda and the kernel's module differ in version: reboot if the driver was upgraded, "
    "and in a container use the host's libcuda",
    804: "this GPU cannot use CUDA's forward-compatibility package: remove `cuda-compat`, or "
    "upgrade the host's driver",
}


class CudaDevice(msgspec.Struct, frozen=True):
    """A GPU or a MIG instance. Its UUID lacks the `GPU-` or `MIG-` that NVML puts before it."""

    name: str
    uuid: str
    memory_bytes: int
    capability: tuple[int, int]


class Gpus(NamedTuple):
    """The visible GPUs, in CUDA's order.

    If `problem` is set, the machine may have GPUs that cannot be used, and `hint` says what to do.
    """

    visible: int
    problem: str = ""
    hint: str = ""
    devices: tuple[CudaDevice, ...] = ()
    cuda_version: int = 0  # This is the newest CUDA that the driver supports: 12080 means 12.8.
    is_broken: bool = False  # The problem is more than a driver that finds no device.


class _CudaAnswer(msgspec.Struct):
    """What `cuda_query.py` prints."""

    devices: tuple[CudaDevice, ...] = ()
    cuda_version: int = 0
    load_error: str = ""
    call_error: str = ""
    result: int = 0


NO_GPUS = Gpus(0)


def find_gpus() -> Gpus:
    """Return the visible GPUs. CUDA is asked once for each setting of its variables."""
    variables = (pair for pair in os.environ.items() if pair[0].startswith(("CUDA_", "LD_")))
    return _find_once(frozenset(variables))


@cache
def _find_once(_variables: frozenset[tuple[str, str]]) -> Gpus:
    return ask_cuda(_LIMIT_SECS)


def ask_cuda(limit_secs: float) -> Gpus:
    """Ask the driver for its devices. Whatever keeps it from answering becomes the `problem`."""
    # These are the two usual ways to hide every GPU on purpose.
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return NO_GPUS
    try:
        done = _run_query(limit_secs)
    except OSError as error:
        problem = f"no process could be started to ask CUDA: {error.strerror}"
        return _broken(problem, "check the limits on processes and memory")
    except subprocess.TimeoutExpired:
        return _broken(f"the CUDA driver gave no answer in {limit_secs:g} s")
    try:
        return _interpret(msgspec.json.decode(done.stdout, type=_CudaAnswer))
    except msgspec.DecodeError:
        return _broken(_describe_crash(done))


def _run_query(limit_secs: float) -> subprocess.CompletedProcess[bytes]:
    command = [sys.executable, "-P", "-S", str(_QUERY_SCRIPT), str(limit_secs)]
    child = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    try:
        output, errors = child.communicate(timeout=limit_secs)
    finally:
        child.kill()
        # A process that is stuck in the driver outlives SIGKILL, so `subprocess.run` would hang.
        with suppress(subprocess.TimeoutExpired):
            child.communicate(timeout=1)
    return subprocess.CompletedProcess(command, child.returncode, output, errors)


def _interpret(answer: _CudaAnswer) -> Gpus:
    if answer.devices:
        return Gpus(len(answer.devices), devices=answer.devices, cuda_version=answer.cuda_version)
    if answer.load_error:
        if _NOT_INSTALLED.search(answer.load_error) and not any(_DEVICE_NODES.glob("nvidia[0-9]*")):
            return NO_GPUS
        return _broken(
            f"the CUDA driver cannot be loaded: {answer.load_error}",
            "install NVIDIA's driver; a container needs `compute` in NVIDIA_DRIVER_CAPABILITIES",
        )
    problem, result = answer.call_error or "CUDA lists no device", answer.result or _NO_DEVICE
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        problem += f", with CUDA_VISIBLE_DEVICES={clip(visible, 200)}"
    hint = _HINTS.get(result, _GENERAL_HINT)
    return Gpus(0, problem, hint, cuda_version=answer.cuda_version, is_broken=result != _NO_DEVICE)


def _describe_crash(done: subprocess.CompletedProcess[bytes]) -> str:
    status = done.returncode
    ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    last_words = clip(done.stderr.decode(errors="replace").strip().rpartition("\n")[2], 300)
    return f"the process that asked the CUDA driver died ({ending})" + (
        last_words and f": {last_words}"
    )


def _broken(problem: str, hint: str = _GENERAL_HINT) -> Gpus:
    return Gpus(0, problem, hint, is_broken=True)
