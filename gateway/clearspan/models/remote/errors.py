"""Turns a failed gRPC call to a remote server into a finding, and says if it may be retried."""

from typing import Any, NamedTuple

import grpc
from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2
from msgspec.structs import replace

from clearspan_engines.findings.catalogue import CATALOGUE
from clearspan_engines.findings.catalogue.lifecycles import MODEL_ERROR
from clearspan_engines.findings.catalogue.remotes import REMOTE_ERROR, REMOTE_LOST
from clearspan_engines.findings.finding import Finding, Status

from ...transport.grpc.hints import without_hint
from ...workers.retry_after import RETRY_AFTER_KEY, with_retry_after
from .endpoints import describe_failure

# Other codes become INTERNAL. A refused key, for example, is not the fault of our client.
_STATUS: dict[grpc.StatusCode, Status] = {
    grpc.StatusCode.UNKNOWN: "UNKNOWN",
    grpc.StatusCode.NOT_FOUND: "NOT_FOUND",
    grpc.StatusCode.INVALID_ARGUMENT: "INVALID_ARG",
    grpc.StatusCode.UNAVAILABLE: "UNAVAILABLE",
    grpc.StatusCode.UNIMPLEMENTED: "UNSUPPORTED",
    grpc.StatusCode.ALREADY_EXISTS: "ALREADY_EXISTS",
    grpc.StatusCode.CANCELLED: "CANCELLED",
    grpc.StatusCode.DEADLINE_EXCEEDED: "CANCELLED",
    grpc.StatusCode.RESOURCE_EXHAUSTED: "TOO_LARGE",
}
_REFUSALS = ("queue_full", "queue_timeout", "overloaded", "unknown_model")
_NO_CONNECTION = "failed to connect to all addresses"
_BROKEN_CONNECTION = ("socket", "connection", "stream removed", "goaway", "recvmsg", "sendmsg")


class RemoteFailure(NamedTuple):
    """What a failed call means. One that `never_started` is safe to send to another endpoint."""

    finding: Finding
    never_started: bool = False
    unreachable: str = ""  # This says why the endpoint seems to be down, if it does.


def read_failure(
    error: grpc.aio.AioRpcError, model: str, remote_model: str, **context: Any
) -> RemoteFailure:
    """Interpret a gRPC error. `context` goes into the finding, and must name the `endpoint`."""
    details, at = error.details() or "", context["endpoint"]
    context |= {"model": model, "remote_model": remote_model}
    if (info := _error_info(error)) is not None:
        theirs = dict(info.metadata)
        is_about_it = theirs.get("model", remote_model) == remote_model
        refused = info.reason in _REFUSALS and is_about_it and "call_path" not in theirs
        return RemoteFailure(_remote_finding(error, info.reason, theirs, context), refused)
    is_broken = any(word in details.lower() for word in (_NO_CONNECTION, *_BROKEN_CONNECTION))
    if is_broken and error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.UNKNOWN):
        why = describe_failure(error)
        message = f"model `{model}` lost its connection to {at} during the request: {why}"
        hint = "look at that server's log; send the request again if it is safe to run twice"
        # gRPC gives this text only for a call that no connection ever carried.
        return RemoteFailure(REMOTE_LOST(message, hint, **context), _NO_CONNECTION in details, why)
    finding = REMOTE_ERROR(
        f"model `{model}` failed at {at}: {details or error.code().name}",
        "look at that server's log",
        remote_status=error.code().name,
        **context,
    )
    # Triton appends a traceback, which has that server's paths, to the text of an exception.
    verbatim = details.partition("\n\nAt:\n")[0]
    status = _STATUS.get(error.code(), "INTERNAL")
    return RemoteFailure(replace(finding, status=status, verbatim=verbatim))


def _error_info(error: grpc.aio.AioRpcError) -> Any:
    """Return the ErrorInfo that a clearspan server attaches to its errors, or None."""
    packed = (error.trailing_metadata() or grpc.aio.Metadata()).get("grpc-status-details-bin")
    info = error_details_pb2.ErrorInfo()
    try:
        details = status_pb2.Status.FromString(packed or b"").details
        is_ours = any(detail.Unpack(info) for detail in details) and info.domain == "clearspan"
    except DecodeError:
        return None
    return info if is_ours else None


def _remote_finding(
    error: grpc.aio.AioRpcError, code: str, theirs: dict[str, str], context: dict[str, Any]
) -> Finding:
    """Rebuild a remote clearspan's finding, with its code, its place and its hint."""
    details = error.details() or ""
    cause = details.rpartition(" (clearspan why ")[0] or details
    is_plain = cause == details
    cause, where = without_hint(cause, theirs.get("hint", "")), theirs.get("where", "")
    # A code that this version lacks would make a metric label of a remote's text.
    finding = CATALOGUE.get(code, REMOTE_ERROR)(
        f"{(cause or code).removesuffix(f' [{where}]')} (at {context['endpoint']})",
        theirs.get("hint", "look at that server's trace"),
        where=where,
        tensor=theirs.get("tensor"),
        parameter=theirs.get("parameter"),
        failed_model=theirs.get("model"),
        remote_span_id=theirs.get("span_id"),
        **context,
    )
    finding = replace(finding, severity="error", status=_STATUS.get(error.code(), "INTERNAL"))
    if (secs := theirs.get(RETRY_AFTER_KEY, "")).isdecimal():
        finding = with_retry_after(finding, float(secs))
    if code == MODEL_ERROR.name:
        # A remote server that runs with --error-text=plain has added nothing to the model's text.
        unwrapped = cause.removesuffix(f" [{where}]").split(" answered with an error: ", 1)[-1]
        return replace(finding, verbatim=details if is_plain else unwrapped)
    return finding
