"""Finds a memory leak in a worker, and tells it from memory that grows only once."""

import mmap
import os
import threading
from collections import deque
from collections.abc import Callable
from itertools import pairwise

from msgspec import Struct

from ...findings.catalogue.workers import MEMORY_GROWTH
from ..reporter import Reporter
from ..stacks import StackInspector
from ..state import WorkerState
from .base import WorkerDetector

_WINDOWS = 8
# This maps a window's length in requests to the least growth, over all windows, that is a leak.
# Longer windows catch slower leaks.
_MIN_GROWTH_MIB = {8: 48, 24: 64, 64: 96, 512: 96, 4096: 96, 32768: 96}
_SAMPLE_EVERY = min(_MIN_GROWTH_MIB)
_HINT = "look for a list, dict or cache that gains an entry with each request"
# These engines run none of the model's Python, so there is no list or dict to look for.
_HINT_OF_ENGINE = {
    "onnx": "try another version of ONNX Runtime; if the inputs' shapes vary, first set the "
    "parameter `enable_mem_pattern` to false, since it keeps a plan for each shape",
    "torch": "look for a buffer or attribute that `forward` appends to; if the inputs' shapes "
    "vary, pad them to a few sizes, since PyTorch caches kernels for each shape",
}
_HINT_FOR_SEQUENCES = (
    "the model is not told of a sequence that expires, so state that it frees only at END stays "
    f"for ever; drop such state by its age, or else {_HINT}"
)


class PrivateMemory:
    """Reads the resident memory of this process that is neither shared nor a mapped file."""

    def __init__(self) -> None:
        self._statm = os.open("/proc/self/statm", os.O_RDONLY)

    def size_bytes(self) -> int:
        _, resident, shared = map(int, os.pread(self._statm, 64, 0).split()[:3])
        return (resident - shared) * mmap.PAGESIZE


class MemorySample(Struct, frozen=True, gc=False):
    """The worker's private memory in bytes, after it had served this many requests."""

    requests: int
    size: int


class MemoryGrowthDetector(WorkerDetector):
    """Warns when the worker's private memory grows in step with the requests that it serves."""

    def __init__(self, state: WorkerState, reporter: Reporter, stacks: StackInspector) -> None:
        super().__init__(state, reporter, stacks)
        # Instances that share a process count their requests together, since its memory is one.
        self._series = state.shared.get("memory_series", MemorySeries)
        self._memory = state.shared.get("private_memory", PrivateMemory)
        self._most_open = self._most_borrowed = 0

    def after_batch(self, request_count: int) -> None:
        if self.state.growth_is_explained:
            self.state.growth_is_explained = False
            self._series.forget()
        if leak := self._series.add(request_count, self._private_bytes):
            sizes = [sample.size for sample in leak]
            each_kib = _bytes_per_request(leak[0], leak[-1]) / 1024
            finding = self.reporter.finding(
                MEMORY_GROWTH,
                f"the memory of model `{self.reporter.model}` grows with every request: from "
                f"{sizes[0] >> 20} to {sizes[-1] >> 20} MiB, about {each_kib:,.0f} KiB each",
                self._hint(),
                instance=self.reporter.load.instance,
                sizes_mib=[size >> 20 for size in sizes],
            )
            self.reporter.report(finding)

    def _hint(self) -> str:
        load = self.reporter.load
        in_python = _HINT_FOR_SEQUENCES if "sequence_batching" in load.config else _HINT
        return _HINT_OF_ENGINE.get(load.engine, in_python)

    def _private_bytes(self) -> int:
        if len(self.state.calls) > self._most_open:  # More open streams do need more memory.
            self._most_open = len(self.state.calls)
            self._series.forget()
        # A borrowed input becomes private when the model writes to it. A copied one never does.
        if (borrowed := sum(self.state.loan_flags)) > self._most_borrowed:
            self._most_borrowed = borrowed
            self._series.forget()
        return self._memory.size_bytes()


class MemorySeries:
    """A process's memory, sampled by requests and not by time, since a burst is quickly over.

    A leak adds a similar amount in every window of requests; weights that load late, a cache that
    fills or an allocator that settles do not.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # `measure` may call `forget`.
        self._requests = 0
        self._due = _SAMPLE_EVERY
        self._samples = {
            window: deque[MemorySample](maxlen=_WINDOWS + 1) for window in _MIN_GROWTH_MIB
        }

    def add(self, requests: int, measure: Callable[[], int]) -> list[MemorySample] | None:
        """Count these requests, and take a sample if one is due. Return the samples of a leak."""
        self._requests += requests
        if self._requests < self._due:
            return None
        with self._lock:
            if self._requests < self._due:  # Another instance has just taken this sample.
                return None
            self._due = self._requests + _SAMPLE_EVERY
            return self._judge(MemorySample(self._requests, measure()))

    def forget(self) -> None:
        with self._lock:
            for samples in self._samples.values():
                samples.clear()

    def _judge(self, sample: MemorySample) -> list[MemorySample] | None:
        for window, samples in self._samples.items():
            if samples and sample.requests - samples[-1].requests < window:
                continue
            samples.append(sample)
            if _is_leak(samples, _MIN_GROWTH_MIB[window] << 20):
                evidence = list(samples)
                samples.clear()
                return evidence
        return None


def _is_leak(samples: deque[MemorySample], min_growth: int) -> bool:
    if len(samples) <= _WINDOWS or samples[-1].size - samples[0].size < min_growth:
        return False
    least = min(_bytes_per_request(*pair) for pair in pairwise(samples))
    return 3 * least >= _bytes_per_request(samples[0], samples[-1])


def _bytes_per_request(first: MemorySample, last: MemorySample) -> float:
    return (last.size - first.size) / (last.requests - first.requests)
