"""A model's workers: the pool replaces dead ones, asks them if they are ready, and stops them.

Each worker has a fixed index in `workers`, by which the scheduler knows its instance. When a worker
dies, its place holds None, and a task starts replacements until one of them loads. The first try is
immediate. The wait then doubles, up to ten seconds, for as long as loads fail or new workers die
young.

Once a second, the pool shows each worker to the `HangWatch`. That kills a hung one, which is then
replaced like any other that died. The owner gets the same tick, for its detectors.

The pool moves no requests. Its owner, the model, sends batches to the workers' instances, and
decides what becomes of a dead worker's calls.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic_ns

from msgspec import Struct

from clearspan_engines.findings.finding import Fault, Finding
from clearspan_engines.protocol import queries

from ..calls import Call
from ..tasks import Tasks, reporting_exceptions, sleep_until_next_second, start_task
from ..tracing.recorder import Recorder
from .hang_watch import HangWatch
from .instance import MAX_BATCHES_AHEAD, Instance, InstanceOwner
from .retry_after import load_remaining_secs
from .worker import Worker

# This returns a loaded replacement for the worker at an index, or raises Fault. The flag says
# whether the history should count it as a restart.
Respawn = Callable[[int, bool], Awaitable[Worker]]

_FIRST_BACK_OFF_SECS = 0.25
_MAX_BACK_OFF_SECS = 10.0
# A worker that lived this long, or took this many requests, was not in a crash loop.
_STABLE_NS = 30 * 10**9
_STABLE_CALLS = 2 * MAX_BATCHES_AHEAD
_READY_TIMEOUT_SECS = 5  # Triton waits this long too.


class Pool:
    """The workers of one version of a local model.

    `failure` says why the latest restart failed, and is None if it worked. `restarting` has the
    indices whose replacements have yet to load.
    """

    def __init__(
        self,
        owner: InstanceOwner,
        recorder: Recorder,
        abandon_secs: float,
        restarted: Callable[[], None],
    ) -> None:
        """`restarted` is called after each attempt to restart a worker, even one that failed."""
        self.workers: list[Worker | None] = []
        self.restarts = 0
        self.failure: Finding | None = None
        self.last_loss: tuple[int, Finding] | None = None  # This has its time and its cause.
        self.is_closing = False
        self.owner = owner
        self._recorder = recorder
        self._hang_watch = HangWatch(abandon_secs)
        self._on_restart = restarted
        self._passive: list[Worker] = []
        self._tasks = Tasks()
        # This has, by index, the wait before the next restart and the time of the last one.
        self._back_off: dict[int, tuple[float, int]] = {}
        self.restarting: set[int] = set()
        # This has, by index, the time at which the latest or the next restart begins to load.
        self._load_starts_ns: dict[int, int] = {}
        self._last_restart_secs = 0.0
        self._readiness: asyncio.Task[bool] | None = None

    def adopt(self, workers: list[Worker], passive: list[Worker], respawn: Respawn) -> None:
        """Put the first workers into service. Passive ones are only kept until `stop`."""
        self.workers[:], self._passive, self._respawn = workers, passive, respawn
        for index, worker in enumerate(workers):
            self._install(index, worker)
        self._tasks.spawn(self._watch())

    def live(self) -> list[Worker]:
        return list(filter(None, self.workers))

    def vacate(self, instance: Instance) -> tuple[int, Worker]:
        """Take the worker of a lost instance out. Returns its index and the worker."""
        index, lost = next(
            (i, w) for i, w in enumerate(self.workers) if w and w.instance is instance
        )
        self.workers[index] = None
        return index, lost

    def vacancies(self) -> list[int]:
        """List the indices whose workers are being replaced."""
        return [index for index, worker in enumerate(self.workers) if worker is None]

    def by_idleness(self) -> list[int]:
        """List the live indices, longest idle first, which spreads streams over the workers."""
        live = [(w.instance.free_since_ns, index) for index, w in enumerate(self.workers) if w]
        return [index for _, index in sorted(live)]

    def replace(self, index: int, lost: Worker, failed_requests: int) -> None:
        """Start a new worker in place of one that is gone. A repeated call does nothing."""
        if self.workers[index] is lost:
            self.workers[index] = None
        if self.is_closing or self.workers[index] is not None or index in self.restarting:
            return
        wait_secs, started_ns = self._back_off.get(index, (0, 0))
        if lost.instance.calls_sent > _STABLE_CALLS or monotonic_ns() - started_ns > _STABLE_NS:
            wait_secs = 0
        if lost.exit_cause is not None and lost.counts_its_loss:
            self.last_loss = monotonic_ns(), lost.exit_cause
        self.restarting.add(index)
        self._plan_load(index, wait_secs)
        self._tasks.spawn(self._restart(index, wait_secs, counts=lost.counts_its_loss))
        if not (lost.counts_its_loss or failed_requests):
            return
        self._recorder.log.write(
            "warning",
            "worker_lost",
            model=lost.load.model,
            version=lost.load.version,
            failed_requests=failed_requests,
            restart_in_s=wait_secs,
        )

    def secs_until_restarted(self, first_load_secs: float) -> float:
        """Estimate when the first replacement will serve, from its back-off and the last load."""
        start_ns = min((self._load_starts_ns[index] for index in self.restarting), default=None)
        if start_ns is None:
            return 0
        elapsed_secs = (monotonic_ns() - start_ns) / 1e9  # This is negative during the back-off.
        return load_remaining_secs(elapsed_secs, self._last_restart_secs or first_load_secs)

    async def is_ready(self) -> bool:
        """Say whether some worker is alive, and the model's `is_ready` is true in all that are."""
        if not any(worker.has_readiness_check for worker in self.live()):
            return any(self.workers)
        if self._readiness is None or self._readiness.done():  # Concurrent probes share one check.
            self._readiness = start_task(self._ask_readiness())
        return await asyncio.shield(self._readiness)

    async def stop_replacing(self) -> None:
        """Cancel restarts and the hang watch, before `stop`."""
        self.is_closing = True
        await self._tasks.cancel()

    async def stop(self) -> None:
        await asyncio.gather(*map(_stop_worker, [*self.live(), *self._passive]))

    def _install(self, index: int, worker: Worker) -> None:
        worker.instance.owner, worker.load_record = self.owner, None
        # The owner may fail while it cleans up, and the restart must not depend on it.
        worker.after_loss = partial(self.replace, index, worker)
        worker.instance.free_since_ns = monotonic_ns()
        self.workers[index] = worker
        if worker.process.exited.is_set():  # It died while the others were loading.
            asyncio.get_running_loop().call_soon(worker.announce_loss)

    async def _restart(self, index: int, wait_secs: float, *, counts: bool) -> None:
        while self.workers[index] is None:
            await asyncio.sleep(wait_secs)
            wait_secs = min(_MAX_BACK_OFF_SECS, max(_FIRST_BACK_OFF_SECS, 2 * wait_secs))
            self.restarts += int(counts)
            try:
                worker = await self._respawn(index, counts)
            except Fault as fault:
                self.failure = fault.finding
            except Exception as error:  # Whatever it was, the next try may work.
                with reporting_exceptions():
                    self.failure = self._recorder.report_bug(error)
            else:
                self._back_off[index], self.failure = (wait_secs, monotonic_ns()), None
                self._last_restart_secs = (monotonic_ns() - self._load_starts_ns[index]) / 1e9
                self.restarting.remove(index)
                self._install(index, worker)
            self._plan_load(index, wait_secs)
            with reporting_exceptions():
                self._on_restart()

    def _plan_load(self, index: int, wait_secs: float) -> None:
        self._load_starts_ns[index] = monotonic_ns() + int(wait_secs * 1e9)

    async def _watch(self) -> None:
        while True:
            await sleep_until_next_second()
            with reporting_exceptions():
                self.owner.tick()
            for index, worker in enumerate(self.workers):
                if worker is not None:
                    with reporting_exceptions():
                        worker.instance.note_begun()
                        await self._hang_watch.check(index, worker)
                    with reporting_exceptions():
                        worker.process.lender.forget_returned()
                        worker.process.memory.trim()

    async def _ask_readiness(self) -> bool:
        workers = self.live()
        answers = await asyncio.gather(
            *(worker.ask(queries.CheckReadiness(), _READY_TIMEOUT_SECS) for worker in workers)
        )
        for worker, answer in zip(workers, answers, strict=True):
            if answer.error:
                log = self._recorder.log
                log.write("warning", "is_ready_failed", model=worker.load.model, why=answer.error)
        return bool(answers) and all(answer.value for answer in answers)


async def _stop_worker(worker: Worker) -> None:
    """Give a worker two seconds to finish its batches. One that does not skips `finalize`."""
    for _ in range(100):
        if not worker.instance.batches:
            break
        await asyncio.sleep(0.02)
    await worker.stop(gently=not worker.instance.batches)


class QueuedCall(Struct, gc=False):
    """The execution of a call that waits in a scheduler for one of a pool's instances."""

    pool: Pool
    call: Call

    def cancel(self) -> None:
        self.pool.owner.cancelled(self.call)

    def pause(self, paused: bool) -> None:
        """Do nothing, since the instance that takes the call will see that it is paused."""
