"""A real GPU for the tests marked `gpu`, and a stand-in for its driver for the others."""

import os
import subprocess
from pathlib import Path

import pytest

from clearspan.repository.gpus import find_gpus

from . import needs

ON_GPU = "instance_group { kind: KIND_GPU gpus: [0] }\n"
ON_CPU = "instance_group { kind: KIND_CPU }\n"


def need_gpu():
    if not find_gpus().visible:
        pytest.skip("needs an NVIDIA GPU")


def fake_gpus(directory):
    """The environment in which a server sees the two GPUs of fake_driver.c."""
    directory = Path(directory, "driver")
    directory.mkdir()
    source = Path(__file__).with_name("fake_driver.c")
    for library in ("libcuda.so.1", "libnvidia-ml.so.1"):
        command = [needs.program("cc"), "-shared", "-fPIC", f"-Wl,-soname,{library}", source]
        subprocess.run([*command, "-o", directory / library], check=True)
    (directory / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Fake'; echo 'GPU 1: Fake'\n")
    (directory / "nvidia-smi").chmod(0o755)
    return {
        "PATH": f"{directory}{os.pathsep}{os.environ['PATH']}",
        "LD_LIBRARY_PATH": str(directory),
        "CUDA_VISIBLE_DEVICES": "0,1",
    }
