"""Places a config's instances: their devices, which share a process, and their share of the CPU."""

import math
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import psutil

from ...detectors.cpu_quota import cpu_quota
from ..checks.sharing import SHARING_ENGINES


@dataclass(frozen=True)
class Placement:
    """One instance that `instance_group` asks for. `Load` explains `shared_by` and `threads`."""

    name: str
    device_kind: str
    device_id: int
    passive: bool
    shared_by: int = 0
    threads: int = 0

    @property
    def device(self) -> tuple[str, int]:
        return self.device_kind, self.device_id


def placements(config: Any) -> Iterator[Placement]:
    """Yield the instances of a config. A GPU group has `count` on each of its GPUs."""
    for group in config.instance_group:
        kind = type(group).Kind.Name(group.kind).removeprefix("KIND_")
        for index in range(group.count):
            for device in (group.gpus if kind == "GPU" else None) or [0]:
                yield Placement(f"{group.name}_{index}", kind, device, group.passive)


def plan_instances(config: Any, engine: str, sharing: bool | None, cores: int) -> list[Placement]:
    """List a config's instances, the passive ones last. With `sharing` None, the default holds."""
    places = sorted(placements(config), key=lambda place: place.passive)
    if engine not in SHARING_ENGINES:
        return places
    on_device = Counter(place.device for place in places)
    active = Counter(place.device for place in places if not place.passive)
    planned = []
    for place in places:
        count = max(1, active[place.device])
        shares = _shares_by_default(config, engine, place) if sharing is None else sharing
        shared_by = count if shares and on_device[place.device] > 1 else 0
        # A lone instance keeps its library's default, which is every core.
        threads = max(1, cores // count) if place.device_kind == "CPU" and count > 1 else 0
        planned.append(replace(place, shared_by=shared_by, threads=threads))
    return planned


def usable_cores() -> int:
    """Count the cores that the workers may use. Like the libraries, this ignores hyperthreads."""
    allowed = len(os.sched_getaffinity(0))
    return math.ceil(min(allowed, psutil.cpu_count(logical=False) or allowed, cpu_quota()))


def _shares_by_default(config: Any, engine: str, place: Placement) -> bool:
    """Say whether one instance's crash would cost the others nothing but time.

    Sequences would be lost, and so would whatever state a PyTorch module keeps. On a GPU, one bad
    input can ruin the context that all would share.
    """
    is_stateless = engine == "onnx" and not config.HasField("sequence_batching")
    return is_stateless and place.device_kind == "CPU"
