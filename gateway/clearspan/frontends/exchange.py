"""One client's inference request, from its first byte to its end, whatever the protocol."""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from clearspan_engines.findings.finding import Fault, Finding
from clearspan_engines.protocol.frames import Options, Response
from clearspan_engines.protocol.tensors import Tensor

from ..calls import Call, OnResponse, cancellation, one_response
from ..models.model import Model
from ..tracing.recorder import internal_error
from ..tracing.records import Record
from .admission import Reservation
from .classification import classify
from .gateway import Gateway
from .inference import RequestedOutput
from .offload import INLINE_COPY_BYTES, TooHeavyError, leave_loop

T = TypeVar("T")

_MAX_RECORDED_NAME_CHARS = 256


class Exchange:
    """A subclass decodes the request, calls `submit`, and writes what it is given.

    It must call `finish` once it has written the last of it.
    """

    __slots__ = (
        "_backlog",
        "call",
        "done",
        "gateway",
        "model",
        "record",
        "request_id",
        "requested",
        "reservation",
    )
    model: Model

    def __init__(self, gateway: Gateway, record: Record) -> None:
        self.gateway = gateway
        self.record = record
        self.reservation = Reservation(gateway.budget, record.model)
        self.call: Call | None = None
        self.requested: dict[str, RequestedOutput] = {}  # empty if it wants every output, as it is
        self.request_id = ""
        self.done = False
        # The responses that wait while an earlier one is encoded off the loop, if one is.
        self._backlog: deque[Response] | None = None
        gateway.exchanges.add(self)

    def write_response(self, outputs: list[Tensor] | None, response: Response) -> None:
        """May raise Fault. `outputs` is None for a bare end."""
        raise NotImplementedError

    def write_error(self, finding: Finding, *, final: bool) -> None:
        raise NotImplementedError

    def is_reader_behind(self) -> bool:
        """Whether a stream's producer should stay paused until its client has read more."""
        return False

    def identify(self, model: str, request_id: str) -> None:
        self.request_id = request_id
        self.record.model = model[:_MAX_RECORDED_NAME_CHARS]
        self.record.request_id = request_id[:_MAX_RECORDED_NAME_CHARS]

    def submit(self, inputs: list[Tensor], options: Options, *, streaming: bool) -> None:
        """Raises Fault if there is no room for the request."""
        model = self.model
        on_response: OnResponse = self._on_response
        size = 0  # compressed, JSON and shared-memory inputs may be larger than what was sent
        for tensor in inputs:
            size += len(tensor.data)
        self.reservation.grow(model.name, size)
        if model.signature.decoupled and not streaming:
            on_response = one_response(model, on_response)
        self.call = call = Call(
            self.record,
            inputs,
            tuple(self.requested),
            options,
            on_response,
            account=self.reservation,
        )
        model.submit(call)

    def read_later(self, model: str, work: Callable[[], T], use: Callable[[T], None]) -> None:
        """Decode the request off the loop. `model` is the one that it seems to be for."""
        # All unknown model names share one offload queue, or a client could start a thread for
        # each.
        known = model if model in self.gateway.repository.entries else ""
        self._off_loop(("requests", known), work, use)

    def write_later(self, work: Callable[[], T], use: Callable[[T], None]) -> None:
        """Encode a response off the loop. Those that follow it wait until `use` has written it."""
        self._backlog = deque()

        def write(result: T) -> None:
            backlog, self._backlog = self._backlog or deque(), None
            use(result)
            self._catch_up(backlog)

        self._off_loop(("responses", self.model.name), work, write)

    def _catch_up(self, backlog: deque[Response]) -> None:
        call = self.call
        assert call is not None
        while backlog and self._backlog is None:
            self._on_response(call, backlog.popleft())
        if self._backlog is not None:  # Another response has gone off the loop.
            self._backlog = backlog
        elif call.paused_since_ns and not self.is_reader_behind():
            call.pause(False)

    def _off_loop(
        self, lane: tuple[str, str], work: Callable[[], T], use: Callable[[T], None]
    ) -> None:
        # What the job holds stays charged until it is done, even if the request ends sooner.
        held, self.reservation = (
            self.reservation,
            Reservation(self.gateway.budget, self.reservation.model),
        )

        def attempt() -> T | None:
            return None if self.done else work()

        def resume(future: asyncio.Future[T | Finding | None]) -> None:
            result = future.exception() or future.result()
            if self.done:
                held.release()
                return
            self.reservation = held
            try:
                if isinstance(result, (Finding, BaseException)):
                    self.fail(result)
                elif result is not None:
                    use(result)
            except Exception as error:
                self.fail(error)

        self.gateway.offloader.submit(lane, attempt, held).add_done_callback(resume)

    def fail(self, error: BaseException | Finding) -> None:
        """End the request from the gateway's side, and tell the client."""
        if self.done:
            return
        if not isinstance(error, Finding):
            error = error.finding if isinstance(error, Fault) else internal_error(error)
        if self.call is not None:
            self.call.cancel(error)
        self.write_error(error, final=True)

    def end_early(self, finding: Finding) -> None:
        self.fail(finding)

    def abandon(self, why: str, status: str) -> None:
        """The client is gone."""
        if not self.done:
            reason = cancellation(self.record.model, why)
            if self.call is None:  # nothing says yet that the name is a model's
                reason.context.pop("model", None)
            else:
                self.call.cancel(reason)
            self.finish(status, reason)

    def finish(self, status: str, error: Finding | None = None) -> None:
        self.done = True
        self.reservation.release()
        self.gateway.exchanges.discard(self)
        self.gateway.recorder.end(self.record, status, error)

    def _on_response(self, call: Call, response: Response) -> None:
        if self.done:
            return
        if self._backlog is not None:
            self._backlog.append(response)
            call.pause(True)
            return
        if response.error is not None:
            self.write_error(response.error, final=response.final)
            return
        try:
            outputs = response.outputs
            if self.requested and outputs:
                try:
                    outputs = self._as_requested(outputs)
                except TooHeavyError:
                    write = partial(self.write_response, response=response)
                    self.write_later(partial(self._as_requested, outputs), write)
                    return
            self.write_response(outputs, response)
        except Exception as error:
            self.fail(error)

    def _as_requested(self, outputs: list[Tensor]) -> list[Tensor]:
        """In the model's order, as in Triton, and not in the request's."""
        wished, copied = [], 0
        for tensor in outputs:
            if (wanted := self.requested.get(tensor.name)) is not None:
                if wanted.window is not None:
                    if (copied := copied + len(tensor.data)) > INLINE_COPY_BYTES:
                        leave_loop()
                    wanted.window.write(tensor.data)
                wished.append(
                    classify(self.model, tensor, wanted.classes) if wanted.classes else tensor
                )
        return wished
