"""Triton's GPU metrics, from NVML. On a machine without the driver there are none."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import product
from threading import Thread
from time import sleep
from typing import Any

import pynvml

from ..tasks import reporting_thread_exceptions
from .text import TextFamily, TextSample

_INTERVAL_SECS = 2  # Triton polls at the same interval.

_Handles = dict[str, Any]  # These are NVML's devices, by their UUIDs with the `GPU-` or `MIG-`.


def _memory(device: Any) -> Any:
    # The first version of this call counts what the driver reserves as used.
    return pynvml.nvmlDeviceGetMemoryInfo(device, pynvml.nvmlMemory_v2)


_Gauges = dict[str, tuple[str, Callable[[Any], float]]]
_DEVICE_GAUGES: _Gauges = {
    "utilization": (
        "The share of time in which a kernel was running, 0 to 1",
        lambda device: pynvml.nvmlDeviceGetUtilizationRates(device).gpu / 100,
    ),
    "memory_total_bytes": ("The GPU's memory", lambda device: _memory(device).total),
    "memory_used_bytes": ("Memory in use, by any process", lambda device: _memory(device).used),
}
# These belong to a whole GPU, so its MIG instances do not each report them.
_POWER_GAUGES: _Gauges = {
    "power_usage": ("Watts drawn", lambda device: pynvml.nvmlDeviceGetPowerUsage(device) / 1000),
    "power_limit": (
        "Watts allowed",
        lambda device: pynvml.nvmlDeviceGetEnforcedPowerLimit(device) / 1000,
    ),
}


class GpuMetrics:
    """Keeps `families` fresh from a thread, because a call to NVML can stall the event loop."""

    def __init__(self, cuda_uuids: Sequence[str]) -> None:
        """Watch the devices that CUDA sees, since NVML ignores CUDA_VISIBLE_DEVICES."""
        self._devices, self._whole_gpus = _match_devices(cuda_uuids)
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
        for gauges, devices in ((_DEVICE_GAUGES, self._devices), (_POWER_GAUGES, self._whole_gpus)):
            for name, (description, read) in gauges.items():
                readings = _ask(devices, read)
                samples = [TextSample({"gpu_uuid": uuid}, value) for uuid, value in readings]
                yield TextFamily(f"nv_gpu_{name}", "gauge", description, samples)
        energy = []
        for uuid, millijoules in _ask(self._whole_gpus, pynvml.nvmlDeviceGetTotalEnergyConsumption):
            first = self._first_millijoules.setdefault(uuid, millijoules)
            energy.append(TextSample({"gpu_uuid": uuid}, (millijoules - first) / 1000))
        description = "Joules since the server began"
        yield TextFamily("nv_energy_consumption", "counter", description, energy)


def _ask(devices: _Handles, read: Callable[[Any], Any]) -> Iterator[tuple[str, Any]]:
    for uuid, device in devices.items():
        with suppress(pynvml.NVMLError):  # Not every GPU has every sensor.
            yield uuid, read(device)


def _match_devices(cuda_uuids: Sequence[str]) -> tuple[_Handles, _Handles]:
    """Return NVML's handles of CUDA's devices, and of the whole GPUs that those are on."""
    devices: _Handles = {}
    whole_gpus: _Handles = {}
    if cuda_uuids:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
    # CUDA does not say whether a device is a MIG instance, so NVML is asked for both spellings.
    for uuid, prefix in product(cuda_uuids, ("GPU-", "MIG-")):
        with suppress(pynvml.NVMLError):
            device = pynvml.nvmlDeviceGetHandleByUUID(prefix + uuid)
            label = pynvml.nvmlDeviceGetUUID(device)
            devices[label] = device
            # `nvmlDeviceIsMigDeviceHandle` would not do, as a GPU from before Ampere may refuse it.
            if label.startswith("MIG-"):
                device = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device)
            whole_gpus[pynvml.nvmlDeviceGetUUID(device)] = device
    return devices, whole_gpus
