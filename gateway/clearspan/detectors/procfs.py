"""Reads from Linux how processes use CPU and memory. What cannot be read counts as nothing."""

import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_PROC = Path("/proc")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_TICKS_PER_SEC = os.sysconf("SC_CLK_TCK")
# In a `stat` file, these are the user and system times of a process and of its ended children.
_CPU_TIME_FIELDS = slice(11, 15)


class ThreadSample(NamedTuple):
    """How many threads run or wait for a CPU at one moment, and the CPUs that they may use."""

    runnable: int
    cpus: frozenset[int]


def session_members(leaders: Collection[int]) -> dict[int, list[int]]:
    """List the processes in each leader's session, which for a worker are it and its children."""
    members: dict[int, list[int]] = {leader: [] for leader in leaders}
    for pid in _numbered_entries(_PROC):
        with suppress(OSError):
            if (session := os.getsid(pid)) in members:
                members[session].append(pid)
    return members


def cpu_secs(pids: Iterable[int]) -> float:
    """Return the CPU time that some processes have used."""
    fields = (_stat_fields(f"{_PROC}/{pid}/stat")[_CPU_TIME_FIELDS] for pid in pids)
    return sum(int(ticks) for times in fields for ticks in times) / _TICKS_PER_SEC


def resident_bytes(pids: Iterable[int]) -> int:
    """Return the resident memory of related processes, with the pages that they share counted once.

    They map mostly the same files and shared memory, so the largest such amount stands for all.
    This walks their page tables, which takes milliseconds for each GB, so keep off the loop.
    """
    anonymous_bytes = mapped_bytes = 0
    for pid in pids:
        if len(pages := _read(f"{_PROC}/{pid}/statm").split()) < 3:
            continue
        resident, mapped = (int(count) * _PAGE_BYTES for count in pages[1:3])
        mapped_bytes = max(mapped_bytes, mapped)
        # This figure divides a page among the forks that share it. Linux has it since 5.3.
        share = re.search(rb"^Pss_Anon: +(\d+) kB", _read(f"{_PROC}/{pid}/smaps_rollup"), re.M)
        anonymous_bytes += int(share[1]) * 1024 if share else resident - mapped
    return anonymous_bytes + mapped_bytes


def allowed_cpus(thread_ids: Iterable[int]) -> frozenset[int]:
    """Return the CPUs on which at least one of the threads may run."""
    cpus: set[int] = set()
    for thread_id in thread_ids:
        with suppress(OSError):
            cpus |= os.sched_getaffinity(thread_id)
    return frozenset(cpus)


def sample_threads(pids: Iterable[int]) -> ThreadSample:
    """Look at every thread of some processes. This reads a file for each, so keep off the loop."""
    runnable = [
        thread_id
        for pid in pids
        for thread_id in _numbered_entries(f"{_PROC}/{pid}/task")
        if _stat_fields(f"{_PROC}/{pid}/task/{thread_id}/stat")[:1] == [b"R"]
    ]
    return ThreadSample(len(runnable), allowed_cpus(runnable))


def run_queue_wait_ns(thread_id: int) -> int:
    """Return how long a thread has waited for a CPU in all. A main thread's id is the pid."""
    fields = _read(f"{_PROC}/{thread_id}/schedstat").split()
    return int(fields[1]) if len(fields) > 1 else 0


def written_bytes(pid: int) -> int:
    """Return how much a process has written to files and pipes."""
    count = re.search(rb"^wchar: (\d+)", _read(f"{_PROC}/{pid}/io"), re.M)
    return int(count[1]) if count else 0


def _numbered_entries(folder: str | Path) -> list[int]:
    try:
        return [int(name) for name in os.listdir(folder) if name.isdigit()]  # noqa: PTH208
    except OSError:
        return []


def _stat_fields(path: str) -> list[bytes]:
    """Return the fields after the command's name, which may itself hold spaces and brackets."""
    return _read(path).rpartition(b")")[2].split()


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            return file.read(4096)
    except OSError:
        return b""
