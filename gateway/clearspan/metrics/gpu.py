"""Triton's GPU metrics, from NVML. On a machine without the driver there are none."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from threading import Thread
from time import sleep
from typing import Any

import pynvml

from ..tasks import reporting_thread_exceptions
from .text import TextFamily, TextSample

_INTERVAL_SECS = 2  # Triton polls at the same interval.


def _memory(device: Any) -> Any:
    # The first version of this call counts what the driver reserves as used.
    return pynvml.nvmlDeviceGetMemoryInfo(device, pynvml.nvmlMemory_v2)


_GAUGES: dict[str, tuple[str, Callable[[Any], float]]] = {
    "utilization": (
        "The share of time in which a kernel was running, 0 to 1",
        lambda device: pynvml.nvmlDeviceGetUtilizationRates(device).gpu / 100,
    ),
    "memory_total_bytes": ("The GPU's memory", lambda device: _memory(device).total),
    "memory_used_bytes": ("Memory in use, by any process", lambda device: _memory(device).used),
    "power_usage": ("Watts drawn", lambda device: pynvml.nvmlDeviceGetPowerUsage(device) / 1000),
    "power_limit": (
        "Watts allowed",
        lambda device: pynvml.nvmlDeviceGetEnforcedPowerLimit(device) / 1000,
    ),
}


class GpuMetrics:
    """Keeps `families` fresh from a thread, because a call to NVML can stall the event loop."""

    def __init__(self) -> None:
        self._devices = _visible_devices()
        self._first_millijoules: dict[str, int] = {}
        self.families: list[TextFamily] = []
        if self._devices:
            self.families = list(self._read())
            Thread(target=self._poll, name="clearspan-nvml", daemon=True).start()

    def _poll(self) -> None:
        while True:
            sleep(_INTERVAL_SECS)
            with reporting_thread_exceptions():
                self.families = list(self._read())

    def _read(self) -> Iterator[TextFamily]:
        for name, (description, read) in _GAUGES.items():
            samples = [TextSample({"gpu_uuid": uuid}, value) for uuid, value in self._ask(read)]
            yield TextFamily(f"nv_gpu_{name}", "gauge", description, samples)
        energy = []
        for uuid, millijoules in self._ask(pynvml.nvmlDeviceGetTotalEnergyConsumption):
            first = self._first_millijoules.setdefault(uuid, millijoules)
            energy.append(TextSample({"gpu_uuid": uuid}, (millijoules - first) / 1000))
        description = "Joules since the server began"
        yield TextFamily("nv_energy_consumption", "counter", description, energy)

    def _ask(self, read: Callable[[Any], Any]) -> Iterator[tuple[str, Any]]:
        for uuid, device in self._devices.items():
            with suppress(pynvml.NVMLError):  # Not every GPU has every sensor.
                yield uuid, read(device)


def _visible_devices() -> dict[str, Any]:
    """Return the visible GPUs' handles by UUID. NVML itself ignores CUDA_VISIBLE_DEVICES."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    entries = None if visible is None else [entry.strip() for entry in visible.split(",")]
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError:
        return {}
    devices = {}
    for index in range(count):
        with suppress(pynvml.NVMLError):  # A container may be denied some GPUs.
            device = pynvml.nvmlDeviceGetHandleByIndex(index)
            uuid = pynvml.nvmlDeviceGetUUID(device)
            if entries is None or _is_listed(index, uuid, entries):
                devices[uuid] = device
    return devices


def _is_listed(index: int, uuid: str, entries: Sequence[str]) -> bool:
    return any(
        entry == str(index) or (entry.startswith("GPU-") and uuid.startswith(entry))
        for entry in entries
    )
