"""Serves one worker's calls to other models (BLS), as calls like any other."""

from collections import Counter
from dataclasses import dataclass

from msgspec.structs import replace

from clearspan_engines.findings.catalogue.lifecycles import BLS_TOO_DEEP
from clearspan_engines.findings.catalogue.requests import CALL_FANOUT
from clearspan_engines.findings.finding import Fault, Finding
from clearspan_engines.protocol.frames import Invoke, Load, Response
from clearspan_engines.protocol.packets import ENCODING_ERRORS, explain_unencodable
from clearspan_engines.protocol.tensors import Tensor

from ..calls import Call, cancellation, one_response
from ..models.model import Model
from ..privacy.plain_errors import plain_finding
from ..tasks import reporting_exceptions
from ..tracing import folding
from ..tracing.records import Origin, Record
from .process import WorkerProcess
from .services import Host


@dataclass(slots=True)
class _Outcall:
    id: int
    callers: list[Call]  # the batch that made it; none if it came from outside any request
    blocks_loop: bool


class BlsDispatcher:
    def __init__(self, host: Host, process: WorkerProcess, load: Load) -> None:
        self._host = host
        self._process = process
        self._load = load
        self._caller = load.model
        self._open: dict[int, Call] = {}
        self._open_by_request: Counter[str] = Counter()  # "" is for calls outside any request
        # Those that the instance waits for before it takes other work.
        self.holding: set[Call] = set()

    def __len__(self) -> int:
        return len(self._open)

    def invoke(self, frame: Invoke, callers: list[Call]) -> None:
        recorder, request = self._host.recorder, frame.request
        parent = next((call for call in callers if not call.ended), callers[0] if callers else None)
        route = f"call from {self._caller}"
        record = parent.record if parent else recorder.begin("internal", route, frame.model)
        try:
            model = self._find(frame, parent)
        except Fault as fault:
            self._refuse(frame, fault.finding, parent, record)
            return
        _restore_bf16(request.inputs, model)
        call = Call(
            record,
            request.inputs,
            request.outputs,
            request.options,
            self._forward if frame.streaming else one_response(model, self._forward),
            parent,
            Origin("call", where=frame.where, shared=len(callers) > 1),
        )
        call.context = _Outcall(request.call, callers, frame.blocks_loop)
        self._open[request.call] = call
        self._open_by_request[_request_of(parent)] += 1
        if frame.holds_instance:
            self.holding.add(call)
        model.submit(call)
        for caller in callers:
            if caller is not parent:
                folding.add_child(caller.step, call.step)
                caller.record.step_count += 1

    def batch_executed(self) -> None:
        """The instance is free again, unless the loop that runs its `execute` is blocked."""
        self.holding = {call for call in self.holding if call.context.blocks_loop}

    def is_held_for(self, caller: Call) -> bool:
        return any(caller in call.context.callers for call in self.holding)

    def cancel(self, id: int, why: str = "the model that made it gave up") -> None:
        if call := self._open.get(id):
            reason = cancellation(call.model.name, why)
            call.cancel(reason)
            self._forward(call, Response(0, None, reason))

    def pause(self, id: int, paused: bool) -> None:
        if call := self._open.get(id):
            call.pause(paused)

    def caller_cancelled(self, caller: Call) -> None:
        for id, call in list(self._open.items()):
            callers = call.context.callers
            if caller in callers and all(other.ended for other in callers):
                self.cancel(id, "the request that it served was cancelled")

    def cancel_all(self) -> None:
        for id in list(self._open):
            with reporting_exceptions():
                self.cancel(id, "the worker that made it is gone")

    def _find(self, frame: Invoke, parent: Call | None) -> Model:
        limit = self._host.settings.max_call_depth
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
        limit = self._host.settings.max_call_fanout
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
        return self._host.find(frame.model, frame.version)

    def _refuse(self, frame: Invoke, finding: Finding, parent: Call | None, record: Record) -> None:
        finding.context["caller"] = self._caller
        if frame.where:
            finding.context.setdefault("where", frame.where)
        if parent is None:
            self._host.recorder.end(record, "", finding)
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

    def _forward(self, call: Call, response: Response) -> None:
        outcall: _Outcall = call.context
        outputs = response.outputs and self._process.sender.outbound(response.outputs)
        self._send(
            Response(outcall.id, outputs, response.error, response.final, 0, response.parameters)
        )
        self.holding.discard(call)
        if response.final:
            del self._open[outcall.id]
            request = _request_of(call.parent)
            if left := self._open_by_request.pop(request) - 1:
                self._open_by_request[request] = left
            recorder = self._host.recorder
            if not outcall.callers:
                recorder.end(call.record, "", response.error)
            for caller in outcall.callers:
                recorder.amend(caller.record)


def _restore_bf16(inputs: list[Tensor], callee: Model) -> None:
    """A model holds BF16 as uint16, so only the callee's config tells the two apart."""
    for tensor in inputs:
        spec = callee.signature.inputs.get(tensor.name)
        if tensor.datatype == "UINT16" and spec is not None and spec.datatype == "BF16":
            tensor.datatype = "BF16"


def _request_of(parent: Call | None) -> str:
    return parent.record.span_id if parent else ""
