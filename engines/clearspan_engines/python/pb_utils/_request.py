"""InferenceRequest: one that the model has received, or one that it sends to another model."""

import asyncio
import json
from collections.abc import Sequence
from typing import Any, Literal, overload

from ...sdk import (
    SEQUENCE_END,
    SEQUENCE_START,
    Array,
    BlsCall,
    CallHolder,
    Options,
    WorkerCall,
    near_match,
    queries,
)
from . import _state
from ._bls import ResponseIterator, to_response
from ._errors import TritonModelException
from ._response import InferenceResponse, InferenceResponseSender, check_parameters
from ._tensor import Tensor, check_tensors, received_tensor
from ._text import as_text
from ._typing import MaybeNone

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = SEQUENCE_START
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = SEQUENCE_END
TRITONSERVER_REQUEST_RELEASE_ALL = 1
TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = 2
TRITONSERVER_MEMORY_GPU = 0
TRITONSERVER_MEMORY_CPU = 1


class PreferredMemory:
    """Triton's choice of memory for BLS outputs. It is ignored, as ours are always on the host."""

    def __init__(self, preferred_memory_type: int, preferred_device_id: int = 0) -> None:
        self.preferred_memory_type = preferred_memory_type
        self.preferred_device_id = preferred_device_id


class InferenceTrace:
    """The trace context of a request. Given to a BLS request, it says whom the call is for."""

    def __init__(self, call: WorkerCall | None = None) -> None:
        self._call = call

    def get_context(self) -> str | None:
        if self._call is None:
            return None
        traceparent = _state.worker.bls.ask(queries.GetTraceparent(call=self._call.id)).value
        return json.dumps({"traceparent": traceparent}) if traceparent else None


class InferenceRequest(CallHolder):
    """A request that `execute` received, which has a sender, or one for a BLS call."""

    __slots__ = (
        "__dict__",
        "__weakref__",
        "_inputs",
        "_model",
        "_options",
        "_outputs",
        "_sender",
        "_trace",
        "_version",
    )

    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Sequence[Tensor] = (),
        requested_output_names: Sequence[str] = (),
        model_name: str | bytes = "",
        model_version: int | str = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: InferenceTrace | None = None,
        parameters: Any = None,
    ) -> None:
        if not model_name or not isinstance(model_name, (str, bytes)):
            raise TritonModelException(f"`model_name` must name a model, but is {model_name!r}")
        if isinstance(requested_output_names, str):
            raise TritonModelException("`requested_output_names` must be a list of names")
        self._inputs = check_tensors(inputs, "inputs")
        self._outputs = tuple(as_text(name) for name in requested_output_names)
        self._model = as_text(model_name)
        self._version = "" if int(model_version) == -1 else str(int(model_version))
        self._trace = trace
        self._sender: InferenceResponseSender | None = None
        self._options = Options(
            id=as_text(request_id),
            parameters=None if parameters is None else check_parameters(parameters),
            sequence_id=as_text(correlation_id)
            if isinstance(correlation_id, (str, bytes))
            else _unsigned(correlation_id, "correlation_id"),
            flags=_unsigned(flags, "flags"),
            timeout_us=_unsigned(timeout, "timeout"),
        )

    def inputs(self) -> list[Tensor]:
        return self._inputs.copy()

    def request_id(self) -> str:
        return self._options.id

    def correlation_id(self) -> int | str:
        return self._options.sequence_id

    def flags(self) -> int:
        return self._options.flags

    def set_flags(self, flags: int) -> None:
        self._options.flags = _unsigned(flags, "flags")

    def timeout(self) -> int:
        return self._options.timeout_us

    def parameters(self) -> str:
        return json.dumps(self._options.parameters or {})

    def requested_output_names(self) -> set[str]:
        if self._outputs or self._sender is None:
            return set(self._outputs)
        return set(_state.worker.state.signature.outputs)

    def trace(self) -> InferenceTrace:
        if self._sender is None:
            return self._trace or InferenceTrace()
        return InferenceTrace(self._sender._call)

    def is_cancelled(self) -> bool:
        return self._sender is not None and self._sender._call.cancelled

    def get_response_sender(self) -> InferenceResponseSender:
        sender = self._received()
        worker = _state.worker
        worker.failures.watch_sender(sender._call, sender, worker.reporter.places.caller())
        return sender

    def set_release_flags(self, flags: int) -> None:
        sender = self._received()
        call = sender._call
        call.rescheduled = bool(flags & TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
        call.kept_sender = sender if call.rescheduled else None

    @overload
    def exec(self, decoupled: Literal[False] = False) -> InferenceResponse: ...

    @overload
    def exec(self, decoupled: Literal[True]) -> ResponseIterator: ...

    @overload
    def exec(self, decoupled: bool) -> InferenceResponse | ResponseIterator: ...

    def exec(self, decoupled: bool = False) -> InferenceResponse | ResponseIterator:
        bls_call = self._invoke(decoupled, blocking=True)
        bls_call.answered.result()
        return _result(bls_call, decoupled)

    @overload
    async def async_exec(self, decoupled: Literal[False] = False) -> InferenceResponse: ...

    @overload
    async def async_exec(self, decoupled: Literal[True]) -> ResponseIterator: ...

    @overload
    async def async_exec(self, decoupled: bool) -> InferenceResponse | ResponseIterator: ...

    async def async_exec(self, decoupled: bool = False) -> InferenceResponse | ResponseIterator:
        bls_call = self._invoke(decoupled, blocking=False)
        try:
            await asyncio.wrap_future(bls_call.answered)
        except asyncio.CancelledError:
            _state.worker.bls.cancel(bls_call)
            raise
        return _result(bls_call, decoupled)

    def held_call(self) -> WorkerCall | None:
        # Once the model has taken the sender, whoever holds that is the one to answer.
        call = self._sender._call if self._sender else None
        return call if call and not (call.sender and call.sender.place) else None

    def _received(self) -> InferenceResponseSender:
        if self._sender is None:
            raise TritonModelException("only a request that `execute` received can be answered")
        return self._sender

    def _invoke(self, streaming: bool, *, blocking: bool) -> BlsCall:
        if self._sender is not None:
            raise TritonModelException("to call a model, make a new InferenceRequest for it")
        return _state.worker.bls.invoke(
            self._model,
            self._version,
            self._inputs,
            self._outputs,
            self._options,
            streaming=bool(streaming),
            blocking=blocking,
            parent=self._trace._call if self._trace else None,
        )


def received_request(call: WorkerCall, arrays: dict[str, Array]) -> InferenceRequest:
    """Wrap a call for `execute`, without the checks that a model's own requests need."""
    request = InferenceRequest.__new__(InferenceRequest)
    request._inputs = inputs = []
    for tensor in call.inputs:
        inputs.append(received_tensor(tensor.name, tensor.datatype, arrays[tensor.name]))
    request._outputs = call.requested_outputs
    request._options = call.options
    request._sender = call.kept_sender or InferenceResponseSender(call)
    call.kept_sender = None
    return request


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | MaybeNone:
    for tensor in inference_request._inputs:
        if tensor.label == name:
            return tensor
    if sender := inference_request._sender:
        sender._call.batch.none_reason = _why_absent(name)
    return None


def _why_absent(name: str) -> str:
    declared = _state.worker.state.signature.inputs
    if name in declared:
        return f"the request left out the optional input `{name}`, so looking it up gave None"
    meant = near_match(str(name), declared)
    return f"the config has no input `{name}`" + (f", but has `{meant}`" if meant else "")


def _result(bls_call: BlsCall, streaming: bool) -> InferenceResponse | ResponseIterator:
    if streaming:
        return ResponseIterator(bls_call)
    return to_response(bls_call, _state.worker.bls.next_response(bls_call))


def _unsigned(value: Any, argument: str) -> int:
    if not 0 <= int(value) < 2**64:
        raise TritonModelException(f"`{argument}` must fit an unsigned 64-bit integer: {value}")
    return int(value)
