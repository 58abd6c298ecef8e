"""Serves one worker's calls to other models (BLS), as calls like any other."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from clearspan_engines.findings.catalogue.lifecycles import BLS_TOO_DEEP
from clearspan_engines.findings.catalogue.requests import CALL_FANOUT
from clearspan_engines.findings.finding import Fault, Finding
from clearspan_engines.protocol.frames import Invoke, Load, Response
from clearspan_engines.protocol.packets import ENCODING_ERRORS, explain_unencodable
from clearspan_engines.protocol.tensors import Tensor

from ..calls import Call, Callee, ModelLoader, SingleResponse, StopWaiting, cancellation
from ..privacy.plain_errors import plain_finding
from ..tasks import reporting_exceptions
from ..tracing import folding
from ..tracing.records import Origin, Record
from .connection import WorkerConnection
from .services import WorkerServices

# The route of a call from outside any request is this, and then the name of the calling model.
_CALL_FROM = "call from "


@dataclass(eq=False, slots=True)
class DispatchedCall:
    """A BLS call on the gateway's side. It is that call's receiver."""

    dispatcher: BlsDispatcher
    id: int
    # These are the calls of the batch that made it. Code outside any request has none.
    callers: list[Call]
    blocks_loop: bool
    call: Call = field(init=False)

    def respond(self, response: Response) -> None:
        self.dispatcher.forward(self, response)


@dataclass(eq=False, slots=True)
class _WaitingCall:
    """A BLS call that has yet to be submitted, because its model is loading on demand."""

    frame: Invoke
    callers: list[Call]
    request: str
    stop: StopWaiting


class BlsDispatcher:
    """Submits the calls that one worker makes, and sends their responses back to it."""

    def __init__(self, services: WorkerServices, process: WorkerConnection, load: Load) -> None:
        self._services = services
        self._recorder = services.recorder
        self._process = process
        self._load = load
        self._caller = load.model
        self._open: dict[int, DispatchedCall] = {}
        self._open_by_request: Counter[str] = Counter()
        # The instance waits for these calls before it takes other work.
        self.holding: set[DispatchedCall] = set()
        self.waiting: dict[int, _WaitingCall] = {}
        self._take_slot_back: Callable[[], object] | None = None

    def __len__(self) -> int:
        return len(self._open) + len(self.waiting)

    def invoke(self, frame: Invoke, callers: list[Call], *, may_load: bool) -> None:
        """Submit the call that a frame asks for. It shows in the trace of each of `callers`.

        In on-demand mode, a model that is cold is loaded first only if `may_load` is set.
        """
        parent, on_demand = _parent_among(callers), self._services.on_demand
        try:
            self._check_limits(frame, parent)
        except Fault as fault:
            self._refuse(frame, fault.finding, parent)
            return
        if on_demand is not None and may_load and on_demand.must_wait(frame.model):
            self._wait_for_load(on_demand, frame, callers, parent)
        else:
            self._submit(frame, callers, parent)
        # A model that is loading holds a slot of --model-load-thread-count. Its call may have to
        # wait for another load, however indirectly, so it lends that slot while it has open calls.
        if on_demand is not None and self._open_by_request and self._take_slot_back is None:
            self._take_slot_back = on_demand.lend_slot_of(self._caller)

    def _submit(self, frame: Invoke, callers: list[Call], parent: Call | None) -> None:
        try:
            model = self._services.find_model(frame.model, frame.version)
        except Fault as fault:
            self._refuse(frame, fault.finding, parent)
            return
        request, record = frame.request, self._record_for(frame, parent)
        _restore_bf16(request.inputs, model)
        dispatched = DispatchedCall(self, request.call, callers, frame.blocks_loop)
        charged_to = (record.span_id, parent.step.number) if parent and len(callers) > 1 else None
        origin = Origin("call", where=frame.where, shared=len(callers) > 1, charged_to=charged_to)
        call = dispatched.call = Call(
            record, request.inputs, request.outputs, request.options, dispatched, parent, origin
        )
        if origin.shared:
            call.shared_by = tuple(callers)
        if model.signature.decoupled and not frame.streaming:
            call.receiver = SingleResponse(call)
        self._open[request.call] = dispatched
        self._open_by_request[_request_of(parent)] += 1
        if frame.holds_instance:
            self.holding.add(dispatched)
        model.submit(call)
        for caller in callers:
            if caller is not parent:
                folding.add_child(caller.step, call.step)
                caller.record.step_count += 1

    def forward(self, dispatched: DispatchedCall, response: Response) -> None:
        """Send a response to the worker."""
        id, call = dispatched.id, dispatched.call
        outputs = response.outputs and self._process.sender.outbound(response.outputs)
        self._send(Response(id, outputs, response.error, response.final, 0, response.parameters))
        self.holding.discard(dispatched)
        if response.final:
            del self._open[id]
            self._count_ended(_request_of(call.parent))
            if not dispatched.callers:
                self._recorder.end(call.record, "", response.error)
            for caller in dispatched.callers:
                self._recorder.amend(caller.record)

    def batch_executed(self) -> None:
        """Note that the instance is free again, unless the loop that runs `execute` is blocked."""
        self.holding = {dispatched for dispatched in self.holding if dispatched.blocks_loop}
        for waiting in self.waiting.values():
            waiting.frame.holds_instance &= waiting.frame.blocks_loop

    def is_held_for(self, caller: Call) -> bool:
        """Say whether the instance waits for a call that it made on behalf of `caller`."""
        return any(caller in dispatched.callers for dispatched in self.holding)

    def cancel(self, id: int, why: str = "the model that made it gave up") -> None:
        """Cancel one of the worker's calls, and send the worker its end."""
        if dispatched := self._open.get(id):
            reason = cancellation(dispatched.call.model.name, why)
            dispatched.call.cancel(reason)
            self.forward(dispatched, Response(0, None, reason))
        elif id in self.waiting:
            waiting = self._end_wait(id)
            self._send(Response(id, None, cancellation(waiting.frame.model, why)))

    def pause(self, id: int, paused: bool) -> None:
        if dispatched := self._open.get(id):
            dispatched.call.pause(paused)

    def caller_cancelled(self, caller: Call) -> None:
        """Cancel the calls that none of their callers waits for any more."""
        for id, call in (self._open | self.waiting).items():
            if caller in call.callers and all(other.ended for other in call.callers):
                self.cancel(id, "the request that it served was cancelled")

    def cancel_all(self) -> None:
        for id in [*self._open, *self.waiting]:
            with reporting_exceptions():
                self.cancel(id, "the worker that made it is gone")

    def _wait_for_load(
        self, on_demand: ModelLoader, frame: Invoke, callers: list[Call], parent: Call | None
    ) -> None:
        id, request = frame.request.call, _request_of(parent)
        steps = [caller.step for caller in callers]
        first_caller = _first_model_in(parent.record) if parent else self._caller
        stop = on_demand.wait(frame.model, steps, partial(self._after_load, id), first_caller)
        self.waiting[id] = _WaitingCall(frame, callers, request, stop)
        self._open_by_request[request] += 1

    def _after_load(self, id: int, refusal: Finding | None) -> None:
        waiting = self._end_wait(id)
        parent = _parent_among(waiting.callers)
        if refusal is None:
            self._submit(waiting.frame, waiting.callers, parent)
        else:
            self._refuse(waiting.frame, refusal, parent)

    def _end_wait(self, id: int) -> _WaitingCall:
        waiting = self.waiting.pop(id)
        waiting.stop()
        self._count_ended(waiting.request)
        return waiting

    def _count_ended(self, request: str) -> None:
        if left := self._open_by_request.pop(request) - 1:
            self._open_by_request[request] = left
        elif self._take_slot_back is not None and not self._open_by_request:
            self._take_slot_back()
            self._take_slot_back = None

    def _record_for(self, frame: Invoke, parent: Call | None) -> Record:
        """Return the caller's record, or open one for a call from outside any request."""
        if parent is not None:
            return parent.record
        return self._recorder.begin("internal", _CALL_FROM + self._caller, frame.model)

    def _check_limits(self, frame: Invoke, parent: Call | None) -> None:
        """Raise Fault if a call is nested too deep, or its request has too many open."""
        limit = self._services.settings.max_call_depth
        if parent is not None and len(path := parent.path()) >= limit:
            raise Fault(
                BLS_TOO_DEEP(
                    f"model `{self._caller}` called `{frame.model}` from {len(path)} calls deep, "
                    f"and --max-call-depth is {limit}",
                    "give the recursion an end, or raise the limit",
                    model=self._caller,
                    setting="--max-call-depth",
                    limit=limit,
                )
            )
        limit = self._services.settings.max_call_fanout
        if self._open_by_request[_request_of(parent)] >= limit:
            raise Fault(
                CALL_FANOUT(
                    f"model `{self._caller}` called `{frame.model}` with {limit} calls already "
                    "open for this request, the value of --max-call-fanout",
                    "wait for some calls before making more, or raise the limit",
                    model=self._caller,
                    setting="--max-call-fanout",
                    limit=limit,
                )
            )

    def _refuse(self, frame: Invoke, finding: Finding, parent: Call | None) -> None:
        """Report a call that was never submitted, and send the worker its error."""
        finding = finding.with_context(caller=self._caller)
        if frame.where and "where" not in finding.context:
            finding = finding.with_context(where=frame.where)
        if parent is None:
            self._recorder.end(self._record_for(frame, None), "", finding)
        else:
            parent.model.report(parent, finding)
        self._send(Response(frame.request.call, None, finding))

    def _send(self, response: Response) -> None:
        if (error := response.error) and self._load.limits.error_text == "plain":
            # The caller may quote this text in an error of its own, which clients get verbatim.
            response.error = replace(error, verbatim=plain_finding(error).message)
        try:
            self._process.send_aside(response)
        except ENCODING_ERRORS as error:
            self._process.sender.take_back(response.outputs or ())
            finding = explain_unencodable(response, error, self._load)
            self._process.send_aside(Response(response.call, None, finding, response.final))


def _restore_bf16(inputs: list[Tensor], callee: Callee) -> None:
    """Relabel UINT16 inputs that the callee declares as BF16, which models hold as uint16."""
    for tensor in inputs:
        spec = callee.signature.inputs.get(tensor.name)
        if tensor.datatype == "UINT16" and spec is not None and spec.datatype == "BF16":
            tensor.datatype = "BF16"


def _parent_among(callers: list[Call]) -> Call | None:
    """Choose the caller in whose record a batch's call is made, preferring one that is open."""
    return next((call for call in callers if not call.ended), callers[0] if callers else None)


def _first_model_in(record: Record) -> str:
    """Name the model whose request, warm-up or own call a record is about."""
    return record.route.removeprefix(_CALL_FROM) if record.kind == "internal" else record.model


def _request_of(parent: Call | None) -> str:
    return parent.record.span_id if parent else ""
