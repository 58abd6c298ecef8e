"""The one interface between the front ends and the models.

A front end `begin`s a request as soon as it has its first bytes, and asks the core to `describe`
the model so that it can decode the rest. From then on five messages pass:

    submit   front end -> core    a decoded request
    respond  core -> front end    each response, through `calls.Receiver`
    cancel   front end -> core    the client has gone, or the front end has failed the request
    pause    front end -> core    the client of a stream has fallen behind, or caught up
    end      front end -> core    the last byte is written, so the trace is complete

Inference never touches a `Model` or a `Call`. Three things still need both sides in one process:
the request's `Record`, whose first fields the front end fills in; its `Account` in the byte budget,
which the schedulers consult; and the look-ups such as `describe`, which answer at once. The
management and debug routes read the registry directly.
"""

from msgspec import Struct

from clearspan_engines.findings.finding import Finding
from clearspan_engines.protocol.frames import Options
from clearspan_engines.protocol.signature import Signature
from clearspan_engines.protocol.tensors import Tensor

from .calls import Account, Call, Receiver, SingleResponse
from .repository.registry import Registry
from .tracing.recorder import Recorder
from .tracing.records import Record


class Submit(Struct, gc=False):
    """A decoded request. `model` and `version` are those of the signature that it was read with."""

    record: Record
    model: str
    version: str
    inputs: list[Tensor]
    outputs: tuple[str, ...]
    options: Options
    # A request that is not streaming gets exactly one response, even from a decoupled model.
    streaming: bool
    deadline_ns: int
    baggage: str = ""


class Core:
    """Turns the front ends' messages into calls to the models in the registry."""

    def __init__(self, registry: Registry, recorder: Recorder) -> None:
        self._registry = registry
        self._recorder = recorder
        self._calls: dict[str, Call] = {}
        # This opens a request's trace, whose `span_id` names the request in `cancel` and `pause`.
        self.begin = recorder.begin

    def has_model(self, name: str) -> bool:
        """Say whether the repository has a model of this name, loaded or not."""
        return name in self._registry.entries

    def resolve_openai_name(self, name: str) -> str:
        """Return the name of the model that an OpenAI request means. An unknown one is unchanged.

        An empty name means the only model that serves that API, and gives "" if there is no one.
        """
        return self._registry.resolve_alias(name) if name else self._registry.only_openai_model()

    def describe(self, model: str, version: str) -> Signature:
        """Find what a model takes and gives. An empty version is the latest. Raises Fault."""
        return self._registry.find(model, version).signature

    def labels(self, model: str, version: str, output: str) -> list[str]:
        """Find the names of an output's classes. Raises Fault."""
        return self._registry.find(model, version).labels_of(output)

    def submit(self, request: Submit, receiver: Receiver, account: Account) -> None:
        """Start a request. `receiver` may get its last response before this returns."""
        model = self._registry.find(request.model, request.version)
        call = Call(request.record, request.inputs, request.outputs, request.options, receiver)
        call.account, call.client_deadline_ns = account, request.deadline_ns
        call.client_baggage = request.baggage
        if model.signature.decoupled and not request.streaming:
            call.receiver = SingleResponse(call)
        self._calls[request.record.span_id] = call
        model.submit(call)

    def cancel(self, span_id: str, reason: Finding) -> None:
        """Stop a request's work, if it has any. Its receiver gets nothing more."""
        if call := self._calls.get(span_id):
            call.cancel(reason)

    def pause(self, span_id: str, paused: bool) -> None:
        """Hold a stream's responses back, or let them go on."""
        if call := self._calls.get(span_id):
            call.pause(paused)

    def end(self, record: Record, status: str, error: Finding | None) -> None:
        """Close a request's trace. `status` is the protocol's own: "200", or "UNAVAILABLE"."""
        self._calls.pop(record.span_id, None)
        self._recorder.end(record, status, error)

    def warn(self, finding: Finding, record: Record) -> None:
        """Attach a front end's warning to a request, which goes on."""
        self._recorder.report(finding, record)

    def report(self, finding: Finding) -> None:
        """Record a fault that belongs to no inference request."""
        self._recorder.report_alone(finding)
