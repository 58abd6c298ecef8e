"""Measures the workers' threads for `detectors/busy_threads.py`.

It watches all models at once, because they share the cores. It spends more only as suspicion grows:

1. While no model has work, it reads nothing.
2. While some have, it reads their processes' CPU time once a second.
3. If they use most of the CPU, it samples the state of each of their threads for two seconds. It
   then rests, for longer each time that the load stays high.
"""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ..detectors import procfs
from ..detectors.busy_threads import BUSY_THREADS, CpuLimit, ModelThreads, find_oversubscription
from ..detectors.cpu_quota import cpu_quota
from ..detectors.throttle import Throttle
from ..models.local import LocalModel
from ..models.model import Model
from ..tracing.recorder import Recorder

_TICK_SECS = 1.0
_SAMPLE_COUNT = 16
_SAMPLE_GAP_SECS = 0.125
_MAX_REST_SECS = 60.0


@dataclass(frozen=True)
class _ActiveModel:
    """What is needed of a model, so that the watch does not keep an unloaded one alive."""

    name: str
    version: str
    engine: str
    pids: tuple[int, ...]  # This has one for each instance, so a shared process is repeated.


class ThreadWatch:
    """Reports models that keep more threads busy than there are cores."""

    def __init__(self, list_models: Callable[[], Iterable[Model]], recorder: Recorder) -> None:
        self._list_models = list_models
        self._recorder = recorder
        self._throttle = Throttle()
        self._calls_sent: dict[int, int] = {}  # This is by worker, as of the previous look.

    async def run(self) -> None:
        """Watch until cancelled."""
        rest_secs = _TICK_SECS
        while True:
            if not (models := self._active_models()):
                rest_secs = _TICK_SECS
                await asyncio.sleep(_TICK_SECS)
            elif await self._inspect(models):
                await asyncio.sleep(rest_secs)
                rest_secs = min(_MAX_REST_SECS, 2 * rest_secs)
            else:
                rest_secs = _TICK_SECS

    def _active_models(self) -> list[_ActiveModel]:
        """List the local models that have work now, or have had any since the previous look."""
        active, before = [], self._calls_sent
        self._calls_sent = {}
        for model in self._list_models():
            if isinstance(model, LocalModel) and (workers := model.pool.live()):
                sent = {worker.thread_id: worker.instance.calls_sent for worker in workers}
                self._calls_sent |= sent
                if model.open_calls or any(n != before.get(id, 0) for id, n in sent.items()):
                    engine, pids = workers[0].load.engine, tuple(w.process.pid for w in workers)
                    active.append(_ActiveModel(model.name, model.version, engine, pids))
        return active

    async def _inspect(self, models: list[_ActiveModel]) -> bool:
        """Measure for at least a tick, and report. Returns whether the threads were sampled."""
        loop, leaders = asyncio.get_running_loop(), {pid for m in models for pid in m.pids}
        sessions, limit, first_secs = await asyncio.to_thread(_survey, leaders)
        pids = [pid for members in sessions.values() for pid in members]
        began = loop.time()
        await asyncio.sleep(_TICK_SECS)
        second_secs = await asyncio.to_thread(procfs.cpu_secs, pids)
        if not limit.is_mostly_used((second_secs - first_secs) / (loop.time() - began)):
            return False

        began, runnable = loop.time(), dict.fromkeys(leaders, 0.0)
        cpus = {leader: procfs.allowed_cpus([leader]) for leader in leaders}
        for _ in range(_SAMPLE_COUNT):
            await asyncio.sleep(_SAMPLE_GAP_SECS)
            for leader, sample in (await asyncio.to_thread(_sample, sessions)).items():
                runnable[leader] += sample.runnable / _SAMPLE_COUNT
                # OpenMP may bind each thread to one CPU, so the main threads' affinity is too few.
                cpus[leader] |= sample.cpus
        third_secs = await asyncio.to_thread(procfs.cpu_secs, pids)
        used_cores = (third_secs - second_secs) / (loop.time() - began)

        measured = [
            ModelThreads(
                m.name, m.version, m.engine, [runnable[p] / m.pids.count(p) for p in m.pids]
            )
            for m in models
        ]
        # The CPUs of a worker that is mostly idle are of no use to others that may not run there.
        usable = {cpu for pid in leaders if runnable[pid] >= BUSY_THREADS for cpu in cpus[pid]}
        limit = CpuLimit(len(usable), limit.quota)
        for finding in find_oversubscription(measured, used_cores, limit):
            if self._throttle.allows(finding.key, int(loop.time() * 1e9)):
                self._recorder.report_alone(finding)
        return True


def _survey(leaders: set[int]) -> tuple[dict[int, list[int]], CpuLimit, float]:
    """Return each worker's processes, the limit that they share, and their CPU time so far."""
    sessions = procfs.session_members(leaders)
    limit = CpuLimit(len(procfs.allowed_cpus(leaders)), cpu_quota())
    return sessions, limit, sum(map(procfs.cpu_secs, sessions.values()))


def _sample(sessions: dict[int, list[int]]) -> dict[int, procfs.ThreadSample]:
    return {leader: procfs.sample_threads(pids) for leader, pids in sessions.items()}
