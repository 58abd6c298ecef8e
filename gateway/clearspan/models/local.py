"""A model that runs in workers: it feeds its instances from a scheduler."""

import asyncio
from time import monotonic_ns
from typing import Any

from clearspan_engines.findings.catalogue.requests import MODEL_UNAVAILABLE
from clearspan_engines.findings.catalogue.workers import RESCHEDULE_REFUSED
from clearspan_engines.findings.finding import Fault, Finding
from clearspan_engines.protocol.frames import Executed, Response
from clearspan_engines.protocol.signature import Signature

from ..batching.ordering import InOrder
from ..batching.scheduler import Refusals, Scheduler
from ..calls import Call
from ..tasks import reporting_exceptions
from ..workers.instance import Batch, Instance, Owner
from ..workers.pool import Pool, Respawn
from ..workers.services import Host
from .deadlock import explain_deadlock, is_deadlocked
from .model import Model


class LocalModel(Model, Owner):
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
        self.pool = Pool(self, host.recorder, abandon_secs, self._on_restart)
        self.instances = self.pool.instances
        self._scheduler = scheduler
        scheduler.resume = self._wake
        self._in_order = InOrder() if preserve_ordering else None
        self._sends_ahead = self._needs_no_queue = False
        self._loop = asyncio.get_running_loop()
        self._pump_due = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_ns: int | None = None
        self._retried: set[Call] = set()

    def adopt(self, instances: list[Instance], passive: list[Instance], respawn: Respawn) -> None:
        self._sends_ahead = self._scheduler.sends_ahead and len(instances) == 1
        self._needs_no_queue = self._sends_ahead and not self._scheduler.gathers
        self.pool.adopt(instances, passive, respawn)

    def is_up(self) -> bool:
        return any(self.instances)

    async def is_ready(self) -> bool:
        return await self.pool.is_ready()

    def pending_count(self) -> int:
        sent_ahead = sum(len(instance.unbegun()) for instance in self.pool.live())
        return self._scheduler.size + sent_ahead

    def refresh(self) -> None:
        for instance in self.pool.live():
            instance.note_begun()

    async def close(self) -> None:
        await self.pool.stop_replacing()
        with reporting_exceptions():
            self._refuse_waiting(self._unavailable("it is being unloaded"))
        await self.pool.stop()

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
            batch.fact.rows, frame.begun_ns, frame.called_ns, frame.returned_ns, frame.ended_ns
        )
        scheduler = self._scheduler
        if scheduler.follows_calls or self._in_order is not None or scheduler.size:
            self._wake()
        if not (scheduler.follows_calls or frame.rescheduled):
            return
        for call in batch.calls:
            again = call.id in frame.rescheduled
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
        is_closing = self.pool.is_closing
        again = [call for call in unbegun if call not in self._retried and not is_closing]
        self._retried.update(again)
        for call in again:
            call.state = call.step.batch = None
        failed = [call for call in (*begun, *unbegun) if call.state is not None]
        # The restart comes first, and the answers come whatever the scheduler does, so that a bug
        # in the clean-up can neither keep the model down nor leave a client waiting.
        if not is_closing:
            self.pool.replace(index, instance, len(failed))
            self._wake()
        refusals = [(call, cause) for call in again]
        with reporting_exceptions():
            refusals = self._scheduler.put_back(again)
        with reporting_exceptions():
            refusals += self._scheduler.instance_lost(index)
            self._scheduler.avoid(self.pool.vacancies())
        self._refuse([(call, cause) for call in failed] + refusals)
        if not (failed or is_closing):
            self.recorder.report_alone(cause)

    def _start(self, call: Call, now_ns: int) -> None:
        scheduler, first = self._scheduler, self.instances[0]
        if (
            self._needs_no_queue
            and first is not None
            and not (scheduler.size or first.bls.holding)
            and first.has_room_ahead()
            and not call.must_wait(scheduler.resume)
        ):
            call.step.queued = True
            if first.run_alone(call) and not self._pump_due:
                self._wake()
            return
        if self.pool.failure is not None and not self.is_up():
            raise Fault(self._unavailable(self.pool.failure.message))
        self._wake()  # even a refusal can change the queue, by dropping the call's sequence
        scheduler.add(call, now_ns)
        call.step.queued = True
        if first is not None and first.bls.holding and is_deadlocked(self):
            self._refuse(scheduler.remove(call))
            raise Fault(explain_deadlock(call))

    def _stop(self, call: Call) -> None:
        self._refuse(self._scheduler.remove(call))
        if call.state is not None:
            call.state.cancel(call)
            self._scheduler.answered(call, Response(0, None, at_ns=monotonic_ns()))
        self._wake()

    def _pause(self, call: Call, paused: bool) -> None:
        if call.state is not None:
            call.state.pause(call, paused)

    def _wake(self) -> None:
        """Pump once this turn of the loop is over, so what arrives together leaves together."""
        if not self._pump_due:
            self._pump_due = True
            self._loop.call_soon(self._pump)

    def _pump(self) -> None:
        self._pump_due = False
        scheduler, in_order, now_ns = self._scheduler, self._in_order, monotonic_ns()
        if scheduler.has_deadlines:
            self._refuse(scheduler.expire(now_ns))
        for index in (0,) if len(self.instances) == 1 else self.pool.by_idleness():
            if (instance := self.instances[index]) is None:
                continue
            batches = instance.batches
            while (not batches or (self._sends_ahead and instance.has_room_ahead())) and (
                dispatch := scheduler.take(index, now_ns, ahead=bool(batches))
            ):
                # Responses are ordered by dispatch and not by arrival, since a queued call can be
                # overtaken.
                if in_order is not None:
                    for call in dispatch.calls:
                        in_order.expect(call)
                instance.run(dispatch, now_ns)
            instance.flush()
        if in_order is not None:
            self._release_in_order()
        if scheduler.has_deadlines:
            self._set_timer(scheduler.next_deadline_ns(now_ns), now_ns)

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
            with reporting_exceptions():  # the other callers still need their answers
                self.fail(call, finding)

    def _refuse_waiting(self, finding: Finding) -> None:
        for call in self._scheduler.waiting():
            others = [other for other, _ in self._scheduler.remove(call)]
            self._refuse([(refused, finding) for refused in (call, *others)])

    def _on_restart(self) -> None:
        self._scheduler.avoid(self.pool.vacancies())
        if self.pool.failure is not None and not self.is_up():
            self._refuse_waiting(self._unavailable(self.pool.failure.message))
        self._wake()

    def _unavailable(self, why: str) -> Finding:
        return MODEL_UNAVAILABLE(
            f"model `{self.name}` has no worker: {why}",
            "try again when the model is ready",
            model=self.name,
            version=self.version,
        )

    def _not_iterative(self) -> Finding:
        return RESCHEDULE_REFUSED(
            f"model `{self.name}` rescheduled a request, but its sequences are not iterative",
            "add `sequence_batching { iterative_sequence: true }` to its config.pbtxt",
            model=self.name,
            version=self.version,
        )
