"""The one interface between the front ends and the models.

A front end `begin`s a request as soon as it has its first bytes, and asks the core to `describe`
the model so that it can decode the rest. From then on five messages pass:

    submit   front end -> core    a decoded request
    respond  core -> front end    each response, through `calls.Receiver`
    cancel   front end -> core    the client has gone, or the front end has failed the request
    pause    front end -> core    the client of a stream has fallen behind, or caught up
    end      front end -> core    the last byte is written, so the trace is complete

In on-demand mode, a request whose model `describe` does not find waits in `load`, and is then
decoded again.

Inference never touches a `Model` or a `Call`. `LocalCore` runs beside the models. Under
--frontends, each front-end process has a `Core` that sends these messages to it; see
`server/frontend_processes/`. The management and debug routes read the registry directly.
"""

from time import monotonic_ns
from typing import cast

from msgspec import Struct

from clearspan_engines.findings.finding import Finding
from clearspan_engines.protocol.frames import Options, Response
from clearspan_engines.protocol.signature import Signature
from clearspan_engines.protocol.tensors import Tensor

from .calls import Account, AfterLoad, Call, ModelLoader, Receiver, SingleResponse, StopWaiting
from .detectors.shared_memory_overlaps import SharedMemoryOverlaps, SliceUse
from .repository.directory import Described, ModelDirectory
from .repository.registry import Registry
from .tasks import reporting_exceptions
from .tracing.ids import Parent
from .tracing.recorder import Recorder
from .tracing.records import Kind, Record


class Submit(Struct, array_like=True, gc=False):
    """A decoded request. `version` is the one that the client asked for, or "" for the latest."""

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
    # These are the parts of clients' shared memory that the request reads or writes.
    slices: list[SliceUse] | None = None


class Core:
    """What a front end may ask of the models. The look-ups answer at once, on any thread."""

    def __init__(self, directory: ModelDirectory[Described]) -> None:
        self._directory = directory

    def has_model(self, name: str) -> bool:
        """Say whether the repository has a model of this name, loaded or not."""
        return name in self._directory.entries

    def resolve_openai_name(self, name: str) -> str:
        """Return the name of the model that an OpenAI request means. An unknown one is unchanged.

        An empty name means the only model that serves that API, or "" unless there is just one.
        """
        return self._directory.resolve_alias(name) if name else self._directory.only_openai_model()

    def describe(self, model: str, version: str) -> Signature:
        """Find what a model takes and gives. An empty version is the latest. Raises Fault."""
        return self._directory.find(model, version).signature

    def labels(self, model: str, version: str, output: str) -> list[str]:
        """Find the names of an output's classes. Raises Fault."""
        return self._directory.find(model, version).labels_of(output)

    def begin(self, kind: Kind, route: str, model: str, parent: Parent | None = None) -> Record:
        """Open a request's trace, whose `span_id` names the request in `cancel` and `pause`."""
        raise NotImplementedError

    def load(self, record: Record, resume: AfterLoad) -> None:
        """Have a request's model loaded on demand. `resume` is called later, unless it ends."""
        raise NotImplementedError

    def submit(self, request: Submit, receiver: Receiver, account: Account) -> None:
        """Start a request. `receiver` may get its last response before this returns."""
        raise NotImplementedError

    def cancel(self, span_id: str, reason: Finding) -> None:
        """Stop a request's work, if it has any. Its receiver gets nothing more."""
        raise NotImplementedError

    def pause(self, span_id: str, paused: bool) -> None:
        """Hold a stream's responses back, or let them go on."""
        raise NotImplementedError

    def end(self, record: Record, status: str, error: Finding | None) -> None:
        """Close a request's trace. `status` is the protocol's own: "200", or "UNAVAILABLE"."""
        raise NotImplementedError

    def warn(self, finding: Finding, record: Record) -> None:
        """Attach a front end's warning to a request, which goes on."""
        raise NotImplementedError

    def report(self, finding: Finding) -> None:
        """Record a fault that belongs to no inference request."""
        raise NotImplementedError


class LocalCore(Core):
    """Turns the front ends' messages into calls to the models in the registry."""

    def __init__(
        self, registry: Registry, recorder: Recorder, on_demand: ModelLoader | None = None
    ) -> None:
        super().__init__(registry)
        self._on_demand = on_demand
        self._waits: dict[str, StopWaiting] = {}
        self._registry = registry
        self._recorder = recorder
        self._calls: dict[str, Call] = {}
        self._overlaps = SharedMemoryOverlaps()
        self._slice_users: dict[str, _SliceUser] = {}

    def begin(self, kind: Kind, route: str, model: str, parent: Parent | None = None) -> Record:
        return self._recorder.begin(kind, route, model, parent)

    def must_load(self, model: str) -> bool:
        """Say whether a request to this model has to wait in `load` before it is submitted."""
        return self._on_demand is not None and self._on_demand.must_wait(model)

    def load(self, record: Record, resume: AfterLoad) -> None:
        loader = cast(ModelLoader, self._on_demand)
        self._waits[record.span_id] = loader.wait(record.model, [record], resume)

    def submit(self, request: Submit, receiver: Receiver, account: Account) -> None:
        model, record = self._registry.find(request.model, request.version), request.record
        if request.slices:
            receiver = _SliceUser(self._overlaps, request.slices, receiver)
            self._slice_users[record.span_id] = receiver
            with reporting_exceptions():  # A bug in a detector must not fail the request.
                if finding := self._overlaps.add(model.signature, request.slices, monotonic_ns()):
                    self.warn(finding, record)
        call = Call(record, request.inputs, request.outputs, request.options, receiver)
        call.account, call.client_deadline_ns = account, request.deadline_ns
        call.client_baggage = request.baggage
        if model.signature.decoupled and not request.streaming:
            call.receiver = SingleResponse(call)
        self._calls[record.span_id] = call
        model.submit(call)

    def cancel(self, span_id: str, reason: Finding) -> None:
        if call := self._calls.get(span_id):
            call.cancel(reason)
        else:
            self._stop_waiting(span_id)

    def pause(self, span_id: str, paused: bool) -> None:
        if call := self._calls.get(span_id):
            call.pause(paused)

    def end(self, record: Record, status: str, error: Finding | None) -> None:
        self._calls.pop(record.span_id, None)
        if self._waits:
            self._stop_waiting(record.span_id)
        if self._slice_users and (user := self._slice_users.pop(record.span_id, None)):
            user.release()
        self._recorder.end(record, status, error)

    def warn(self, finding: Finding, record: Record) -> None:
        self._recorder.report(finding, record)

    def report(self, finding: Finding) -> None:
        self._recorder.report_alone(finding)

    def _stop_waiting(self, span_id: str) -> None:
        if stop := self._waits.pop(span_id, None):
            stop()


class _SliceUser:
    """Passes a request's responses on, and ends its use of shared memory with its answer."""

    def __init__(
        self, overlaps: SharedMemoryOverlaps, slices: list[SliceUse], receiver: Receiver
    ) -> None:
        self._overlaps, self._slices, self._receiver = overlaps, slices, receiver

    def respond(self, response: Response) -> None:
        # A client may reuse the memory once it has its answer, even if the stream ends later.
        if response.outputs or response.final:
            self.release()
        self._receiver.respond(response)

    def release(self) -> None:
        slices, self._slices = self._slices, []
        with reporting_exceptions():
            self._overlaps.remove(slices)
