"""A real GPU for the tests marked `gpu`, and a stand-in for its driver for the others."""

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
    return {"LD_LIBRARY_PATH": str(directory), "CUDA_VISIBLE_DEVICES": "0,1"}


def fake_uuid(letter):
    """The UUID of a fake device, without its `GPU-` or `MIG-`. The first device's letter is `a`."""
    return "-".join(letter * count for count in (8, 4, 4, 4, 12))
