"""Serves the calls to other models (BLS) of a model that runs in this process."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from clearspan_engines.findings.catalogue.requests import UNARY_CALL_TO_STREAM
from clearspan_engines.findings.finding import Fault, Finding
from clearspan_engines.protocol.frames import Frame, Invoke, Response
from clearspan_engines.protocol.queries import RepositoryQuery
from clearspan_engines.protocol.tensors import Tensor

from ..calls import cancellation
from ..tracing.recorder import internal_error

Emit = Callable[[list[Tensor]], None]


class OtherModels(Protocol):
    """Stands for the rest of the repository."""

    def check(self, frame: Invoke) -> None:
        """Raise Fault if there is no such model. That is reported even if the caller copes."""

    def call(self, frame: Invoke, emit: Emit) -> list[Tensor] | None:
        """Return a call's one response, or pass each of a stream's to `emit`. Raises Fault.

        This has a thread to itself. `emit` raises BaseException once the call is cancelled.
        """

    def ask(self, query: RepositoryQuery) -> bool | None:
        """Answer a query about the repository. Raises ValueError, whose text the model sees."""


class ReportedFault(Fault):
    """Fails a call, and is reported even if the caller copes with that."""


class _CallCancelled(BaseException):
    """Unwinds the thread of a call that nobody wants any more."""


@dataclass
class _RunningCall:
    frame: Invoke
    callers: set[int]
    is_cancelled: bool = False
    may_send: threading.Event = field(default_factory=threading.Event)


class ThreadedBls:
    """Runs each call on a thread of its own. Only the gateway's thread may use the methods."""

    def __init__(
        self,
        others: OtherModels,
        send: Callable[[Frame], None],
        post: Callable[[Callable[[], object]], None],
        report: Callable[[tuple[int, ...], Finding], None],
    ) -> None:
        self._others, self._send, self._post, self._report = others, send, post, report
        self._open: dict[int, _RunningCall] = {}

    def invoke(self, frame: Invoke) -> None:
        try:
            self._others.check(frame)
        except Fault as fault:
            self._report(frame.calls, fault.finding)
            self._send(Response(frame.request.call, None, fault.finding))
            return
        call = self._open[frame.request.call] = _RunningCall(frame, set(frame.calls))
        call.may_send.set()
        threading.Thread(target=self._run, args=[call], name="clearspan-call", daemon=True).start()

    def cancel(self, id: int) -> None:
        if call := self._open.get(id):
            call.is_cancelled = True
            call.may_send.set()
            self._forward(Response(id, None, cancellation(call.frame.model)))

    def pause(self, id: int, paused: bool) -> None:
        if call := self._open.get(id):
            (call.may_send.clear if paused else call.may_send.set)()

    def caller_cancelled(self, caller: int) -> None:
        """Cancel the calls that none of their callers waits for any more."""
        for id, call in list(self._open.items()):
            if call.callers == {caller}:
                self.cancel(id)
            call.callers.discard(caller)

    def cancel_all(self) -> None:
        for id in list(self._open):
            self.cancel(id)

    def _forward(self, response: Response) -> None:
        if response.call in self._open:
            self._send(response)
            if response.final:
                del self._open[response.call]

    def _run(self, call: _RunningCall) -> None:
        frame = call.frame
        last = Response(frame.request.call, None)

        def emit(outputs: list[Tensor]) -> None:
            call.may_send.wait()
            if call.is_cancelled:
                raise _CallCancelled
            if frame.streaming:
                self._post(partial(self._forward, Response(last.call, outputs, final=False)))
            elif last.outputs is None:
                last.outputs = outputs
            else:
                raise Fault(_too_many(frame))

        try:
            last.outputs = self._others.call(frame, emit) or last.outputs
        except _CallCancelled:
            return
        except Exception as error:
            last.outputs = None
            last.error = error.finding if isinstance(error, Fault) else internal_error(error)
            if isinstance(error, ReportedFault):
                self._post(partial(self._report, frame.calls, error.finding))
        self._post(partial(self._forward, last))


def _too_many(frame: Invoke) -> Finding:
    return UNARY_CALL_TO_STREAM(
        f"model `{frame.model}` sent several responses, but a unary call holds one",
        "call it with `exec(decoupled=True)`",
        model=frame.model,
        where=frame.where,
    )
