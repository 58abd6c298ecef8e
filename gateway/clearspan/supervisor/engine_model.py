"""A model that runs in workers: it feeds its instances from a scheduler, and replaces the dead."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic_ns
from typing import Any

from clearspan_engines.contract.catalogue import workers as codes
from clearspan_engines.contract.catalogue.requests import MODEL_UNAVAILABLE
from clearspan_engines.contract.findings import Fault, Finding
from clearspan_engines.contract.frames import Executed, Response
from clearspan_engines.contract.signature import Signature

from ..scheduling.calls import Call
from ..scheduling.model import Model
from ..scheduling.ordering import InOrder
from ..scheduling.scheduler import Refusals, Scheduler
from ..tasks import Tasks
from .deadlock import explain_deadlock, is_deadlocked
from .host import Host
from .instance import Batch, Instance, Owner

# A quick model is sent batches ahead, so that it never waits for the gateway: this much work.
_AHEAD_NS = 5_000_000
_MAX_AHEAD = 64
_TICK_SECS = 1.0
_FIRST_BACK_OFF_SECS = 0.25
_MAX_BACK_OFF_SECS = 10.0
# A worker that lived this long, or took this many requests, was not in a crash loop.
_STABLE_NS = 30 * 10**9
_STABLE_CALLS = 2 * _MAX_AHEAD
_READY_TIMEOUT_SECS = 5  # Triton's


class EngineModel(Model, Owner):
    def __init__(
        self,
        signature: Signature,
        config: Any,
        digest: str,
        host: Host,
        scheduler: Scheduler,
        *,
        preserve_ordering: bool,
        abandon_secs: float,
    ) -> None:
        super().__init__(signature, config, digest, host.recorder)
        self.instances: list[Instance | None] = []  # None while it is being replaced
        self.restarts = 0
        self._scheduler = scheduler
        self._in_order = InOrder() if preserve_ordering else None
        self._abandon_secs = abandon_secs
        self._loop = asyncio.get_running_loop()
        self._passive: list[Instance] = []
        self._pump_due = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_ns: int | None = None
        self._tasks = Tasks()
        self._retried: set[Call] = set()
        self._restart_failure: Finding | None = None
        self._back_off: dict[int, tuple[float, int]] = {}  # by instance: seconds, and since when
        self._readiness: asyncio.Task[bool] | None = None
        self._closing = False

    def adopt(
        self,
        instances: list[Instance],
        passive: list[Instance],
        respawn: Callable[[int], Awaitable[Instance]],
    ) -> None:
        """`respawn` gives a loaded replacement for the instance at an index, or raises Fault."""
        self.instances, self._passive, self._respawn = list(instances), passive, respawn
        for index, instance in enumerate(instances):
            self._take_on(index, instance)
        self._tasks.spawn(self._watch())

    def is_up(self) -> bool:
        return any(self.instances)

    async def is_ready(self) -> bool:
        if not any(instance and instance.has_readiness_check for instance in self.instances):
            return self.is_up()
        if self._readiness is None or self._readiness.done():  # those who ask together share one
            self._readiness = asyncio.create_task(self._ask_readiness())
        return await asyncio.shield(self._readiness)

    def pending_count(self) -> int:
        sent_ahead = sum(len(instance.unbegun()) for instance in self.instances if instance)
        return len(self._scheduler) + sent_ahead

    def refresh(self) -> None:
        for instance in filter(None, self.instances):
            instance.note_begun()

    async def close(self) -> None:
        self._closing = True
        await self._tasks.cancel()
        self._refuse_waiting(self._unavailable("it is being unloaded"))
        instances = [*filter(None, self.instances), *self._passive]
        # One that is still executing would never get to `finalize`.
        await asyncio.gather(*(self._stop_instance(instance) for instance in instances))

    def responded(self, call: Call, response: Response) -> None:
        if self._scheduler.follows_calls:
            self._scheduler.answered(call, response)
            self._wake()  # the end of a request may free its sequence
        if self._in_order is None:
            self.deliver(call, response)
        else:
            self._in_order.add(call, response)
            self._release_in_order()

    def executed(self, instance: Instance, batch: Batch, frame: Executed) -> None:
        self.statistics.add_batch(
            batch.fact.rows,
            frame.called_ns - frame.begun_ns,
            frame.returned_ns - frame.called_ns,
            frame.ended_ns - frame.returned_ns,
        )
        scheduler = self._scheduler
        if scheduler.follows_calls or self._in_order is not None or len(scheduler):
            self._wake()
        if not (scheduler.follows_calls or frame.rescheduled):
            return
        for call, id in zip(batch.calls, batch.ids, strict=True):
            again = id in frame.rescheduled
            queued = scheduler.executed(call, frame.ended_ns, again=again)
            if again and not queued and not call.ended:
                instance.cancel(call)
                self.fail(call, self._not_iterative())

    def instance_lost(
        self, instance: Instance, cause: Finding | None, begun: list[Call], unbegun: list[Call]
    ) -> None:
        index = self.instances.index(instance)
        self.instances[index] = None
        cause = cause or self._unavailable("it is being unloaded")
        # A request that brought a second worker down before it began is not tried on a third.
        self._retried = {call for call in self._retried if not call.ended}
        again = [call for call in unbegun if call not in self._retried and not self._closing]
        self._retried.update(again)
        for call in again:
            call.state = call.step.batch = None
        self._scheduler.put_back(again)
        refusals = self._scheduler.instance_lost(index)
        failed = [call for call in (*begun, *unbegun) if call not in again]
        self._refuse([(call, cause) for call in failed] + refusals)
        if self._closing:
            return
        if not failed:
            self.recorder.report_alone(cause)
        if instance.calls_sent > _STABLE_CALLS:
            self._back_off.pop(index, None)
        self._tasks.spawn(self._restart(index, len(failed)))
        self._wake()

    def _start(self, call: Call, now_ns: int) -> None:
        if self._restart_failure is not None and not self.is_up():
            raise Fault(self._unavailable(self._restart_failure.message))
        self._scheduler.add(call, now_ns)
        call.step.queued = True
        first = self.instances[0]
        if first is not None and first.outcalls.holding and is_deadlocked(self):
            self._refuse(self._scheduler.remove(call))
            raise Fault(explain_deadlock(call))
        if self._in_order is not None and not self.config.dynamic_batching.priority_levels:
            self._in_order.expect(call)
        if self._pump_due:
            return
        if self._scheduler.gathers or first is None or first.batches:
            self._wake()
        else:  # an idle worker can begin while this turn of the loop goes on
            self._pump()

    def _stop(self, call: Call) -> None:
        self._refuse(self._scheduler.remove(call))
        if call.state is not None:
            call.state[0].cancel(call)
            self._scheduler.answered(call, Response(0, None, at_ns=monotonic_ns()))
        self._wake()

    def _pause(self, call: Call, paused: bool) -> None:
        if call.state is not None:
            call.state[0].pause(call, paused)

    def _wake(self) -> None:
        """Pump once this turn of the loop is over, so what arrives together leaves together."""
        if not self._pump_due:
            self._pump_due = True
            self._loop.call_soon(self._pump)

    def _pump(self) -> None:
        self._pump_due = False
        scheduler, now_ns = self._scheduler, monotonic_ns()
        self._refuse(scheduler.expire(now_ns))
        may_send_ahead = scheduler.sends_ahead and len(self.instances) == 1
        for index, instance in self._by_idleness():
            depth = 1
            if may_send_ahead and instance.usual_batch_ns:
                depth = min(_MAX_AHEAD, 1 + _AHEAD_NS // instance.usual_batch_ns)
            while len(instance.batches) < depth:
                dispatch = scheduler.take(index, now_ns, ahead=bool(instance.batches))
                if dispatch is None:
                    break
                if self._in_order is not None:
                    for call in dispatch.calls:
                        self._in_order.expect(call)
                instance.run(dispatch, now_ns)
            instance.flush()
        if self._in_order is not None:
            self._release_in_order()
        self._set_timer(scheduler.next_deadline_ns(now_ns), now_ns)

    def _by_idleness(self) -> list[tuple[int, Instance]]:
        """The longest idle first, which spreads streams over a decoupled model's instances."""
        live = [(index, instance) for index, instance in enumerate(self.instances) if instance]
        return live if len(live) < 2 else sorted(live, key=lambda pair: pair[1].free_since_ns)

    def _set_timer(self, due_ns: int | None, now_ns: int) -> None:
        if due_ns is None or (self._timer_ns is not None and self._timer_ns <= due_ns):
            return
        if self._timer is not None:
            self._timer.cancel()
        self._timer_ns = due_ns
        # The loop's timers count whole milliseconds. Below one, this polls it each turn.
        self._timer = self._loop.call_later(min(3600, (due_ns - now_ns) / 1e9), self._on_timer)

    def _on_timer(self) -> None:
        self._timer = self._timer_ns = None
        self._wake()

    def _release_in_order(self) -> None:
        for call, response in self._in_order.release() if self._in_order else ():
            self.deliver(call, response)

    def _refuse(self, refusals: Refusals) -> None:
        for call, finding in refusals:
            self.fail(call, finding)

    def _refuse_waiting(self, finding: Finding) -> None:
        for call in self._scheduler.waiting():
            self._refuse([(other, finding) for other, _ in self._scheduler.remove(call)])
            self.fail(call, finding)

    def _take_on(self, index: int, instance: Instance) -> None:
        instance.owner, instance.load_record = self, None
        self.instances[index] = instance
        if instance.process.exited.is_set():  # it died while the others were loading
            self._loop.call_soon(instance.lost, instance.verdict)

    async def _restart(self, index: int, failed_requests: int) -> None:
        wait_secs, started_ns = self._back_off.get(index, (0, 0))
        if monotonic_ns() - started_ns > _STABLE_NS:
            wait_secs = 0
        fields = {"model": self.name, "version": self.version, "failed_requests": failed_requests}
        self.recorder.log.write("warning", "worker_lost", **fields, restart_in_s=wait_secs)
        while True:
            await asyncio.sleep(wait_secs)
            wait_secs = min(_MAX_BACK_OFF_SECS, max(_FIRST_BACK_OFF_SECS, 2 * wait_secs))
            self.restarts += 1
            try:
                instance = await self._respawn(index)
                break
            except Exception as error:  # whatever it was, the next try may work
                failure = (
                    error.finding if isinstance(error, Fault) else self.recorder.report_bug(error)
                )
                self._restart_failure = failure
                if not self.is_up():
                    self._refuse_waiting(self._unavailable(failure.message))
        self._back_off[index] = (wait_secs, monotonic_ns())
        self._restart_failure = None
        self._take_on(index, instance)
        self._wake()

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECS)
            for instance in filter(None, self.instances):
                instance.note_begun()
                instance.process.memory.trim()
                silent_secs = (monotonic_ns() - instance.progress_ns) / 1e9
                if silent_secs > self._abandon_secs and instance.is_abandoned():
                    where = (await instance.ask("executing", 1)).value
                    if instance.is_abandoned():
                        instance.replace(self._hung(instance, silent_secs, where))

    async def _ask_readiness(self) -> bool:
        instances = list(filter(None, self.instances))
        answers = await asyncio.gather(*(i.ask("ready", _READY_TIMEOUT_SECS) for i in instances))
        for answer in answers:
            if answer.error:
                self.recorder.log.write(
                    "warning", "is_ready_failed", model=self.name, why=answer.error
                )
        return bool(answers) and all(answer.value for answer in answers)

    async def _stop_instance(self, instance: Instance) -> None:
        for _ in range(100):
            if not instance.batches:
                break
            await asyncio.sleep(0.02)
        await instance.stop(gently=not instance.batches)

    def _finding(self, code: Any, message: str, hint: str, **context: Any) -> Finding:
        finding: Finding = code(message, hint, model=self.name, version=self.version, **context)
        return finding

    def _unavailable(self, why: str) -> Finding:
        message = f"model `{self.name}` has no worker: {why}"
        return self._finding(MODEL_UNAVAILABLE, message, "try again when the model is ready")

    def _not_iterative(self) -> Finding:
        return self._finding(
            codes.RESCHEDULE_REFUSED,
            f"model `{self.name}` rescheduled a request, but its sequences are not iterative",
            "add `sequence_batching { iterative_sequence: true }` to its config.pbtxt",
        )

    def _hung(self, instance: Instance, silent_secs: float, where: str | None) -> Finding:
        return self._finding(
            codes.WORKER_HUNG,
            f"the worker of model `{self.name}` made no progress for {silent_secs:.0f} s on "
            "requests that their clients had given up, so it was replaced",
            "check `is_cancelled()` in long loops; if the model is only slow, raise --abandon-secs",
            instance=instance.load.instance,
            where=where,
        )
