"""The one request shape: a call gets zero or more responses, and then exactly one end."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from clearspan_engines.findings.catalogue.requests import REQUEST_CANCELLED, UNARY_CALL_TO_STREAM
from clearspan_engines.findings.finding import Finding
from clearspan_engines.protocol.events import Event
from clearspan_engines.protocol.frames import Options, Response
from clearspan_engines.protocol.structs import plain_writes
from clearspan_engines.protocol.tensors import Tensor

from .batching.backpressure import Account, Resume
from .tracing.folding import add_event
from .tracing.ids import Parent, format_traceparent, inner_span_id
from .tracing.records import Origin, Record, Step

if TYPE_CHECKING:
    from .models.model import Model

OnResponse = Callable[["Call", Response], None]
_NOT_YET: Any = None


@plain_writes
class Call(Struct, eq=False, gc=False):
    """One request to one model: from a client, an ensemble or another model."""

    record: Record
    inputs: list[Tensor]
    outputs: tuple[str, ...]  # empty for all
    options: Options
    on_response: OnResponse
    parent: Call | None = None
    origin: Origin | None = None
    lineage: tuple[int, ...] = ()
    account: Account | None = None
    ended: bool = False
    stream_error: Finding | None = None  # an error response that did not end the call
    paused_since_ns: int = 0
    cache_key: bytes | None = None
    state: Any = None  # the model's own note of where the call is
    context: Any = None  # likewise the caller's
    # Set when it is submitted.
    model: Model = _NOT_YET
    step: Step = _NOT_YET
    rows: int = 0
    id: int = 0  # at the worker, once it has been sent

    def __repr__(self) -> str:  # the default would show tensors' values
        return f"<call in {self.record.span_id}>"

    def cancel(self, reason: Finding | None = None) -> None:
        """End the call and all below it. The caller gets no further response, not even the end."""
        self.model.cancel(self, reason or cancellation(self.model.name))

    def pause(self, paused: bool) -> None:
        """Ask the producer to wait for the reader. What is on its way still arrives."""
        self.model.pause(self, paused)

    def must_wait(self, resume: Resume) -> bool:
        """Whether the call has to stay queued for now. If so, `resume` is called later."""
        return self.account is not None and self.account.must_wait(resume)

    def note(self, name: str, at_ns: int, **attributes: Any) -> None:
        """Add an event to this call's span."""
        add_event(self.step, Event(at_ns, name, attributes))

    def traceparent(self) -> str:
        """Makes what another process records a child of this call's `execute` span."""
        record = self.record
        span_id = inner_span_id(record.span_id, self.step.number, "execute")
        sampled = self.model.recorder.is_sampled(record)
        return format_traceparent(Parent(record.trace_id, span_id, sampled))

    def path(self) -> list[str]:
        return [*(self.parent.path() if self.parent else ()), self.model.name]


def cancellation(model: str, why: str = "its caller gave up") -> Finding:
    return REQUEST_CANCELLED(
        f"the request to model `{model}` was cancelled: {why}",
        "if a deadline passed, the trace shows where the time went",
        model=model,
    )


def one_response(model: Model, on_response: OnResponse) -> OnResponse:
    """For a caller that takes a single response, which is also the end."""
    return _Fold(on_response) if model.signature.decoupled else on_response


class _Fold:
    def __init__(self, on_response: OnResponse) -> None:
        self._on_response = on_response
        self._first: Response | None = None

    def __call__(self, call: Call, response: Response) -> None:
        error = response.error
        if error is None and response.outputs:
            if self._first is None:
                self._first = response
            else:
                error = _too_many(call.model)
        if error is not None:
            call.cancel(error)
            self._on_response(call, Response(0, None, error))
        elif response.final:
            only = self._first or response
            self._on_response(call, Response(0, only.outputs, parameters=only.parameters))


def _too_many(model: Model) -> Finding:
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
