"""One instance of a model: the batches that its worker has been sent, and their calls."""

import asyncio
import itertools
from collections import OrderedDict, deque
from collections.abc import Callable
from time import monotonic_ns

from msgspec import Struct

from clearspan_engines.findings.finding import Finding
from clearspan_engines.protocol import frames
from clearspan_engines.protocol.frames import Execute, Executed, Options, Request, Response
from clearspan_engines.protocol.packets import ENCODING_ERRORS, explain_unencodable, pack

from ..batching.scheduler import UNBATCHED, Dispatch
from ..calls import Call
from ..tasks import reporting_exceptions
from ..tracing.records import BatchFact
from .services import Host
from .worker import Worker

# A future or a finding can come after its request has ended, and still belongs in the trace.
_REMEMBERED_CALLS = 512
_MAX_LINKED_MEMBERS = 128
# A quick model is sent batches ahead, so that it never waits for the gateway: this much work.
_AHEAD_NS = 5_000_000
_UNKNOWN_NS = 2 * _AHEAD_NS
MAX_AHEAD = 64
_BATCHES_PER_WRITE = 8
_batch_ids = itertools.count(1)


class Owner:
    """Hears what becomes of an instance's work. One that is loading, or passive, has none."""

    def responded(self, call: Call, response: Response) -> None:
        pass

    def executed(self, instance: "Instance", batch: "Batch", frame: Executed) -> None:
        pass

    def instance_lost(
        self, instance: "Instance", cause: Finding | None, begun: list[Call], unbegun: list[Call]
    ) -> None:
        pass


class Batch(Struct, gc=False):
    fact: BatchFact
    calls: list[Call]


class Instance(Worker):
    """A call's `state` is its instance, from when it is sent."""

    def __init__(self, host: Host, load: frames.Load) -> None:
        super().__init__(host, load)
        self.owner = Owner()
        # This is called last when the worker is gone, with the number of requests it had begun.
        self.after_loss: Callable[[int], None] = lambda _: None
        self.batches: deque[Batch] = deque()  # sent and not yet executed, in order
        self.free_since_ns = self.progress_ns = monotonic_ns()
        self._usual_batch_ns = 0  # until one has run
        self._unanswered: dict[int, Call] = {}  # the worker has yet to end these
        self._answered: OrderedDict[int, Call] = OrderedDict()
        self.calls_sent = 0  # which is also the last one's id
        self._filler_ids = itertools.count(-1, -1)  # nobody waits for their answers
        self._outbox: list[Execute] = []
        self._handlers |= {
            frames.Begun: self._on_begun,
            Response: self._on_response,
            Executed: self._on_executed,
        }

    def has_room_ahead(self) -> bool:
        """For another batch, if nothing that comes later could change that batch."""
        count = len(self.batches)
        return count < MAX_AHEAD and count * (self._usual_batch_ns or _UNKNOWN_NS) <= _AHEAD_NS

    def run(self, dispatch: Dispatch, now_ns: int) -> None:
        """The batch leaves at the next `flush`."""
        calls = dispatch.calls
        fact = BatchFact(next(_batch_ids), len(calls), 0, dispatch.reason)
        if len(calls) > 1:
            fact.members = "".join([call.record.span_id for call in calls[:_MAX_LINKED_MEMBERS]])
        was_free = not self.batches and dispatch.reason != UNBATCHED
        for call in calls:
            fact.rows += call.rows
            if call.state is None:  # and not back for another iteration
                self._take(call, fact)
                if was_free:
                    waited_ns = now_ns - max(call.step.start_ns, self.free_since_ns)
                    call.step.batching_ns = min(waited_ns, dispatch.max_batching_ns)
        requests, outbound = dispatch.requests, self.process.sender.outbound
        if requests is None:
            requests = [Request(c.id, outbound(c.inputs), c.outputs, c.options) for c in calls]
        else:
            members = iter(calls)
            for request in requests:
                request.call = next(self._filler_ids) if request.call < 0 else next(members).id
                request.inputs = outbound(request.inputs)
        self.batches.append(Batch(fact, calls))
        self._outbox.append(Execute(fact.id, requests))

    def run_alone(self, call: Call) -> bool:
        """For a new call that needs no scheduler. Returns whether it waits for a `flush`."""
        fact = BatchFact(next(_batch_ids), 1, call.rows, UNBATCHED)
        self._take(call, fact)
        request = Request(
            call.id, self.process.sender.outbound(call.inputs), call.outputs, call.options
        )
        self._outbox.append(Execute(fact.id, [request]))
        # A worker that is idle, or soon will be, need not wait for a long turn of the loop.
        may_wait = bool(self.batches) and len(self._outbox) < _BATCHES_PER_WRITE
        self.batches.append(Batch(fact, [call]))
        if not may_wait:
            self.flush()
        return may_wait

    def flush(self) -> None:
        if self._outbox:
            outbox, self._outbox = self._outbox, []
            try:
                self.process.send(outbox)
            except ENCODING_ERRORS:
                for frame in outbox:
                    self._send_encodable_part(frame)

    def cancel(self, call: Call) -> None:
        self.note_begun()
        self.process.send_aside(frames.Cancel(call.id))
        self.bls.caller_cancelled(call)

    def pause(self, call: Call, paused: bool) -> None:
        self.process.send_aside(frames.Pause(call.id, paused))

    def note_begun(self) -> None:
        """Learn from shared memory what the worker has begun and not yet spoken of."""
        begun_id, begun_ns = self.process.memory.begun
        for batch in self.batches:
            if batch.fact.id == begun_id:
                self.progress_ns = max(self.progress_ns, begun_ns)
                if not batch.calls[0].step.begun_ns:
                    self._stamp(batch, begun_ns, begun_ns)

    def unbegun(self) -> list[Call]:
        begun_id = self.process.memory.begun[0]
        batches = (batch for batch in self.batches if batch.fact.id > begun_id)
        return [call for batch in batches for call in batch.calls if not call.ended]

    def is_abandoned(self) -> bool:
        """Whether it is stuck on work that nobody is waiting for."""
        unbegun = set(self.unbegun())
        running = [call for call in self._unanswered.values() if call not in unbegun]
        is_stuck = bool(self.batches) or (self.stalled and bool(running))
        return is_stuck and not self.bls and all(call.ended for call in running)

    def silent_since_ns(self) -> int:
        """When it last showed progress. The time in which it had nothing to do is left out."""
        if not self.batches:
            return self.progress_ns
        return max(self.progress_ns, self.free_since_ns, self.batches[0].calls[0].step.start_ns)

    def is_next_batch_wanted(self) -> bool:
        """Whether a client still waits for the oldest batch that it has not finished."""
        return bool(self.batches) and not all(call.ended for call in self.batches[0].calls)

    def has_served(self) -> bool:
        return self.calls_sent > len(self._unanswered)

    def calls_for(self, ids: tuple[int, ...]) -> list[Call]:
        return [call for id in ids if (call := self._unanswered.get(id) or self._answered.get(id))]

    def running_ids(self) -> tuple[int, ...]:
        unbegun = set(self.unbegun())
        return tuple(id for id, call in self._unanswered.items() if call not in unbegun)

    def lost(self, cause: Finding | None) -> None:
        with reporting_exceptions():
            self.note_begun()
        unbegun = [call for call in self.unbegun() if not call.step.begun_ns]
        open_calls = [call for call in self._unanswered.values() if not call.ended]
        begun = [call for call in open_calls if call not in unbegun]
        self.batches.clear()
        self._unanswered.clear()
        self._answered.clear()
        try:
            self.owner.instance_lost(self, cause, begun, unbegun)
        except Exception as error:  # Nothing else would ever answer these calls.
            bug = self.host.recorder.report_bug(error)
            for call in open_calls:
                _fail(call, cause or bug)
        finally:
            self.after_loss(len(begun))

    def _send_encodable_part(self, frame: Execute) -> None:
        """Send a batch without its requests that cannot be encoded, and fail those."""
        kept = []
        for request in frame.requests:
            try:
                pack([Execute(frame.batch, [request])])
            except ENCODING_ERRORS as error:
                self._refuse(request, explain_unencodable(frame, error, self.load))
                if request.options.sequence_id:
                    # A stateful model may know a sequence by its position in the batch.
                    options = Options(flags=request.options.flags)
                    kept.append(Request(next(self._filler_ids), request.inputs, (), options))
                else:
                    self.process.sender.take_back(request.inputs)
            else:
                kept.append(request)
        try:
            self.process.send([Execute(frame.batch, kept)])
        except ENCODING_ERRORS as error:  # Together they are too large for one packet.
            for request in kept:
                self._refuse(request, explain_unencodable(frame, error, self.load))
                self.process.sender.take_back(request.inputs)
            self.process.send([Execute(frame.batch, [])])

    def _refuse(self, request: Request, finding: Finding) -> None:
        """Answer for the worker, on a later turn, since the scheduler is still dispatching."""
        finding.status = "INVALID_ARG"
        response = Response(request.call, None, finding, at_ns=monotonic_ns())
        asyncio.get_running_loop().call_soon(self._on_response, response)

    def _take(self, call: Call, fact: BatchFact) -> None:
        call.state = self
        call.id = id = self.calls_sent = self.calls_sent + 1
        self._unanswered[id] = call
        step = call.step
        step.instance = self.load.instance
        step.batch = fact
        if call.paused_since_ns:
            self.pause(call, True)

    def _stamp(
        self, batch: Batch, begun_ns: int, called_ns: int, returned_ns: int = 0, ended_ns: int = 0
    ) -> None:
        for call in batch.calls:
            step = call.step
            if call.ended and step.end_ns < begun_ns:  # it was cancelled while it waited
                continue
            if step.batch is batch.fact:
                step.begun_ns = begun_ns
                step.called_ns = called_ns
            step.returned_ns = returned_ns
            step.output_ns = ended_ns - returned_ns

    def _on_begun(self, frame: frames.Begun) -> None:
        if self.batches and self.batches[0].fact.id == frame.batch:
            self._stamp(self.batches[0], frame.begun_ns, frame.called_ns)

    def _on_response(self, response: Response, may_say_more: bool = True) -> None:
        call = self._unanswered.get(response.call)
        if call is None:
            return
        self.progress_ns = response.at_ns or self.progress_ns
        self.stalled = False
        if response.final:
            del self._unanswered[call.id]
            if may_say_more:
                self._answered[call.id] = call
                if len(self._answered) > _REMEMBERED_CALLS:
                    self._answered.popitem(last=False)
        if not call.ended:
            try:
                self.owner.responded(call, response)
            except Exception as error:  # The other responses of its batch must still be delivered.
                _fail(call, self.host.recorder.report_bug(error))
        elif response.error is not None and response.error.code != "model_error":
            # Its caller has left, but a fault in the model is still worth knowing.
            call.model.report(call, response.error)

    def _on_executed(self, frame: Executed) -> None:
        batch = self.batches.popleft()
        self._stamp(batch, frame.begun_ns, frame.called_ns, frame.returned_ns, frame.ended_ns)
        self.free_since_ns = frame.ended_ns
        if self.bls.holding:
            self.bls.batch_executed()
        try:
            for response in frame.responses:
                self._on_response(response, frame.has_futures)
        finally:
            took_ns = frame.ended_ns - frame.begun_ns
            self._usual_batch_ns = (7 * (self._usual_batch_ns or took_ns) + took_ns) // 8
            self.owner.executed(self, batch, frame)


def _fail(call: Call, finding: Finding) -> None:
    """End a call after a bug, without letting a second bug keep the next call from its answer."""
    with reporting_exceptions():
        call.model.fail(call, finding)
