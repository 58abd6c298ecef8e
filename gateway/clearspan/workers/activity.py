"""Asks the kernel whether a worker's processes are working, which needs no help from the worker."""

from contextlib import suppress
from dataclasses import dataclass

import psutil

_WAITS_FOR_MACHINE = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)


@dataclass
class Activity:
    """The totals of a worker and its descendants, such as the compilers that it has started."""

    cpu_secs: float = 0.0
    io_bytes: int = 0
    # Some thread is on a CPU, or is waiting for a CPU or a disk.
    is_runnable: bool = False
    # A signal has stopped the worker, which is how tools like cpulimit throttle a process.
    is_stopped: bool = False


def read_activity(pid: int) -> Activity:
    """Sample a worker's processes. This reads much of /proc, so call it off the event loop."""
    activity = Activity()
    with suppress(psutil.Error, OSError):
        worker = psutil.Process(pid)
        activity.is_stopped = worker.status() == psutil.STATUS_STOPPED
        for process in (worker, *worker.children(recursive=True)):
            with suppress(psutil.Error, OSError):
                _add(process, activity)
    return activity


def cpu_secs_of(process: psutil.Process) -> float:
    """Return a process's CPU time, with that of its children that have ended."""
    times = process.cpu_times()
    return float(times.user + times.system + times.children_user + times.children_system)


def _add(process: psutil.Process, activity: Activity) -> None:
    activity.cpu_secs += cpu_secs_of(process)
    if hasattr(process, "io_counters"):  # The kernel may have been built without them.
        counters = process.io_counters()
        activity.io_bytes += counters.read_chars + counters.write_chars
    if not activity.is_runnable:
        activity.is_runnable = any(_is_runnable(thread.id) for thread in process.threads())


def _is_runnable(thread_id: int) -> bool:
    try:
        return psutil.Process(thread_id).status() in _WAITS_FOR_MACHINE
    except psutil.NoSuchProcess:
        return False
