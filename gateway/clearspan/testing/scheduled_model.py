"""The server's own `Model`, with its checks and its sequence batcher, over an embedded worker.

All of this runs on the gateway's thread, except the waits of `SubmittedRequest`. There is no clock:
a batch leaves as soon as the test has given it, and a sequence never expires.
"""

import threading
from collections import deque
from collections.abc import Sequence
from time import monotonic_ns

from clearspan_engines.findings.catalogue.lifecycles import MODEL_ERROR
from clearspan_engines.findings.catalogue.waste import SEQUENCE_SLOTS_FULL
from clearspan_engines.findings.finding import Fault, Finding
from clearspan_engines.protocol.frames import Options, Request, Response
from clearspan_engines.protocol.tensors import Tensor

from ..batching.scheduler import UNBATCHED, Dispatch, Refusals, Scheduler
from ..batching.sequences import SequenceBatcher
from ..calls import Call, SingleResponse
from ..models.local import not_iterative
from ..models.model import Model
from ..models.sequence_inputs import with_sequence_inputs
from ..replay.in_process import InProcessGateway
from ..tracing.recorder import Recorder
from ..tracing.records import Record

_AFTER_EVERY_DELAY_NS = 2**62


class SubmittedRequest:
    """A test's request. The gateway's thread fills it in, and the test's thread waits for it."""

    def __init__(
        self, record: Record, inputs: list[Tensor], outputs: Sequence[str], options: Options
    ):
        self.record = record
        self.call = Call(record, inputs, tuple(outputs), options, self)
        self.responses: deque[Response] = deque()
        self.is_executing = False
        self._changed = threading.Condition()

    def respond(self, response: Response) -> None:
        with self._changed:
            self.responses.append(response)
            self._changed.notify_all()

    def set_executing(self, is_executing: bool) -> None:
        with self._changed:
            self.is_executing = is_executing
            self._changed.notify_all()

    def has_response(self, within_secs: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: bool(self.responses), within_secs)

    def has_left_execute(self, within_secs: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self.is_executing, within_secs)


class ScheduledModel(Model):
    """Validates a test's requests, and gives the valid ones to the worker as one batch."""

    def __init__(self, gateway: InProcessGateway, recorder: Recorder) -> None:
        signature, config = gateway.signature, gateway.source.config
        self.scheduler: Scheduler = _WholeBatch()
        if gateway.controls is not None:
            settings = config.sequence_batching
            self.scheduler = SequenceBatcher(signature, settings, 1, gateway.controls)
            signature = with_sequence_inputs(signature, settings)
        super().__init__(signature, config, "", recorder)
        self.gateway = gateway

    def submit_together(self, requests: Sequence[SubmittedRequest], *, streaming: bool) -> None:
        for request in requests:
            call = request.call
            if self.signature.decoupled and not streaming:
                call.receiver = SingleResponse(call)
            call.execution = _WorkerExecution(self, request)
            self.submit(call)
        self.dispatch()

    def abandon_sequence(self, id: int | str) -> None:
        if isinstance(self.scheduler, SequenceBatcher):
            self.refuse(self.scheduler.abandon(id))

    def dispatch(self) -> None:
        while batch := self.scheduler.take(0, _AFTER_EVERY_DELAY_NS):
            members = [call.execution for call in batch.calls]
            executions = [each for each in members if isinstance(each, _WorkerExecution)]
            requests = batch.requests or [
                Request(0, call.inputs, call.outputs, call.options) for call in batch.calls
            ]
            real = [request for request in requests if request.call >= 0]
            for request, execution in zip(real, executions, strict=True):
                request.call = execution.id  # A rescheduled request keeps its id.
                execution.request.set_executing(True)
            self.gateway.execute(requests, executions)
            for request, execution in zip(real, executions, strict=True):
                execution.id = request.call

    def refuse(self, refusals: Refusals) -> None:
        for call, finding in refusals:
            call.fail(finding)

    def _start(self, call: Call, now_ns: int) -> None:
        scheduler = self.scheduler
        try:
            scheduler.add(call, now_ns)
        except Fault as fault:
            call.fail(fault.finding)
            return
        # A server would wait for a slot, but here only the waiting test could free one. An
        # iterative sequence frees its slot by itself.
        is_iterative = self.config.sequence_batching.iterative_sequence
        if isinstance(scheduler, SequenceBatcher) and scheduler.backlog() and not is_iterative:
            scheduler.remove(call)
            call.fail(self._no_slot(len(scheduler.slot_holders(now_ns))))

    def _no_slot(self, slots: int) -> Finding:
        return SEQUENCE_SLOTS_FULL(
            f"a sequence of model `{self.name}` cannot start, because the test runs one instance, "
            f"and its {slots} slot(s) are taken",
            "end another sequence first, or raise `max_batch_size` or `max_candidate_sequences`",
            model=self.name,
        ).with_severity("error")


class _WholeBatch(Scheduler):
    """Makes one batch of all that waits, because the test has chosen the batch."""

    def take(self, instance: int, now_ns: int, *, ahead: bool = False) -> Dispatch | None:
        calls = self.waiting()
        for call in calls:
            self.remove(call)
        return Dispatch(calls, UNBATCHED) if calls else None


class _WorkerExecution:
    """Joins a call to the worker's frames about it. `id` is 0 until it has been sent."""

    def __init__(self, model: ScheduledModel, request: SubmittedRequest) -> None:
        self.request, self.id = request, 0
        self._model, self._call = model, request.call

    def cancel(self) -> None:
        model = self._model
        if self.id:
            model.gateway.cancel(self.id)
        model.refuse(model.scheduler.remove(self._call))
        model.scheduler.answered(self._call, Response(0, None, at_ns=monotonic_ns()))
        model.gateway.post(model.dispatch)

    def pause(self, paused: bool) -> None:
        """Do nothing, since a test's responses wait in memory for as long as it likes."""

    def respond(self, response: Response) -> None:
        if not self._call.ended:
            self._model.scheduler.answered(self._call, response)
            self._call.respond(response)
            self._model.dispatch()
        elif response.error is not None and response.error.code != MODEL_ERROR.name:
            self.report(response.error)  # The test has left the stream, but the fault is real.

    def report(self, finding: Finding) -> None:
        self._model.report(self._call, finding)

    def executed(self, *, again: bool) -> None:
        model, call = self._model, self._call
        is_queued = model.scheduler.executed(call, monotonic_ns(), again=again)
        if again and not is_queued and not call.ended:
            model.gateway.cancel(self.id)
            call.fail(not_iterative(model.signature))
        self.request.set_executing(False)
        model.dispatch()

    def traceparent(self) -> str:
        return self._call.traceparent()
