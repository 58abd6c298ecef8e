"""One client's inference request, from its first byte to its end, whatever the protocol."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from clearspan_engines.contract.findings import Fault, Finding
from clearspan_engines.contract.frames import Options, Response
from clearspan_engines.contract.tensors import Tensor

from ..scheduling.calls import Call, OnResponse, cancellation, one_response
from ..scheduling.model import Model
from ..tracing.recorder import internal_error
from ..tracing.records import Record
from .budget import Claim
from .gateway import Gateway
from .inference import Wish, classify

T = TypeVar("T")

_MAX_RECORDED_NAME_CHARS = 256
# Past this, even a binary request is read on a thread: it may hold millions of BYTES elements.
OFF_LOOP_BINARY_BYTES = 4 << 20


class Exchange:
    """A subclass decodes the request, calls `submit`, and writes what it is given.

    It must call `finish` once it has written the last of it.
    """

    __slots__ = ("call", "claim", "done", "gateway", "model", "record", "request_id", "wishes")
    model: Model

    def __init__(self, gateway: Gateway, record: Record) -> None:
        self.gateway = gateway
        self.record = record
        self.claim = Claim(gateway.budget, record.model)
        self.call: Call | None = None
        self.wishes: dict[str, Wish] = {}  # empty if it wants every output, as it is
        self.request_id = ""
        self.done = False
        gateway.exchanges.add(self)

    def write_response(self, outputs: list[Tensor] | None, response: Response) -> None:
        """May raise Fault. `outputs` is None for a bare end."""
        raise NotImplementedError

    def write_error(self, finding: Finding, *, final: bool) -> None:
        raise NotImplementedError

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
        self.claim.grow(model.name, size)
        if model.signature.decoupled and not streaming:
            on_response = one_response(model, on_response)
        self.call = call = Call(self.record, inputs, tuple(self.wishes), options, on_response)
        model.submit(call)

    def off_loop(self, work: Callable[[], T], use: Callable[[T], None]) -> None:
        """Do the work on a thread, and then use its result unless the request is over."""
        # What the thread holds stays charged until it is done, even if the request ends sooner.
        held, self.claim = self.claim, Claim(self.gateway.budget, self.claim.model)

        def attempt() -> T | Finding | None:
            try:
                return None if self.done else work()
            except Fault as fault:  # in the future, it would hold its frames' data in a cycle
                return fault.finding

        def resume(future: asyncio.Future[T | Finding | None]) -> None:
            if self.done:
                held.release()
                return
            self.claim = held
            try:
                if isinstance(result := future.result(), Finding):
                    self.fail(result)
                elif result is not None:
                    use(result)
            except Exception as error:
                self.fail(error)

        asyncio.get_running_loop().run_in_executor(None, attempt).add_done_callback(resume)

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
        self.claim.release()
        self.gateway.exchanges.discard(self)
        self.gateway.recorder.end(self.record, status, error)

    def _on_response(self, call: Call, response: Response) -> None:
        if self.done:
            return
        if response.error is not None:
            self.write_error(response.error, final=response.final)
            return
        try:
            outputs = response.outputs
            if self.wishes and outputs:
                outputs = self._as_wished(outputs)
            self.write_response(outputs, response)
        except Exception as error:
            self.fail(error)

    def _as_wished(self, outputs: list[Tensor]) -> list[Tensor]:
        """In the model's order, as in Triton, and not in the request's."""
        wished = []
        for tensor in outputs:
            if (wish := self.wishes.get(tensor.name)) is not None:
                if wish.window is not None:
                    wish.window.write(tensor.data)
                wished.append(
                    classify(self.model, tensor, wish.classes) if wish.classes else tensor
                )
        return wished
