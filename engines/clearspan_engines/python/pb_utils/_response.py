"""InferenceResponse, and the sender through which a model streams them."""

import json
import sys
from collections.abc import Iterable
from time import monotonic_ns
from typing import Any

from ...sdk import (
    CallHolder,
    Finding,
    Parameters,
    SendRefused,
    WorkerCall,
    current_batch,
    name_list,
)
from . import _state
from ._errors import TritonError, TritonModelException, finding_from_error
from ._tensor import Tensor, check_tensors
from ._typing import MaybeNone

TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1


class SenderClosed(TritonModelException, SendRefused):
    """Raised by `send` when the request has failed, or has had its last response."""


class InferenceResponse:
    """Output tensors or an error, from this model or from one that it called."""

    __slots__ = ("_error", "_parameters", "_tensors")

    def __init__(
        self,
        output_tensors: Iterable[Tensor] | None = (),
        error: TritonError | None = None,
        parameters: Any = None,
    ) -> None:
        self._tensors = check_tensors(output_tensors or (), "output_tensors")
        self._error = error
        if error is not None and not isinstance(error, TritonError):
            self._error = TritonError(error)
        self._parameters = None if parameters is None else check_parameters(parameters)

    def output_tensors(self) -> list[Tensor]:
        return self._tensors.copy()

    def has_error(self) -> bool:
        return self.error() is not None

    def error(self) -> TritonError | MaybeNone:
        return self._error

    def parameters(self) -> str:
        return json.dumps(self._parameters) if self._parameters else ""

    def _finding(self) -> Finding | None:
        error = self.error()
        return None if error is None else finding_from_error(error)


class InferenceResponseSender(CallHolder):
    """Sends the responses of one request. If it is dropped before FINAL, the request fails."""

    __slots__ = ("__weakref__", "_call", "_worker")

    def __init__(self, call: WorkerCall) -> None:
        self._call = call
        self._worker = _state.worker  # Any thread may send, even one of another embedded worker.

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        caller = sys._getframe(1)
        place = (caller.f_code.co_filename, caller.f_lineno)
        final = bool(flags & TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        send = self._worker.responder.send
        try:
            if isinstance(response, InferenceResponse):
                error = response._finding()
                send(self._call, response._tensors, error, response._parameters, final, place)
            elif response is None and final:
                send(self._call, None, None, None, final, place)
            else:
                raise TritonModelException(
                    "`send` takes an InferenceResponse, the FINAL flag or both, but got "
                    f"{type(response).__name__} and flags={flags}"
                )
        except SendRefused as refusal:
            raise SenderClosed(str(refusal)) from None

    def is_cancelled(self) -> bool:
        return self._call.cancelled

    def mark_queued(self) -> None:
        """Say that the request now waits in the model's own queue. Triton has no such method."""
        if not self._worker.state.signature.decoupled:
            raise TritonModelException(
                "only a decoupled model can call `mark_queued`; add "
                "`model_transaction_policy { decoupled: true }` to its config.pbtxt"
            )
        self._worker.responder.mark_enqueued(self._call, monotonic_ns())

    def mark_started(self) -> None:
        """Say that the wait which `mark_queued` began is over. Triton has no such method."""
        self._worker.responder.mark_dequeued(self._call, monotonic_ns())

    def held_call(self) -> WorkerCall:
        return self._call


def get_output_tensor_by_name(
    inference_response: InferenceResponse, name: str
) -> Tensor | MaybeNone:
    for tensor in inference_response.output_tensors():
        if tensor.label == name:
            return tensor
    if (batch := current_batch.get()) and inference_response._error is None:
        names = name_list(tensor.label for tensor in inference_response._tensors)
        batch.none_reason = f"the response has no output `{name}`; it has {names}"
    return None


def check_parameters(parameters: Any) -> Parameters:
    """Return parameters, given as a dict or as JSON, once it is sure that a frame can hold them."""
    checked = dict(json.loads(parameters or "{}") if isinstance(parameters, str) else parameters)
    for key, value in checked.items():
        fits = not isinstance(value, int) or -(2**63) <= value < 2**63
        if type(key) is not str or type(value) not in (bool, int, float, str) or not fits:
            raise TritonModelException(
                f"parameter {key!r} must have a str key, and a bool, int64, float or str value"
            )
    # This raises if any text is not valid Unicode.
    json.dumps(checked, ensure_ascii=False).encode()
    return checked
