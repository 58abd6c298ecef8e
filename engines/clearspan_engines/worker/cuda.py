"""The few calls to the CUDA driver that workers need, whichever library runs the model.

The driver is part of every machine with a GPU, so this works under a model's own Python too.
"""

import ctypes
import os
from itertools import accumulate, pairwise
from time import monotonic_ns
from typing import Any

_DRIVER = "libcuda.so.1"
# According to cuda.h, a process must be restarted after any of these results.
_FATAL = frozenset({214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911})


class CudaError(RuntimeError):
    """A call to the CUDA driver failed."""


def fatal_error() -> str:
    """Return the name of the error that has ruined this thread's context, or "" if none has."""
    try:
        driver = ctypes.CDLL(_DRIVER, os.RTLD_NOLOAD)
    except OSError:  # Nothing in this process has used CUDA.
        return ""
    result = driver.cuCtxSynchronize()
    return _name_of(driver, result) if result in _FATAL else ""


class GpuStopwatch:
    """Times consecutive phases on one stream of a GPU, without waiting between them.

    The host's clock would charge a kernel's time to whichever later call waits for it.
    """

    def __init__(self, device_id: int, phases: int, stream: int = 0) -> None:
        """Raise OSError or CudaError if the GPU cannot be used. Only this thread may use it."""
        self._driver = ctypes.CDLL(_DRIVER)
        self._stream = ctypes.c_void_p(stream)  # The default stream's handle is 0.
        device, context = ctypes.c_int(), ctypes.c_void_p()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", ctypes.byref(device), device_id)
        # The primary context is the one that PyTorch and ONNX Runtime use.
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        self._call("cuCtxSetCurrent", context)
        self._events = [ctypes.c_void_p() for _ in range(phases + 1)]
        for event in self._events:
            self._call("cuEventCreate", ctypes.byref(event), 0)
        self._started_ns = self._recorded = 0

    def start(self) -> None:
        self._started_ns, self._recorded = monotonic_ns(), 0
        self.lap()

    def lap(self) -> None:
        """End a phase."""
        self._call("cuEventRecord", self._events[self._recorded], self._stream)
        self._recorded += 1

    def read(self) -> list[int]:
        """Wait for the last phase. Return when the first began and each ended, as monotonic_ns."""
        events = self._events[: self._recorded]
        self._call("cuEventSynchronize", events[-1])
        lengths_ns = []
        for start, end in pairwise(events):
            millis = ctypes.c_float()
            self._call("cuEventElapsedTime", ctypes.byref(millis), start, end)
            lengths_ns.append(int(millis.value * 1e6))
        return list(accumulate(lengths_ns, initial=self._started_ns))

    def _call(self, function: str, *arguments: Any) -> None:
        if result := getattr(self._driver, function)(*arguments):
            raise CudaError(f"{function} returned {_name_of(self._driver, result)}")


def _name_of(driver: ctypes.CDLL, result: int) -> str:
    name = ctypes.c_char_p()
    driver.cuGetErrorName(result, ctypes.byref(name))
    return name.value.decode() if name.value else f"CUDA error {result}"
