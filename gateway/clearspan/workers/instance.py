"""One instance of a model, as a queue of batches that have been sent to its worker.

The instance's owner, which is its model, gives it batches with `run` or `run_alone`. Each call gets
an id, by which the worker's frames name it. The worker may answer a call before or long after its
batch's `execute` has returned, so batches and calls are tracked apart.

A quick model is sent several batches ahead, so that it never waits for the gateway. The worker
marks in shared memory which batch it has begun. Until then a call counts as queued, and if the
worker dies it can run again elsewhere. A call also counts as queued while it waits in the model's
own queue (`own_queue.py`), but the model has seen it by then, so it never runs again.
"""

from __future__ import annotations

import asyncio
import itertools
from collections import OrderedDict, deque
from time import monotonic_ns

from msgspec import Struct

from clearspan_engines.findings.catalogue.lifecycles import MODEL_ERROR
from clearspan_engines.findings.finding import Finding
from clearspan_engines.protocol import frames
from clearspan_engines.protocol.frames import Execute, Executed, Options, Request, Response
from clearspan_engines.protocol.packets import ENCODING_ERRORS, explain_unencodable, pack

from ..batching.scheduler import UNBATCHED, Dispatch
from ..calls import Call, Receiver
from ..tasks import reporting_exceptions
from ..tracing.recorder import Recorder
from ..tracing.records import BatchFact, TensorFact
from ..tracing.waits import FIRST_USE_EVENT
from .bls import BlsDispatcher
from .connection import WorkerConnection
from .own_queue import OwnQueueWait

MAX_BATCHES_AHEAD = 64
# The batches that are sent ahead add up to about this much work.
_AHEAD_NS = 5_000_000
# Until a batch has been timed, each is assumed to take this long, so that none is sent ahead.
_UNKNOWN_NS = 2 * _AHEAD_NS
# A future or a finding can come after its request has ended, and still belongs in the trace.
_REMEMBERED_CALLS = 512
_MAX_LINKED_MEMBERS = 128
_BATCHES_PER_WRITE = 8
_batch_ids = itertools.count(1)


class InstanceOwner:
    """Hears what becomes of an instance's work. This base serves one that is loading or passive."""

    # Responses go straight to their calls, unless this is set.
    routes_responses = False

    def receiver_for(self, call: Call) -> Receiver:
        """Choose where the worker's responses to a call go, if `routes_responses` is set."""
        return call

    def cancelled(self, call: Call) -> None:
        """Note that a call which was queued or sent has been cancelled."""

    def executed(self, batch: SentBatch, frame: Executed) -> None:
        """Note that `execute` has returned, so the instance can take another batch."""

    def tick(self) -> None:
        """Note that another second has passed."""

    def instance_lost(
        self, instance: Instance, cause: Finding | None, begun: list[Call], unbegun: list[Call]
    ) -> None:
        """Answer or requeue the open calls of a dead worker. One that was stopped has no cause."""


class SentCall(Struct, eq=False, gc=False):
    """The execution of a call that has been sent to a worker."""

    instance: Instance
    id: int
    call: Call
    receiver: Receiver
    is_rescheduled: bool = False
    own_wait: OwnQueueWait | None = None

    def cancel(self) -> None:
        self.instance.cancel(self)
        self.instance.owner.cancelled(self.call)

    def pause(self, paused: bool) -> None:
        self.instance.process.send_aside(frames.Pause(self.id, paused))


class SentBatch(Struct, gc=False):
    """The calls of one `execute`."""

    fact: BatchFact
    members: list[SentCall]
    # This keeps `Dispatch.left_out` until the batch has run, when the model's detectors see it.
    left_out: tuple[TensorFact, ...] | None = None
    has_begun: bool = False


class Instance:
    """Sends batches to one worker, and passes its responses to their calls."""

    def __init__(
        self, process: WorkerConnection, load: frames.Load, bls: BlsDispatcher, recorder: Recorder
    ) -> None:
        self.process = process
        self.bls = bls
        self.owner = InstanceOwner()
        self.batches: deque[SentBatch] = deque()
        self.free_since_ns = self._progress_ns = monotonic_ns()
        self.calls_sent = 0
        self.is_stalled = False
        # This is set if it was lost only because another instance ended their shared process.
        self.is_bystander = False
        self._load = load
        self._recorder = recorder
        self._usual_batch_ns = 0
        self._unanswered: dict[int, SentCall] = {}
        self._answered: OrderedDict[int, SentCall] = OrderedDict()
        # A filler stands for an idle slot in a sequence batch, and nobody waits for its answer.
        self._filler_ids = itertools.count(-1, -1)
        self._outbox: list[Execute] = []

    def has_room_ahead(self) -> bool:
        """Say whether another batch may be sent now. None may until the first has been timed."""
        count = len(self.batches)
        return (
            count < MAX_BATCHES_AHEAD and count * (self._usual_batch_ns or _UNKNOWN_NS) <= _AHEAD_NS
        )

    def run(self, dispatch: Dispatch, now_ns: int) -> None:
        """Add a batch, which leaves at the next `flush`."""
        calls = dispatch.calls
        fact = BatchFact(next(_batch_ids), len(calls), 0, dispatch.reason, padding=dispatch.padding)
        if len(calls) > 1:
            fact.members = "".join([call.record.span_id for call in calls[:_MAX_LINKED_MEMBERS]])
        was_free = not self.batches and dispatch.reason != UNBATCHED
        if not self.calls_sent:
            for call in calls:
                call.note(FIRST_USE_EVENT, now_ns)
        members = []
        for call in calls:
            fact.rows += call.rows
            if isinstance(sent := call.execution, SentCall):
                sent.is_rescheduled = True
            else:
                sent = self._take(call, fact)
                if was_free:
                    waited_ns = now_ns - max(call.arrived_ns, self.free_since_ns)
                    call.step.batching_ns = min(waited_ns, dispatch.max_batching_ns)
            members.append(sent)
        requests, outbound = dispatch.requests, self.process.lender.outbound
        if requests is None:
            requests = [
                Request(sent.id, outbound(sent.call.inputs), sent.call.outputs, sent.call.options)
                for sent in members
            ]
        else:
            ids = (sent.id for sent in members)
            for request in requests:
                request.call = next(self._filler_ids if request.call < 0 else ids)
                request.inputs = outbound(request.inputs)
        self.batches.append(SentBatch(fact, members, dispatch.left_out))
        self._outbox.append(Execute(fact.id, requests))

    def run_alone(self, call: Call) -> bool:
        """Add a batch of one call that needs no scheduler. Returns whether it awaits a `flush`."""
        fact = BatchFact(next(_batch_ids), 1, call.rows, UNBATCHED)
        if not self.calls_sent:
            call.note(FIRST_USE_EVENT, call.arrived_ns)
        sent = self._take(call, fact)
        inputs = self.process.lender.outbound(call.inputs)
        request = Request(sent.id, inputs, call.outputs, call.options)
        self._outbox.append(Execute(fact.id, [request]))
        # A worker that is idle, or soon will be, need not wait for a long turn of the loop.
        may_wait = bool(self.batches) and len(self._outbox) < _BATCHES_PER_WRITE
        self.batches.append(SentBatch(fact, [sent]))
        if not may_wait:
            self.flush()
        return may_wait

    def flush(self) -> None:
        """Send the batches that have been added, in one packet."""
        if self._outbox:
            outbox, self._outbox = self._outbox, []
            try:
                self.process.send(outbox)
            except ENCODING_ERRORS:
                for frame in outbox:
                    self._send_encodable_part(frame)

    def cancel(self, sent: SentCall) -> None:
        """Tell the worker that a call is cancelled, and cancel the BLS calls made for it."""
        self.note_begun()
        self.process.send_aside(frames.Cancel(sent.id))
        self.bls.caller_cancelled(sent.call)

    def on_begun(self, frame: frames.Begun) -> None:
        if self.batches and self.batches[0].fact.id == frame.batch:
            self.batches[0].has_begun = True
            _record_times(self.batches[0], frame.begun_ns, frame.called_ns)

    def on_enqueued(self, frame: frames.Enqueued) -> None:
        """Count a call as queued again, since it waits in the model's own queue."""
        sent = self._unanswered.get(frame.call)
        if sent and sent.own_wait is None and not sent.call.ended:
            sent.own_wait = OwnQueueWait.begin(sent.call.step, min(frame.at_ns, monotonic_ns()))

    def on_dequeued(self, frame: frames.Dequeued) -> None:
        """End a call's wait in the model's own queue, unless its caller had given up by then."""
        sent = self._unanswered.get(frame.call)
        if sent is None or (wait := _open_wait(sent)) is None:
            return
        call, at_ns = sent.call, min(frame.at_ns, monotonic_ns())
        if not call.ended:
            wait.end(call.step, at_ns)
        elif max(at_ns, wait.since_ns) <= call.step.end_ns:
            wait.end(call.step, at_ns)
            self._recorder.amend(call.record)

    def on_response(self, response: Response, has_futures: bool = True) -> None:
        """Pass a response on. With `has_futures`, later frames may still name its call."""
        sent = self._unanswered.get(response.call)
        if sent is None:
            return
        self._progress_ns = response.at_ns or self._progress_ns
        self.is_stalled = False
        if response.final:
            del self._unanswered[sent.id]
            if sent.own_wait is not None:
                _drop_unfinished_wait(sent, response)
            if has_futures:
                self._answered[sent.id] = sent
                if len(self._answered) > _REMEMBERED_CALLS:
                    self._answered.popitem(last=False)
        call = sent.call
        if not call.ended:
            try:
                sent.receiver.respond(response)
            except Exception as error:  # The other responses of its batch must still be delivered.
                _fail(call, self._recorder.report_bug(error))
        elif response.error is not None and response.error.code != MODEL_ERROR.name:
            # Its caller has left, but a fault in the model is still worth knowing.
            call.model.report(call, response.error)

    def on_executed(self, frame: Executed) -> None:
        batch = self.batches.popleft()
        _record_times(batch, frame.begun_ns, frame.called_ns, frame.returned_ns, frame.ended_ns)
        self.free_since_ns = frame.ended_ns
        if self.bls.holding or self.bls.waiting:
            self.bls.batch_executed()
        try:
            for response in frame.responses:
                self.on_response(response, frame.has_futures)
        finally:
            took_ns = frame.ended_ns - frame.begun_ns
            self._usual_batch_ns = (7 * (self._usual_batch_ns or took_ns) + took_ns) // 8
            self.owner.executed(batch, frame)

    def on_lost(self, cause: Finding | None) -> int:
        """Hand the dead worker's open calls to the owner. Returns how many of them it had begun."""
        with reporting_exceptions():
            self.note_begun()
        unbegun = [sent.call for sent in self.unbegun() if not sent.is_rescheduled]
        open_calls = [sent.call for sent in self._unanswered.values() if not sent.call.ended]
        # Only ONNX and PyTorch instances share a process. They keep no state outside sequences, so
        # a bystander's other requests are safe to run again, even if they had begun.
        if self.is_bystander and "sequence_batching" not in self._load.config:
            unbegun = open_calls
            for call in unbegun:
                call.step.begun_ns = call.step.called_ns = 0
        begun = [call for call in open_calls if call not in unbegun]
        self.batches.clear()
        self._unanswered.clear()
        self._answered.clear()
        try:
            self.owner.instance_lost(self, cause, begun, unbegun)
        except Exception as error:  # Nothing else would ever answer these calls.
            bug = self._recorder.report_bug(error)
            for call in open_calls:
                _fail(call, cause or bug)
        return len(begun)

    def note_begun(self) -> None:
        """Learn from shared memory which batch the worker has begun, before any frame says so."""
        begun_id, begun_ns = self.process.memory.begun
        for batch in self.batches:
            if batch.fact.id == begun_id:
                self._progress_ns = max(self._progress_ns, begun_ns)
                if not batch.has_begun:
                    batch.has_begun = True
                    _record_times(batch, begun_ns, begun_ns)

    def unbegun(self) -> list[SentCall]:
        """List the open calls whose batches the worker has yet to begin."""
        begun_id = self.process.memory.begun[0]
        batches = (batch for batch in self.batches if batch.fact.id > begun_id)
        return [sent for batch in batches for sent in batch.members if not sent.call.ended]

    def enqueued(self) -> list[SentCall]:
        """List the open calls that wait in the model's own queue."""
        return [s for s in self._unanswered.values() if _open_wait(s) and not s.call.ended]

    def running(self) -> list[SentCall]:
        """List the calls that the worker has yet to end, apart from the unbegun ones.

        Enqueued calls are among them, because an engine may say only later that it has begun one.
        """
        unbegun = set(self.unbegun())
        return [sent for sent in self._unanswered.values() if sent not in unbegun]

    def calls_for(self, ids: tuple[int, ...]) -> list[Call]:
        """Find the calls that a frame names, as far as they are still remembered."""
        found = (self._unanswered.get(id) or self._answered.get(id) for id in ids)
        return [sent.call for sent in found if sent]

    def is_abandoned(self) -> bool:
        """Say whether the worker is stuck on work that nobody is waiting for."""
        running = self.running()
        is_stuck = bool(self.batches) or (self.is_stalled and bool(running))
        return is_stuck and not self.bls and all(sent.call.ended for sent in running)

    def silent_since_ns(self) -> int:
        """Return when the worker last showed progress, or was given work after having none."""
        if not self.batches:
            return self._progress_ns
        given_ns = self.batches[0].members[0].call.arrived_ns
        return max(self._progress_ns, self.free_since_ns, given_ns)

    def is_next_batch_wanted(self) -> bool:
        """Say whether a client still waits for the oldest batch that is not finished."""
        return bool(self.batches) and not all(sent.call.ended for sent in self.batches[0].members)

    def has_served(self) -> bool:
        """Say whether the worker has ever ended a call."""
        return self.calls_sent > len(self._unanswered)

    def _take(self, call: Call, fact: BatchFact) -> SentCall:
        """Give a call its id on this worker, and make the `SentCall` that is its execution."""
        id = self.calls_sent = self.calls_sent + 1
        receiver = self.owner.receiver_for(call) if self.owner.routes_responses else call
        sent = SentCall(self, id, call, receiver)
        call.execution = self._unanswered[id] = sent
        step = call.step
        step.instance, step.batch = self._load.instance, fact
        if call.paused_since_ns:
            sent.pause(True)
        return sent

    def _send_encodable_part(self, frame: Execute) -> None:
        """Send a batch without its requests that cannot be encoded, and fail those."""
        kept = []
        for request in frame.requests:
            try:
                pack([Execute(frame.batch, [request])])
            except ENCODING_ERRORS as error:
                self._refuse(request, explain_unencodable(frame, error, self._load))
                if request.options.sequence_id:
                    # A stateful model may know a sequence by its position in the batch.
                    options = Options(flags=request.options.flags)
                    kept.append(Request(next(self._filler_ids), request.inputs, (), options))
                else:
                    self.process.lender.take_back(request.inputs)
            else:
                kept.append(request)
        try:
            self.process.send([Execute(frame.batch, kept)])
        except ENCODING_ERRORS as error:  # Together they are too large for one packet.
            for request in kept:
                self._refuse(request, explain_unencodable(frame, error, self._load))
                self.process.lender.take_back(request.inputs)
            self.process.send([Execute(frame.batch, [])])

    def _refuse(self, request: Request, finding: Finding) -> None:
        """Answer for the worker, on a later turn, since the scheduler is still dispatching."""
        error = finding.with_status("INVALID_ARG")
        response = Response(request.call, None, error, at_ns=monotonic_ns())
        asyncio.get_running_loop().call_soon(self.on_response, response)


def _record_times(
    batch: SentBatch, begun_ns: int, called_ns: int, returned_ns: int = 0, ended_ns: int = 0
) -> None:
    """Write the worker's times into the steps of a batch's calls."""
    for sent in batch.members:
        step = sent.call.step
        if 0 < step.end_ns < begun_ns:  # The call was cancelled while it waited.
            continue
        # A rescheduled call keeps the start of its first batch.
        if step.batch is batch.fact:
            if sent.own_wait is None:
                step.begun_ns = begun_ns
                step.called_ns = called_ns
            else:
                sent.own_wait.set_batch_times(step, begun_ns, called_ns)
        step.returned_ns = returned_ns
        step.output_ns = ended_ns - returned_ns


def _open_wait(sent: SentCall) -> OwnQueueWait | None:
    """Return a call's wait in the model's own queue, if that has yet to end."""
    wait = sent.own_wait
    return wait if wait is not None and wait.waited_ns is None else None


def _drop_unfinished_wait(sent: SentCall, last: Response) -> None:
    """Count no wait for a call that succeeds while enqueued, since its start is not known."""
    if (wait := _open_wait(sent)) and last.error is None and not sent.call.ended:
        wait.end(sent.call.step, wait.since_ns)


def _fail(call: Call, finding: Finding) -> None:
    """End a call after a bug, without letting a second bug keep the next call from its answer."""
    with reporting_exceptions():
        call.fail(finding)
