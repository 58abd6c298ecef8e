"""A model's workers: it replaces the dead and the hung, asks if they are ready, and stops them."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic_ns

from clearspan_engines.findings.finding import Fault, Finding
from clearspan_engines.protocol import queries

from ..tasks import Tasks, reporting_exceptions, start_task
from ..tracing.recorder import Recorder
from .hang_watch import HangWatch
from .instance import MAX_AHEAD, Instance, Owner

# Gives a loaded replacement for the instance at an index, or raises Fault.
Respawn = Callable[[int], Awaitable[Instance]]

_TICK_SECS = 1.0
_FIRST_BACK_OFF_SECS = 0.25
_MAX_BACK_OFF_SECS = 10.0
# A worker that lived this long, or took this many requests, was not in a crash loop.
_STABLE_NS = 30 * 10**9
_STABLE_CALLS = 2 * MAX_AHEAD
_READY_TIMEOUT_SECS = 5  # Triton's


class Pool:
    def __init__(
        self, owner: Owner, recorder: Recorder, abandon_secs: float, restarted: Callable[[], None]
    ) -> None:
        """`restarted` is called after each try, whether or not it worked."""
        self.instances: list[Instance | None] = []  # None while it is being replaced
        self.restarts = 0
        self.failure: Finding | None = None  # of the last try
        self.is_closing = False
        self._owner = owner
        self._recorder = recorder
        self._hangs = HangWatch(abandon_secs)
        self._restarted = restarted
        self._passive: list[Instance] = []
        self._tasks = Tasks()
        self._back_off: dict[int, tuple[float, int]] = {}  # by instance: seconds, and since when
        self._restarting: set[int] = set()
        self._readiness: asyncio.Task[bool] | None = None

    def adopt(self, instances: list[Instance], passive: list[Instance], respawn: Respawn) -> None:
        self.instances[:], self._passive, self._respawn = instances, passive, respawn
        for index, instance in enumerate(instances):
            self._take_on(index, instance)
        self._tasks.spawn(self._watch())

    def live(self) -> list[Instance]:
        return list(filter(None, self.instances))

    def vacancies(self) -> list[int]:
        return [index for index, instance in enumerate(self.instances) if instance is None]

    def by_idleness(self) -> list[int]:
        """The longest idle first, which spreads streams over a decoupled model's instances."""
        live = [(i.free_since_ns, index) for index, i in enumerate(self.instances) if i]
        return [index for _, index in sorted(live)]

    def replace(self, index: int, lost: Instance, failed_requests: int) -> None:
        """Start a new worker in place of one that is gone. A repeated call does nothing."""
        if self.instances[index] is lost:
            self.instances[index] = None
        if self.is_closing or self.instances[index] is not None or index in self._restarting:
            return
        wait_secs, started_ns = self._back_off.get(index, (0, 0))
        if lost.calls_sent > _STABLE_CALLS or monotonic_ns() - started_ns > _STABLE_NS:
            wait_secs = 0
        self._restarting.add(index)
        self._tasks.spawn(self._restart(index, wait_secs))
        self._recorder.log.write(
            "warning",
            "worker_lost",
            model=lost.load.model,
            version=lost.load.version,
            failed_requests=failed_requests,
            restart_in_s=wait_secs,
        )

    async def is_ready(self) -> bool:
        if not any(instance.has_readiness_check for instance in self.live()):
            return any(self.instances)
        if self._readiness is None or self._readiness.done():  # those who ask together share one
            self._readiness = start_task(self._ask_readiness())
        return await asyncio.shield(self._readiness)

    async def stop_replacing(self) -> None:
        self.is_closing = True
        await self._tasks.cancel()

    async def stop(self) -> None:
        await asyncio.gather(*map(_stop, [*self.live(), *self._passive]))

    def _take_on(self, index: int, instance: Instance) -> None:
        instance.owner, instance.load_record = self._owner, None
        # The owner may fail while it cleans up, and the restart must not depend on it.
        instance.after_loss = partial(self.replace, index, instance)
        instance.free_since_ns = monotonic_ns()
        self.instances[index] = instance
        if instance.process.exited.is_set():  # it died while the others were loading
            asyncio.get_running_loop().call_soon(instance.lost, instance.verdict)

    async def _restart(self, index: int, wait_secs: float) -> None:
        while self.instances[index] is None:
            await asyncio.sleep(wait_secs)
            wait_secs = min(_MAX_BACK_OFF_SECS, max(_FIRST_BACK_OFF_SECS, 2 * wait_secs))
            self.restarts += 1
            try:
                instance = await self._respawn(index)
            except Fault as fault:
                self.failure = fault.finding
            except Exception as error:  # whatever it was, the next try may work
                with reporting_exceptions():
                    self.failure = self._recorder.report_bug(error)
            else:
                self._back_off[index], self.failure = (wait_secs, monotonic_ns()), None
                self._restarting.remove(index)
                self._take_on(index, instance)
            with reporting_exceptions():
                self._restarted()

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECS)
            for index, instance in enumerate(self.instances):
                if instance is not None:
                    with reporting_exceptions():
                        instance.note_begun()
                        await self._hangs.check(index, instance)
                    with reporting_exceptions():
                        instance.process.memory.trim()

    async def _ask_readiness(self) -> bool:
        instances = self.live()
        answers = await asyncio.gather(
            *(i.ask(queries.CheckReadiness(), _READY_TIMEOUT_SECS) for i in instances)
        )
        for instance, answer in zip(instances, answers, strict=True):
            if answer.error:
                model = instance.load.model
                self._recorder.log.write(
                    "warning", "is_ready_failed", model=model, why=answer.error
                )
        return bool(answers) and all(answer.value for answer in answers)


async def _stop(instance: Instance) -> None:
    """One that is still executing would never get to `finalize`, so it is not waited for long."""
    for _ in range(100):
        if not instance.batches:
            break
        await asyncio.sleep(0.02)
    await instance.stop(gently=not instance.batches)
