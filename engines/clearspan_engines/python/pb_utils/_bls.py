"""The responses that a model gets from calling another."""

from collections.abc import Iterator

from ...sdk import BlsCall, Finding, Response, response_cost, to_array
from ...sdk.codes import BLS_ERROR_IGNORED
from . import _state
from ._errors import TritonError, TritonModelException, error_from_finding
from ._response import InferenceResponse
from ._tensor import Tensor, received_tensor, writable

_MAX_KEPT_BYTES = 16 << 20


class _FailedResponse(InferenceResponse):
    """A failed BLS response. It reports a model that drops it without checking its error."""

    __slots__ = ("_bls_call", "_cause", "_reporter", "_seen")

    def __init__(self, bls_call: BlsCall, cause: Finding) -> None:
        super().__init__(error=error_from_finding(cause))
        self._bls_call = bls_call
        self._cause = cause
        self._reporter = _state.worker.reporter  # `__del__` may run on another worker's thread.
        self._seen = cause.status == "CANCELLED"

    def error(self) -> TritonError | None:
        self._seen = True
        return self._error

    def output_tensors(self) -> list[Tensor]:
        if batch := self._bls_call.batch:
            batch.none_reason = f"the response has no tensors, because {self._cause.message}"
        return []

    def __del__(self) -> None:
        if self._seen:
            return
        reporter, future = self._reporter, self._bls_call.future
        finding = reporter.finding(
            BLS_ERROR_IGNORED,
            f"model `{reporter.model}` never checked its failed call to `{future.name}`: "
            f"{self._cause.message}",
            "a failed call does not raise: test `response.has_error()` after each one",
            cause=self._cause.code,
        )
        point = reporter.places.point
        reporter.soon(lambda: reporter.report(point(finding, future.place), future.calls))


def to_response(bls_call: BlsCall, frame: Response) -> InferenceResponse:
    if frame.error is not None:
        return _FailedResponse(bls_call, frame.error)
    tensors = [
        received_tensor(tensor.name, tensor.datatype, writable(to_array(tensor)))
        for tensor in frame.outputs or ()
    ]
    return InferenceResponse(tensors, parameters=frame.parameters)


class ResponseIterator:
    """The responses of a streaming BLS call.

    As in Triton, a FINAL flag that came alone shows as a last response with no tensors, and the
    stream can be read again once it has ended. Here that works only if the stream was short.
    """

    def __init__(self, bls_call: BlsCall) -> None:
        self._bls_call = bls_call
        self._worker = _state.worker
        self._ended = False
        self._kept: list[InferenceResponse] = []
        self._cost = 0

    def __iter__(self) -> Iterator[InferenceResponse]:
        if not self._ended:
            return self
        if self._cost > _MAX_KEPT_BYTES:
            raise TritonModelException(
                f"a stream of more than {_MAX_KEPT_BYTES >> 20} MiB can be read only once; "
                "to keep its responses, put them in a list"
            )
        return iter(self._kept)

    def __next__(self) -> InferenceResponse:
        if self._ended:
            raise StopIteration
        frame = self._worker.bls.next_response(self._bls_call)
        self._ended = frame.final
        response = to_response(self._bls_call, frame)
        self._cost += response_cost(frame)
        if self._cost > _MAX_KEPT_BYTES:
            self._kept.clear()
        else:
            self._kept.append(response)
        return response

    def cancel(self) -> None:
        self._worker.bls.cancel(self._bls_call)

    def __del__(self) -> None:
        if not self._ended:
            worker, bls_call = self._worker, self._bls_call
            worker.reporter.soon(lambda: worker.bls.discard(bls_call))
