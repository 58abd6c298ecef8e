"""A model that runs in this server's workers.

A new call waits in the model's scheduler (`batching/`). Whenever something changes, `_dispatch`
asks the scheduler for a batch for each instance that has room, and sends it. The scheduler has no
clock, so this class also keeps the timer for its delays and time-outs. A model with one instance
and no batching skips the queue while its worker has room.

Responses go from the instance straight to their call, unless the model has sequences or preserves
ordering. Then they pass through `route_response` first.
"""

import asyncio
from time import monotonic_ns
from typing import Any

from msgspec import Struct

from clearspan_engines.findings.catalogue.requests import MODEL_UNAVAILABLE
from clearspan_engines.findings.catalogue.workers import RESCHEDULE_REFUSED
from clearspan_engines.findings.finding import Fault, Finding
from clearspan_engines.protocol.frames import Executed, Response
from clearspan_engines.protocol.signature import Signature

from ..batching.ordering import InOrder
from ..batching.scheduler import Refusals, Scheduler
from ..calls import Call, Receiver
from ..detectors import MODEL_DETECTORS
from ..detectors.base import WatchedModel
from ..detectors.model_watch import ModelWatch
from ..tasks import reporting_exceptions
from ..tracing.recorder import Recorder
from ..tracing.waits import WaitReason, begin_wait, end_wait, find_wait
from ..workers.instance import Instance, InstanceOwner, SentBatch
from ..workers.pool import Pool, QueuedCall, Respawn
from ..workers.retry_after import with_retry_after
from ..workers.worker import Worker
from .deadlock import explain_deadlock, is_deadlocked
from .model import Model


class LocalModel(Model, InstanceOwner):
    """Feeds a pool of workers from a scheduler."""

    def __init__(
        self,
        signature: Signature,
        config: Any,
        digest: str,
        recorder: Recorder,
        scheduler: Scheduler,
        *,
        preserve_ordering: bool,
        abandon_secs: float,
    ) -> None:
        super().__init__(signature, config, digest, recorder)
        self.pool = Pool(self, recorder, abandon_secs, self._on_restart)
        self._scheduler = scheduler
        scheduler.resume = self._resume
        self._in_order = InOrder() if preserve_ordering else None
        self.routes_responses = preserve_ordering or scheduler.follows_calls
        self._sends_ahead = self._needs_no_queue = False
        self._loop = asyncio.get_running_loop()
        self._is_dispatch_due = False
        # This holds the time at which the pending timer is due, and the timer itself.
        self._timer: tuple[int, asyncio.TimerHandle] | None = None
        self._watch = ModelWatch(recorder)
        self._retried: set[Call] = set()

    def adopt(self, workers: list[Worker], passive: list[Worker], respawn: Respawn) -> None:
        """Start serving on workers that have loaded. Passive ones get no requests."""
        self._sends_ahead = self._scheduler.sends_ahead and len(workers) == 1
        self._needs_no_queue = self._sends_ahead and not self._scheduler.gathers
        self.pool.adopt(workers, passive, respawn)
        if workers:
            engine, threads = workers[0].load.engine, tuple(each.thread_id for each in workers)
            watched = WatchedModel(self.signature, self.config, engine, self._scheduler, threads)
            self._watch.start(watched, MODEL_DETECTORS)

    def is_up(self) -> bool:
        return any(self.pool.workers)

    async def is_ready(self) -> bool:
        return await self.pool.is_ready()

    def pending_count(self) -> int:
        return self._scheduler.size + len(self._queued_in_workers())

    def has_open_sequences(self) -> bool:
        return self._scheduler.has_open_sequences()

    def oldest_wait_ns(self) -> int:
        """Return how long the oldest queued call has waited, or 0 if there is none."""
        steps = [call.step for call in (*self._scheduler.waiting(), *self._queued_in_workers())]
        # A rescheduled call has begun, and one that its own client holds back needs no capacity.
        starts = [s.start_ns for s in steps if not (s.begun_ns or find_wait(s, "backpressure"))]
        return monotonic_ns() - min(starts) if starts else 0

    def refresh(self) -> None:
        for worker in self.pool.live():
            worker.instance.note_begun()

    async def close(self) -> None:
        await self.pool.stop_replacing()
        with reporting_exceptions():
            self._refuse_waiting(self._unavailable("it is being unloaded"))
        await self.pool.stop()
        # The garbage collector cannot see that these calls refer back to the model.
        self._retried.clear()

    def receiver_for(self, call: Call) -> Receiver:
        return _RoutedReceiver(self, call)

    def route_response(self, call: Call, response: Response) -> None:
        """Show a response to the scheduler, and hold it back until its turn if order matters."""
        if self._scheduler.follows_calls:
            self._scheduler.answered(call, response)
            self._wake()  # The end of a request may free its sequence.
        if self._in_order is None:
            call.respond(response)
        else:
            self._in_order.add(call, response)
            self._release_in_order()
            if response.final and not call.ended:
                begin_wait(call.step, "response_order", monotonic_ns())

    def cancelled(self, call: Call) -> None:
        self._refuse(self._scheduler.remove(call))
        self._scheduler.answered(call, Response(0, None, at_ns=monotonic_ns()))
        self._wake()

    def executed(self, batch: SentBatch, frame: Executed) -> None:
        self.statistics.add_batch(
            batch.fact.rows, frame.begun_ns, frame.called_ns, frame.returned_ns, frame.ended_ns
        )
        if self._watch.observers:
            self._watch.observe([sent.call for sent in batch.members], batch.left_out)
        scheduler = self._scheduler
        if batch.fact.padding is not None:
            scheduler.measure(batch.fact.padding, frame.ended_ns - frame.begun_ns)
        if self.routes_responses or scheduler.size:
            self._wake()
        if not (scheduler.follows_calls or frame.rescheduled):
            return
        for sent in batch.members:
            call, again = sent.call, sent.id in frame.rescheduled
            queued = scheduler.executed(call, frame.ended_ns, again=again)
            if again and not queued and not call.ended:
                sent.instance.cancel(sent)
                call.fail(not_iterative(self.signature))

    def tick(self) -> None:
        self._watch.tick(monotonic_ns())

    def instance_lost(
        self, instance: Instance, cause: Finding | None, begun: list[Call], unbegun: list[Call]
    ) -> None:
        index, lost = self.pool.vacate(instance)
        cause = cause or self._unavailable("it is being unloaded")
        # A request that brought a second worker down before it began is not tried on a third.
        # If another instance ended the process, these requests are innocent and keep their retry.
        self._retried = {call for call in self._retried if not call.ended}
        is_closing = self.pool.is_closing
        retried = set() if instance.is_bystander else self._retried
        again = [call for call in unbegun if call not in retried and not is_closing]
        retried.update(again)
        for call in again:
            call.execution, call.step.batch = QueuedCall(self.pool, call), None
        failed = [call for call in (*begun, *unbegun) if call not in again]
        # The restart comes first, and the answers come whatever the scheduler does, so that a bug
        # in the clean-up can neither keep the model down nor leave a client waiting.
        if not is_closing:
            self.pool.replace(index, lost, len(failed))
            self._wake()
            cause = self._with_restart_time(cause)
        refusals = [(call, cause) for call in again]
        with reporting_exceptions():
            refusals = self._scheduler.put_back(again)
        with reporting_exceptions():
            refusals += self._scheduler.instance_lost(index)
            self._scheduler.avoid(self.pool.vacancies())
            self._note_restarts()
        self._refuse([(call, cause) for call in failed] + refusals)
        if not (failed or is_closing or instance.is_bystander):
            self.recorder.report_alone(cause)

    def _start(self, call: Call, now_ns: int) -> None:
        scheduler, first = self._scheduler, self.pool.workers[0]
        # A call can skip the queue if that is empty, and the worker is not blocked in a BLS call.
        if (
            self._needs_no_queue
            and first is not None
            and not (scheduler.size or first.bls.holding)
            and first.instance.has_room_ahead()
            and not call.must_wait(scheduler.resume)
        ):
            call.step.queued = True
            if first.instance.run_alone(call):
                self._wake()
            return
        if self.pool.failure is not None and not self.is_up():
            call.fail(self._restart_failed(self.pool.failure))
            return
        self._wake()  # Even a refusal can change the queue, by dropping the call's sequence.
        try:
            scheduler.add(call, now_ns)
        except Fault as fault:
            call.fail(fault.finding)
            return
        call.execution, call.step.queued = QueuedCall(self.pool, call), True
        if self.pool.restarting:
            begin_wait(call.step, "instance_restart", now_ns, self._share_restarting())
        if first is not None and first.bls.holding and is_deadlocked(self.pool):
            self._refuse(scheduler.remove(call))
            call.fail(explain_deadlock(call))

    def _queued_in_workers(self) -> list[Call]:
        """List the calls that were sent ahead, and those that wait in the model's own queue."""
        instances = [worker.instance for worker in self.pool.live()]
        return [sent.call for each in instances for sent in (*each.unbegun(), *each.enqueued())]

    def _resume(self) -> None:
        """Look at the queue again, because backpressure has eased."""
        self._end_waits("backpressure")
        self._wake()

    def _end_waits(self, reason: WaitReason) -> None:
        now_ns = monotonic_ns()
        for call in self._scheduler.waiting():
            end_wait(call.step, reason, now_ns)

    def _note_restarts(self) -> None:
        """Record on each queued call how much of its wait is due to restarts from now on."""
        if share := self._share_restarting():
            now_ns = monotonic_ns()
            for call in self._scheduler.waiting():
                begin_wait(call.step, "instance_restart", now_ns, share)
        else:
            self._end_waits("instance_restart")

    def _share_restarting(self) -> float:
        return len(self.pool.restarting) / len(self.pool.workers)

    def _wake(self) -> None:
        """Dispatch after this turn of the loop, so that what arrives together leaves together."""
        if not self._is_dispatch_due:
            self._is_dispatch_due = True
            self._loop.call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._is_dispatch_due = False
        scheduler, in_order, now_ns = self._scheduler, self._in_order, monotonic_ns()
        if scheduler.has_deadlines:
            self._refuse(scheduler.expire(now_ns))
        for index in (0,) if len(self.pool.workers) == 1 else self.pool.by_idleness():
            if (worker := self.pool.workers[index]) is None:
                continue
            instance = worker.instance
            batches = instance.batches
            while (not batches or (self._sends_ahead and instance.has_room_ahead())) and (
                dispatch := scheduler.take(index, now_ns, ahead=bool(batches))
            ):
                # The order is that of dispatch, because a queued call can be overtaken.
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
        if due_ns is None or (self._timer is not None and self._timer[0] <= due_ns):
            return
        if self._timer is not None:
            self._timer[1].cancel()
        # The loop's timers count whole milliseconds. Below one, this polls it each turn.
        delay_secs = min(3600, (due_ns - now_ns) / 1e9)
        self._timer = due_ns, self._loop.call_later(delay_secs, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self._wake()

    def _release_in_order(self) -> None:
        for call, response in self._in_order.release() if self._in_order else ():
            call.respond(response)

    def _refuse(self, refusals: Refusals) -> None:
        for call, finding in refusals:
            with reporting_exceptions():  # The other callers still need their answers.
                call.fail(finding)

    def _refuse_waiting(self, finding: Finding) -> None:
        for call in self._scheduler.waiting():
            others = [other for other, _ in self._scheduler.remove(call)]
            self._refuse([(refused, finding) for refused in (call, *others)])

    def _on_restart(self) -> None:
        """React to an attempt to restart a worker, whether it worked or not."""
        self._scheduler.avoid(self.pool.vacancies())
        self._note_restarts()
        if self.pool.failure is not None and not self.is_up():
            self._refuse_waiting(self._restart_failed(self.pool.failure))
        self._wake()

    def _restart_failed(self, failure: Finding) -> Finding:
        return self._with_restart_time(self._unavailable(failure.message))

    def _with_restart_time(self, finding: Finding) -> Finding:
        """Tell a client who may try again when the model should have a worker."""
        if finding.status != "UNAVAILABLE":
            return finding
        secs = 0 if self.is_up() else self.pool.secs_until_restarted(self.statistics.load_secs)
        return with_retry_after(finding, secs)

    def _unavailable(self, why: str) -> Finding:
        return MODEL_UNAVAILABLE(
            f"model `{self.name}` has no worker: {why}",
            "try again when the model is ready",
            model=self.name,
            version=self.version,
        )


def not_iterative(signature: Signature) -> Finding:
    """Make the finding for a model that reschedules a request, although its config does not."""
    return RESCHEDULE_REFUSED(
        f"model `{signature.model}` rescheduled a request, but its sequences are not iterative",
        "add `sequence_batching { iterative_sequence: true }` to its config.pbtxt",
        model=signature.model,
        version=signature.version,
    )


class _RoutedReceiver(Struct, gc=False):
    """Sends a call's responses through `LocalModel.route_response`."""

    model: LocalModel
    call: Call

    def respond(self, response: Response) -> None:
        self.model.route_response(self.call, response)
