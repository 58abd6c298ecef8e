"""A call: one request to one model, and the interfaces around it.

Every model, whether local, an ensemble or remote, takes a `Call` and gives it zero or more
responses, the last of which is marked `final`. A client's request, an ensemble's step and a model's
call to another model (BLS) are all calls, so they are batched, traced and cancelled alike.

- The `Callee` is the model. It owns the call: only it starts and ends one.
- The `Execution` is whatever works on the call at the moment, such as a queue or a worker.
  Cancelling and pausing travel down through it.
- The `Receiver` is the caller. Responses travel up through `respond`, at every hop. A call is a
  receiver too: responding to it records the response, and passes it to the caller.

A call writes what happens to it into its `Step`, for the trace. Detectors and statistics read
that, but nothing that schedules or routes a call does, because a step is a storage format.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import monotonic_ns
from typing import Any, Protocol

from msgspec import Struct

from clearspan_engines.findings.catalogue.requests import REQUEST_CANCELLED, UNARY_CALL_TO_STREAM
from clearspan_engines.findings.finding import Finding
from clearspan_engines.protocol.events import Event
from clearspan_engines.protocol.frames import Options, Response
from clearspan_engines.protocol.signature import Signature
from clearspan_engines.protocol.structs import plain_writes
from clearspan_engines.protocol.tensors import Tensor

from .tracing.folding import add_event
from .tracing.ids import Parent, format_traceparent, inner_span_id
from .tracing.recorder import Recorder
from .tracing.records import Origin, Record, Source, Step, TensorFact

Resume = Callable[[], None]
# This callback runs when a load ends. It gets None on success, or the finding of the failure.
AfterLoad = Callable[[Finding | None], None]
StopWaiting = Callable[[], object]
_SET_BY_SUBMIT: Any = None


class Receiver(Protocol):
    """Takes the responses of one call."""

    def respond(self, response: Response) -> None:
        """Take the next response. One that is `final` is the last."""


class Execution(Protocol):
    """The work on a running call."""

    def cancel(self) -> None:
        """Stop working on the call, and send it no further response."""

    def pause(self, paused: bool) -> None:
        """Hold a stream's responses back, or let them go on."""


class Account(Protocol):
    """The part of the server's byte budget that one client's request holds.

    The steps of an ensemble share their request's account. A BLS call has none, because its caller
    is running already and must be able to finish.
    """

    def must_wait(self, resume: Resume) -> bool:
        """Say whether unread answers forbid starting more work. If so, call `resume` later."""

    def begin_slot_wait(self) -> None:
        """Count a call as waiting for a sequence slot. Raises Fault if too many wait already."""

    def end_slot_wait(self) -> None:
        """Note that such a call has got its slot, or has left the queue."""

    def expect_answer(self, tensor_bytes: int) -> None:
        """Count a large answer that the front end has yet to encode."""


class Callee(Protocol):
    """What a call needs of its model. `models.model.Model` implements and documents it."""

    name: str
    version: str
    digest: str
    directory: str
    stream_source: str
    signature: Signature
    recorder: Recorder

    def submit(self, call: Call) -> None: ...
    def deliver(self, call: Call, response: Response) -> None: ...
    def cancel(self, call: Call, reason: Finding) -> None: ...
    def report(self, call: Call, finding: Finding) -> bool: ...
    def producer_of(self, output: str, step: Step | None) -> tuple[Callee, str] | None: ...
    def first_source(self, source: Source, step: Step) -> Source: ...


class ModelLoader(Protocol):
    """Loads the model that a call is for, under --model-control-mode=on-demand."""

    def must_wait(self, name: str) -> bool:
        """Say whether the model is not loaded, or earlier calls are still waiting for it."""

    def wait(
        self, name: str, traces: Sequence[Record | Step], resume: AfterLoad, caller: str = ""
    ) -> StopWaiting:
        """Have a model loaded, and call `resume` later. `traces` get the wait as a cold start.

        If a model makes the call, `caller` is the first in the chain of calls that led to it.
        """

    def lend_slot_of(self, name: str) -> Callable[[], object] | None:
        """If a model is loading, lend its load slot out until the returned function is called."""


@plain_writes
class Call(Struct, eq=False, gc=False):
    """One request to one model, from a client, an ensemble or another model."""

    record: Record
    inputs: list[Tensor]
    # These are the names of the outputs that the caller wants. An empty tuple asks for all.
    outputs: tuple[str, ...]
    options: Options
    receiver: Receiver
    parent: Call | None = None
    origin: Origin | None = None
    lineage: tuple[int, ...] = ()
    account: Account | None = None
    client_deadline_ns: int = 0
    # The W3C `baggage` header is kept here and not in the record, so that it is never stored.
    client_baggage: str = ""
    # If a whole batch made this call, these are the batch's calls. `parent` is one of them.
    shared_by: tuple[Call, ...] = ()

    # The model sets these when the call is submitted.
    model: Callee = _SET_BY_SUBMIT
    step: Step = _SET_BY_SUBMIT
    arrived_ns: int = 0
    input_facts: tuple[TensorFact, ...] = ()
    rows: int = 0

    # This is None while the cache is consulted, and again once the call has ended.
    execution: Execution | None = None
    ended: bool = False
    paused_since_ns: int = 0
    response_count: int = 0
    response_bytes: int = 0
    # A stream may go on after an error, but it still counts as a failure.
    stream_error: Finding | None = None
    cache_key: bytes | None = None

    def __repr__(self) -> str:
        """Leave the tensors' values out, which the default would show."""
        return f"<call in {self.record.span_id}>"

    def respond(self, response: Response) -> None:
        """Record a response, and pass it to the caller. An ended call ignores it."""
        self.model.deliver(self, response)

    def fail(self, finding: Finding) -> None:
        """End the call with an error, which the caller gets."""
        self.model.deliver(self, Response(0, None, finding))

    def cancel(self, reason: Finding | None = None) -> None:
        """End the call and all below it. The caller gets no further response, not even the end."""
        self.model.cancel(self, reason or cancellation(self.model.name))

    def pause(self, paused: bool) -> None:
        """Ask the producer to wait for the reader. What is on its way still arrives."""
        if not self.ended and paused != bool(self.paused_since_ns):
            now_ns = monotonic_ns()
            if not paused:
                self.step.paused_ns += now_ns - self.paused_since_ns
            self.paused_since_ns = now_ns if paused else 0
            if self.execution is not None:
                self.execution.pause(paused)

    def must_wait(self, resume: Resume) -> bool:
        """Say whether backpressure keeps the call queued. If so, `resume` is called later."""
        return self.account is not None and self.account.must_wait(resume)

    def note(self, name: str, at_ns: int, **attributes: Any) -> None:
        """Add an event to this call's span."""
        add_event(self.step, Event(at_ns, name, attributes))

    def traceparent(self) -> str:
        """Make the header that puts another process's spans below this call's `execute` span."""
        record = self.record
        span_id = inner_span_id(record.span_id, self.step.number, "execute")
        sampled = self.model.recorder.is_sampled(record)
        return format_traceparent(Parent(record.trace_id, span_id, sampled))

    def path(self) -> list[str]:
        """List the models from the client's down to this call's."""
        return [*(self.parent.path() if self.parent else ()), self.model.name]

    def deadline_ns(self) -> int:
        """Return the time at which the client will stop waiting, or 0 if it has not said."""
        return self.parent.deadline_ns() if self.parent else self.client_deadline_ns

    def baggage(self) -> str:
        """Return the baggage of the client's request, which remote models are sent."""
        return self.parent.baggage() if self.parent else self.client_baggage


class SingleResponse:
    """Gives a unary caller the one response of a decoupled model, together with the end."""

    def __init__(self, call: Call) -> None:
        """Wrap the call's receiver. Assign the result to `call.receiver` before submitting."""
        self._call = call
        self._receiver = call.receiver
        self._first: Response | None = None

    def respond(self, response: Response) -> None:
        error = response.error
        if error is None and response.outputs:
            if self._first is None:
                self._first = response
            else:
                error = _too_many(self._call.model)
        if error is not None:
            self._call.cancel(error)
            self._receiver.respond(Response(0, None, error))
        elif response.final:
            only = self._first or response
            self._receiver.respond(Response(0, only.outputs, parameters=only.parameters))


def cancellation(model: str, why: str = "its caller gave up") -> Finding:
    """Make the finding for a call that was cancelled. `why` completes the message."""
    # A gRPC request names its model in its body, which may not have arrived.
    subject = f"the request to model `{model}`" if model else "the request"
    return REQUEST_CANCELLED(
        f"{subject} was cancelled: {why}",
        "if a deadline passed, the trace shows where the time went",
        model=model,
    )


def _too_many(model: Callee) -> Finding:
    source = model.stream_source
    cause = "it is decoupled" if source == model.name else f"its step `{source}` is decoupled"
    return UNARY_CALL_TO_STREAM(
        f"model `{model.name}` sent several responses, because {cause}, but a unary call holds one",
        "call it over a stream: gRPC ModelStreamInfer, HTTP generate_stream or, from a model, "
        "`exec(decoupled=True)`",
        model=model.name,
        version=model.version,
        decoupled_model=source,
    )
