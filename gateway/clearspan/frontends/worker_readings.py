"""What a scrape reads from the worker processes. A worker that is stuck cannot hold it up."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from time import monotonic, thread_time
from weakref import WeakKeyDictionary

import msgspec
import psutil

from clearspan_engines.protocol import queries

from ..detectors import procfs
from ..metrics.readings import BackgroundReading
from ..workers.worker import Worker

_ASK_SECS = 0.25
# An engine's worker is busy streaming, and has hundreds of samples to gather.
_ENGINE_PATIENCE_SECS = 1.0
_ENGINE_ANSWER_SECS = 60.0
# Measuring children's memory walks their page tables. It may take this share of one core.
_MEMORY_CPU_SHARE = 0.02

_Families = list[queries.EngineFamily]


class WorkerReadings:
    """Keeps each worker's last answers, which stand while its model holds the GIL."""

    def __init__(self) -> None:
        self._futures: WeakKeyDictionary[Worker, dict[str, int]] = WeakKeyDictionary()
        self._engines: WeakKeyDictionary[Worker, BackgroundReading[_Families | None]]
        self._engines = WeakKeyDictionary()
        self._with_children = BackgroundReading[dict[int, int]]({}, _ASK_SECS)
        self._memory_due = 0.0

    async def refresh(self, workers: list[Worker]) -> None:
        pids = [worker.process.pid for worker in workers]
        await asyncio.gather(
            *map(self._ask_futures, workers),
            *map(self._ask_engine, workers),
            self._with_children.refresh(partial(asyncio.to_thread, self._measure_memory, pids)),
        )

    def futures(self, worker: Worker) -> dict[str, int]:
        return self._futures.get(worker, {})

    def engine_families(self, workers: list[Worker]) -> Iterator[queries.EngineFamily]:
        for worker in workers:
            if reading := self._engines.get(worker):
                yield from reading.value or ()

    def resident_bytes(self, worker: Worker) -> int:
        """Return the memory of a worker and its children. Theirs may be from an earlier scrape."""
        pid, own_bytes = worker.process.pid, 0
        with suppress(psutil.Error):
            own_bytes = psutil.Process(pid).memory_info().rss
        return max(own_bytes, self._with_children.value.get(pid, 0))

    async def _ask_futures(self, worker: Worker) -> None:
        answer = await worker.ask(queries.CountFutures(), _ASK_SECS)
        if answer.value is not None:
            self._futures[worker] = answer.value

    async def _ask_engine(self, worker: Worker) -> None:
        reading = self._engines.setdefault(worker, BackgroundReading(None, _ENGINE_PATIENCE_SECS))
        if reading.value != []:  # Most engines have no metrics, and are not asked again.
            await reading.refresh(partial(_collect_metrics, worker))

    def _measure_memory(self, pids: list[int]) -> dict[int, int] | None:
        """Measure the workers that have children, unless that has used up its share of the CPU."""
        if monotonic() < self._memory_due:
            return None
        sessions = procfs.session_members(pids)
        before_secs = thread_time()
        totals = {pid: procfs.resident_bytes(ids) for pid, ids in sessions.items() if len(ids) > 1}
        self._memory_due = monotonic() + (thread_time() - before_secs) / _MEMORY_CPU_SHARE
        return totals


async def _collect_metrics(worker: Worker) -> _Families | None:
    answer = await worker.ask(queries.CollectMetrics(), _ENGINE_ANSWER_SECS)
    return None if answer.value is None else msgspec.convert(answer.value, _Families)
