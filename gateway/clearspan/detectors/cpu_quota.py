"""Finds the CPU quota of this process's cgroup, which is how a container's CPU limit is set."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def cpu_quota(root: Path = Path("/")) -> float:
    """Return how many cores' worth of time the cgroup and its ancestors allow, or infinity."""
    quotas = [math.inf]
    for folder in cgroup_folders("cpu", root):
        # Both versions mark the lack of a limit with something that is not a positive number.
        for files in (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")):
            with suppress(OSError, ValueError):
                text = " ".join((folder / name).read_text() for name in files)
                quota_us, period_us = map(int, text.split())
                if quota_us > 0 and period_us > 0:
                    quotas.append(quota_us / period_us)
    return min(quotas)


def cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """Yield the folders that may hold a limit. A container sees its own cgroup at the top."""
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = PurePosixPath(path.lstrip("/"))
                for group in (own, *own.parents):
                    yield root / "sys/fs/cgroup" / controllers / group
