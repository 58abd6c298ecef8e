"""Has a child process import an engine's library, describe its build, and save a tiny model."""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import msgspec

_SCRIPT = Path(__file__).with_name("models") / "prepare.py"
_LOG_LINES = 8
# A check must download nothing and report to nobody.
OFFLINE_VARIABLES = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
_CUDA_BUILD_HINTS = {
    "onnxruntime": "uninstall `onnxruntime`, and install clearspan's `onnx-gpu` extra",
    "torch": "install a CUDA build of PyTorch that suits the driver",
    "vllm": "install clearspan's `vllm` extra, which has vLLM's CUDA build",
}


class Library(msgspec.Struct, frozen=True):
    """An engine's library. `version` is empty if it is not installed, and `cuda` in a CPU build."""

    module: str
    version: str = ""
    cuda: str = ""

    @property
    def cuda_build_hint(self) -> str:
        return f"{_CUDA_BUILD_HINTS[self.module]}; or write KIND_CPU for its models"


class BrokenLibraryError(Exception):
    """A library is installed, but raised, crashed or hung. `log` has its last output."""

    def __init__(self, problem: str, log: list[str]) -> None:
        super().__init__(problem)
        self.log = tuple(log[-_LOG_LINES:])


def prepare_library(python: str, module: str, folder: Path, limit_secs: float) -> Library:
    """Describe a library, and leave its model files in `folder`. Raises BrokenLibraryError."""
    log_file, answer_file = folder / "prepare.log", folder / "library.json"
    with log_file.open("wb") as log:
        child = subprocess.Popen(
            [python, _SCRIPT, module, folder, str(limit_secs)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=os.environ | OFFLINE_VARIABLES,
            start_new_session=True,
        )
    try:
        status = child.wait(limit_secs)
    except subprocess.TimeoutExpired:
        status = None
    finally:
        with suppress(ProcessLookupError):  # The library may have started processes of its own.
            os.killpg(child.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # One that is stuck in a driver outlives SIGKILL.
            child.wait(1)
    if status == 0 and answer_file.exists():
        return msgspec.json.decode(answer_file.read_bytes(), type=Library)
    lines = log_file.read_text(errors="replace").strip().splitlines()
    action = "saving a tiny model with it" if answer_file.exists() else "importing it"
    if status is None:
        raise BrokenLibraryError(f"{action} took over {limit_secs:g} s (--timeout-secs)", lines)
    if status < 0:
        raise BrokenLibraryError(f"{action} crashed Python ({signal.strsignal(-status)})", lines)
    reason = lines[-1] if lines else f"exit status {status}"
    raise BrokenLibraryError(f"{action} failed: {reason}", lines[:-1])
