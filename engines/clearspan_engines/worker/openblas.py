"""Keeps a forked worker from deadlocking in OpenBLAS 0.3.30, which some builds of numpy 2.3 use.

A fork has none of OpenBLAS's threads, and the library starts them again when it first needs them.
In that version, with four threads or more, it deadlocks if the first need is an LU factorization,
as in `np.linalg.inv`. Other versions are left alone, since most models never need the threads.
The upstream report is https://github.com/OpenMathLib/OpenBLAS/issues/5520.
"""

import ctypes
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_FAULTY_VERSION = b"OpenBLAS 0.3.30"
# The builds in wheels add a prefix and a suffix to the public names.
_CONFIG_FUNCTIONS = [
    f"{prefix}openblas_get_config{suffix}" for prefix in ("", "scipy_") for suffix in ("", "64_")
]


def find_pool_starters() -> list[Callable[[], object]]:
    """Return the function that starts the threads of each loaded copy of the faulty OpenBLAS.

    A forked worker calls these before it loads its model.
    """
    lines = Path("/proc/self/maps").read_bytes().splitlines()
    starters: list[Callable[[], object]] = []
    for path in {line.split(maxsplit=5)[-1] for line in lines if b"openblas" in line}:
        # The file may be no library, or a build without threads.
        with suppress(OSError, AttributeError):
            library = ctypes.CDLL(os.fsdecode(path), os.RTLD_NOLOAD)
            if _describe(library).startswith(_FAULTY_VERSION):
                starters.append(library.blas_thread_init)
    return starters


def _describe(library: ctypes.CDLL) -> bytes:
    for name in _CONFIG_FUNCTIONS:
        if function := getattr(library, name, None):
            function.restype = ctypes.c_char_p
            return bytes(function())
    return b""
