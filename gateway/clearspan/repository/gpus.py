"""Counts the NVIDIA GPUs that a worker would see. Asking CUDA would cost seconds and memory."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

_DEVICES = Path("/dev")
_LISTING_TIMEOUT_SECS = 10


class Gpus(NamedTuple):
    """The number of visible GPUs. If `problem` is set, the driver is broken and may hide more."""

    visible: int
    problem: str = ""


NO_GPUS = Gpus(0)


def find_gpus() -> Gpus:
    """Count the installed GPUs that CUDA_VISIBLE_DEVICES lets through."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible == "":
        return NO_GPUS
    installed, problem = _list_installed()
    return Gpus(installed if visible is None else _count_visible(visible, installed), problem)


def _count_visible(visible: str, installed: int) -> int:
    # CUDA takes the entries up to the first that is not valid.
    seen: set[str] = set()
    for entry in (entry.strip() for entry in visible.split(",")):
        is_index = entry.isascii() and entry.isdigit() and int(entry) < installed
        if not (is_index or entry.startswith(("GPU-", "MIG-"))):
            break
        seen.add(entry)
    return min(len(seen), installed)


def _list_installed() -> Gpus:
    """Count GPUs with nvidia-smi, or by their device nodes if it cannot be run.

    The nodes can mislead: a container may have some that it cannot use, and WSL has none.
    """
    nodes = len(list(_DEVICES.glob("nvidia[0-9]*")))
    program = shutil.which("nvidia-smi")
    if program is None:
        return Gpus(nodes)
    try:
        listing = subprocess.run(
            [program, "-L"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=_LISTING_TIMEOUT_SECS,
            check=False,
        )
    except OSError as error:
        return Gpus(nodes, f"nvidia-smi cannot be run: {error.strerror}")
    except subprocess.TimeoutExpired:
        return Gpus(nodes, f"nvidia-smi gave no answer in {_LISTING_TIMEOUT_SECS} s")
    lines = listing.stdout.strip().splitlines()
    problem = f"nvidia-smi failed with status {listing.returncode}: {''.join(lines[:1])[:300]}"
    return Gpus(
        sum(line.startswith("GPU ") for line in lines), problem if listing.returncode else ""
    )
