"""How many NVIDIA GPUs a worker would see. Loading CUDA to ask would cost seconds and memory."""

import os
import shutil
import subprocess
from pathlib import Path

_DEVICES = Path("/dev")
_LISTING_TIMEOUT_SECS = 10


def count_gpus() -> int:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible == "":
        return 0
    installed = _installed()
    if visible is None or not installed:
        return installed
    # CUDA takes the entries up to the first that is not valid.
    seen: set[str] = set()
    for entry in (entry.strip() for entry in visible.split(",")):
        is_index = entry.isascii() and entry.isdigit() and int(entry) < installed
        if not (is_index or entry.startswith(("GPU-", "MIG-"))):
            break
        seen.add(entry)
    return min(len(seen), installed)


def _installed() -> int:
    """nvidia-smi knows best: a container may have nodes that it cannot use, and WSL has none."""
    if program := shutil.which("nvidia-smi"):
        try:
            listing = subprocess.run(
                [program, "-L"], capture_output=True, timeout=_LISTING_TIMEOUT_SECS, check=False
            )
            return sum(line.startswith(b"GPU ") for line in listing.stdout.splitlines())
        except (OSError, subprocess.TimeoutExpired):
            pass
    return len(list(_DEVICES.glob("nvidia[0-9]*")))
