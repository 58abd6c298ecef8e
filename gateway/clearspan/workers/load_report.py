"""Logs how a long load is getting on, so that nobody mistakes it for a hang.

The figures come from the kernel, so they need no help from a model that holds the GIL. The stage is
a download or a compiler, if the kernel shows one, or else whatever the workers last said.
"""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import psutil

from ..tasks import start_task
from ..tracing.log import Log
from .activity import cpu_secs_of
from .worker import Worker

_SAMPLE_SECS = 2
# A load is reported this often in its first minute, and less often afterwards.
_EARLY_REPORT_SECS, _LATE_REPORT_SECS = 10, 30
_EARLY_SECS = 60
# Hugging Face's libraries and torch.hub give these endings to a file that is still arriving.
_DOWNLOAD_SUFFIXES = (".incomplete", ".partial")
_COMPILERS = frozenset(("cc1", "cc1plus", "cicc", "clang", "clang++", "hipcc", "nvcc", "ptxas"))
_MIB = 1 << 20


@dataclass
class LoadSample:
    """The totals of a load's workers and their descendants at one moment."""

    cpu_secs: float = 0.0
    read_bytes: int = 0
    written_bytes: int = 0
    memory_bytes: int = 0
    is_downloading: bool = False
    is_compiling: bool = False


class LoadReport:
    """Turns the samples of one load into log lines. It has no clock, and reads nothing itself."""

    def __init__(self) -> None:
        self._last = self._reported = LoadSample()
        self._reported_at_secs = 0.0
        self._due_secs: float = _EARLY_REPORT_SECS
        self._downloaded_bytes = 0

    def observe(self, sample: LoadSample, stage: str, elapsed_secs: float) -> dict[str, Any] | None:
        """Take a sample, and return the fields of a line if one is due."""
        # The kernel does not count what a socket receives, but a download is also written to disk.
        if sample.is_downloading or self._last.is_downloading:
            self._downloaded_bytes += max(0, sample.written_bytes - self._last.written_bytes)
        self._last = sample
        if elapsed_secs < self._due_secs:
            return None
        if sample.is_downloading or sample.is_compiling:
            stage = "downloading" if sample.is_downloading else "compiling"
        fields: dict[str, Any] = {"elapsed_secs": round(elapsed_secs), "stage": stage}
        if self._downloaded_bytes:
            fields["downloaded_mib"] = round(self._downloaded_bytes / _MIB)
        cpu_secs = max(0, sample.cpu_secs - self._reported.cpu_secs)
        fields["read_mib"] = round(sample.read_bytes / _MIB)
        fields["memory_mib"] = round(sample.memory_bytes / _MIB)
        fields["cpu_cores"] = round(cpu_secs / (elapsed_secs - self._reported_at_secs), 1)
        self._reported, self._reported_at_secs = sample, elapsed_secs
        while self._due_secs <= elapsed_secs:
            is_early = self._due_secs < _EARLY_SECS
            self._due_secs += _EARLY_REPORT_SECS if is_early else _LATE_REPORT_SECS
        return fields


@contextmanager
def reporting_load(log: Log, workers: Sequence[Worker]) -> Iterator[None]:
    """Log the progress of one model's workers, for as long as this block loads them."""
    task = start_task(_report(log, workers))
    try:
        yield
    finally:
        task.cancel()


async def _report(log: Log, workers: Sequence[Worker]) -> None:
    clock, report, load = asyncio.get_running_loop().time, LoadReport(), workers[0].load
    began = clock()
    while True:
        await asyncio.sleep(_SAMPLE_SECS)
        pids = [w.process.pid for w in workers if w.process.pid and not w.process.exited.is_set()]
        sample = await asyncio.to_thread(sample_load, list(set(pids)))
        stage = ", ".join(dict.fromkeys(w.load_stage for w in workers if w.load_stage))
        if fields := report.observe(sample, stage, clock() - began):
            log.write("info", "model_loading", model=load.model, version=load.version, **fields)


def sample_load(pids: Sequence[int]) -> LoadSample:
    """Sample some workers' processes. This reads much of /proc, so call it off the event loop."""
    sample = LoadSample()
    for pid in pids:
        with suppress(psutil.Error, OSError):
            worker = psutil.Process(pid)
            for process in (worker, *worker.children(recursive=True)):
                with suppress(psutil.Error, OSError):
                    _add(process, sample)
    return sample


def _add(process: psutil.Process, sample: LoadSample) -> None:
    sample.cpu_secs += cpu_secs_of(process)
    sample.memory_bytes += process.memory_info().rss
    sample.is_compiling |= process.name() in _COMPILERS
    if hasattr(process, "io_counters"):  # The kernel may have been built without them.
        counters = process.io_counters()
        # A mapped file, as weights often are, counts only among the bytes that came from a disk.
        sample.read_bytes += max(counters.read_chars, counters.read_bytes)
        sample.written_bytes += counters.write_chars
    sample.is_downloading |= any(f.path.endswith(_DOWNLOAD_SUFFIXES) for f in process.open_files())
