"""TritonError and TritonModelException."""

from enum import IntEnum
from typing import Any

from msgspec.structs import replace

from ...sdk import Finding, QueryToGateway, clip
from ...sdk.codes import MODEL_ERROR
from . import _state

_MAX_VERBATIM_CHARS = 1 << 20


class TritonModelException(Exception):
    """Raised when a model misuses `pb_utils`. Models also raise it themselves."""

    def message(self) -> str:
        return str(self)


class ErrorCode(IntEnum):
    """Triton's error codes, which models reach as attributes of TritonError."""

    UNKNOWN = 0
    INTERNAL = 1
    NOT_FOUND = 2
    INVALID_ARG = 3
    UNAVAILABLE = 4
    UNSUPPORTED = 5
    ALREADY_EXISTS = 6
    CANCELLED = 7


class TritonError:
    """The error of a response. It remembers the model's line that made it."""

    UNKNOWN = ErrorCode.UNKNOWN
    INTERNAL = ErrorCode.INTERNAL
    NOT_FOUND = ErrorCode.NOT_FOUND
    INVALID_ARG = ErrorCode.INVALID_ARG
    UNAVAILABLE = ErrorCode.UNAVAILABLE
    UNSUPPORTED = ErrorCode.UNSUPPORTED
    ALREADY_EXISTS = ErrorCode.ALREADY_EXISTS
    CANCELLED = ErrorCode.CANCELLED

    def __init__(self, message: object, code: ErrorCode = ErrorCode.INTERNAL) -> None:
        self._message = message.decode(errors="replace") if type(message) is bytes else str(message)
        self._code = ErrorCode(code)
        self._made_at = _state.worker.reporter.places.caller()
        self._finding: Finding | None = None

    def message(self) -> str:
        return self._message

    def code(self) -> ErrorCode:
        return self._code

    def __str__(self) -> str:
        return self._message


def error_from_finding(finding: Finding) -> TritonError:
    """Wrap a called model's error. If the caller passes it on, the callee keeps the blame."""
    code = ErrorCode.__members__.get(finding.status, ErrorCode.INTERNAL)
    is_plain = _state.worker.reporter.limits.error_text == "plain"
    error = TritonError((is_plain and finding.verbatim) or finding.message, code)
    error._finding = finding
    return error


def finding_from_error(error: TritonError) -> Finding:
    if error._finding is not None:
        return error._finding
    reporter = _state.worker.reporter
    finding = reporter.finding(
        MODEL_ERROR,
        f"model `{reporter.model}` answered with an error: {error._message}",
        "the model chose to fail; see the line that made the error for its condition",
    )
    verbatim = clip(error._message, _MAX_VERBATIM_CHARS)
    finding = replace(finding, verbatim=verbatim, status=error._code.name)
    if error._code is ErrorCode.CANCELLED:
        finding = finding.with_severity("info")
    return reporter.places.point(finding, error._made_at)


def ask_gateway(query: QueryToGateway) -> Any:
    """Return the gateway's answer, or raise its refusal as the exception that Triton raises."""
    answer = _state.worker.bls.ask(query)
    if answer.error:
        raise TritonModelException(answer.error)
    return answer.value
