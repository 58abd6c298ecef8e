"""Measures how long the threads of this process run, and how long they wait for a core.

Only the first reading of a thread releases the GIL. If each did, the model would run on in the
middle of every sample, and the sampler would have to interrupt it a second time.
"""

import os
import resource
import time
from collections.abc import Callable
from contextlib import suppress

# This bounds the CPU time that a `ThreadMeter` carries over to later samples.
_MAX_CARRIED_NS = 50_000_000
# A thread that ran or was runnable for this share of an interval counts as running at its end.
_BUSY_SHARE = 0.8
_MAX_OPEN_FILES = 32
# Linux forms the id of a CPU clock from the complement of a thread's id, followed by three bits of
# flags. The flags have the names that they have in the kernel.
_CPUCLOCK_FLAG_BITS = 3
_CPUCLOCK_PERTHREAD_MASK = 4
_CPUCLOCK_SCHED = 2


def _file_reader() -> Callable[[int], bytes]:
    """Return a function that reads a short file from its start, and gives b"" if that fails."""
    try:
        import ctypes

        pread = ctypes.PyDLL(None).pread  # Unlike `os.pread`, this keeps the GIL.
    except (ImportError, OSError, AttributeError):  # A model's own Python may lack ctypes.
        return lambda fd: b""
    pread.argtypes = (ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_long)
    pread.restype = ctypes.c_ssize_t
    buffer = ctypes.create_string_buffer(96)

    def read(fd: int) -> bytes:
        size = pread(fd, buffer, len(buffer), 0)
        return buffer.raw[: max(0, size)]

    return read


class Clocks:
    """Reads the kernel's counters. A thread is named by its native id."""

    process_cpu_ns = staticmethod(time.process_time_ns)
    own_cpu_ns = staticmethod(time.thread_time_ns)

    def __init__(self) -> None:
        self._schedstat_fds: dict[int, int] = {}
        self._read = _file_reader()

    def allow_preemption(self) -> None:
        """Move the calling thread out of the worker's SCHED_BATCH, so that it preempts on waking.

        Otherwise it would often get a core only once the model blocks, and never see it compute.
        """
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))

    def voluntary_context_switches(self) -> int:
        """Return how often the calling thread has blocked, for the GIL or for anything else."""
        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw

    def cpu_ns(self, native_id: int) -> int:
        """Return a thread's CPU time, or 0 once it has ended."""
        # `pthread_getcpuclockid` would give the same id, but it crashes on a thread that has ended.
        clock_id = ~native_id << _CPUCLOCK_FLAG_BITS | _CPUCLOCK_PERTHREAD_MASK | _CPUCLOCK_SCHED
        try:
            return time.clock_gettime_ns(clock_id)
        except OSError:
            return 0

    def runnable_ns(self, native_id: int) -> int:
        """Return how long a thread has waited for a core, or 0 if the kernel does not say."""
        fds = self._schedstat_fds
        if native_id not in fds and len(fds) < _MAX_OPEN_FILES:
            fds[native_id] = -1
            with suppress(OSError):
                fds[native_id] = os.open(f"/proc/self/task/{native_id}/schedstat", os.O_RDONLY)
        fields = self._read(fds.get(native_id, -1)).split()
        return int(fields[1]) if len(fields) > 1 else 0

    def forget(self, native_id: int) -> None:
        """Close the schedstat file of a thread that has ended."""
        if (fd := self._schedstat_fds.pop(native_id, -1)) >= 0:
            os.close(fd)


class ThreadMeter:
    """Shares out one thread's CPU time among the samples of that thread.

    A clock says how much the thread ran since the last sample, but not on which line. A loop that
    computes for 3 ms and sleeps for 7 would seem to do both on each line. So the time is carried
    past the samples that find the thread blocked, and goes to the next that finds it running.
    """

    def __init__(self, since_ns: int) -> None:
        self.used_ns = 0  # This is the CPU time between the last two readings.
        self.is_running = False
        self._read_ns, self._cpu_ns, self._runnable_ns = since_ns, 0, 0
        self._carried_cpu_ns = self._carried_runnable_ns = 0

    def restart(self, now_ns: int, cpu_ns: int, runnable_ns: int) -> None:
        """Take a reading, and discard the time before it."""
        self._read_ns, self._cpu_ns, self._runnable_ns = now_ns, cpu_ns, runnable_ns
        self._carried_cpu_ns = self._carried_runnable_ns = 0

    def read(self, now_ns: int, cpu_ns: int, runnable_ns: int, *, seems_running: bool) -> None:
        """Take a reading. `seems_running` is what was seen of the thread at this moment."""
        elapsed_ns = now_ns - self._read_ns
        self.used_ns = max(0, cpu_ns - self._cpu_ns)
        queued_ns = max(0, runnable_ns - self._runnable_ns)
        was_busy = self.used_ns + queued_ns >= _BUSY_SHARE * elapsed_ns
        # A thread whose clock stands still cannot be the one that held the GIL.
        self.is_running = was_busy or (seems_running and self.used_ns > 0)
        self._carried_cpu_ns = min(self._carried_cpu_ns, _MAX_CARRIED_NS) + self.used_ns
        self._carried_runnable_ns = min(self._carried_runnable_ns, _MAX_CARRIED_NS) + queued_ns
        self._read_ns, self._cpu_ns, self._runnable_ns = now_ns, cpu_ns, runnable_ns

    def share(self, wall_ns: int) -> tuple[int, int]:
        """Return how much of a sample's time the thread ran, and how much it waited for a core."""
        if not self.is_running:
            return 0, 0
        cpu_ns, runnable_ns = self._carried_cpu_ns, self._carried_runnable_ns
        scale = min(1, wall_ns / max(1, cpu_ns + runnable_ns))
        return int(cpu_ns * scale), int(runnable_ns * scale)

    def spend(self, wall_ns: int) -> None:
        """Take a sample's share out of the carried time, once every batch has counted it."""
        cpu_ns, runnable_ns = self.share(wall_ns)
        self._carried_cpu_ns -= cpu_ns
        self._carried_runnable_ns -= runnable_ns
