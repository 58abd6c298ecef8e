"""Sends calls over KServe's gRPC protocol. Only a call that streams needs Triton's extension."""

import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.json_format import MessageToDict
from tritonclient.grpc import service_pb2, service_pb2_grpc

from .. import kserve
from .errors import ReplayError
from .outgoing import OutgoingCall, needs_key

_CONNECT_SECS = 5
_REFUSALS = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)


def send_over_grpc(
    url: str, calls: Sequence[OutgoingCall], api_key: str, timeout_secs: float
) -> None:
    with _connected(url) as stub:
        rpcs = [_begin(stub, call, api_key, timeout_secs) for call in calls]
        for call, rpc in zip(calls, rpcs, strict=True):
            try:
                _read(call, rpc)
            except grpc.RpcError:
                if rpc.code() in _REFUSALS:
                    raise needs_key() from None
                if rpc.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                    call.give_up(timeout_secs)
                else:
                    call.error = rpc.details() or rpc.code().name
            except ValueError as error:
                raise ReplayError(f"The answer of {url} is malformed: {error}.") from None


def model_metadata(url: str, model: str, api_key: str) -> dict[str, Any] | None:
    """Get a model's metadata as HTTP gives it, or None if it is not served. Raises ReplayError."""
    metadata = [("authorization", f"Bearer {api_key}")] if api_key else []
    with _connected(url) as stub:
        request = service_pb2.ModelMetadataRequest(name=model)
        rpc = stub.ModelMetadata.future(request, metadata=metadata, timeout=_CONNECT_SECS)
        if rpc.code() in _REFUSALS:
            raise needs_key()
        return MessageToDict(rpc.result()) if rpc.code() == grpc.StatusCode.OK else None


@contextmanager
def _connected(url: str) -> Iterator[Any]:
    address = url.partition("://")[2] or url
    channel = (
        grpc.secure_channel(address, _trusted_roots(), kserve.CHANNEL_OPTIONS)
        if url.startswith(("https://", "grpcs://"))
        else grpc.insecure_channel(address, kserve.CHANNEL_OPTIONS)
    )
    with channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        # A call's own UNAVAILABLE may be the model's, so reaching the server is checked apart.
        probe = stub.ServerLive.future(service_pb2.ServerLiveRequest(), timeout=_CONNECT_SECS)
        if probe.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
            raise GrpcUnreachableError(url)
        yield stub


class GrpcUnreachableError(ReplayError):
    """Nothing answers gRPC at an address."""

    def __init__(self, url: str) -> None:
        super().__init__(f"No server answers gRPC at {url}.")


def _begin(stub: Any, call: OutgoingCall, api_key: str, timeout_secs: float) -> Any:
    request = kserve.infer_request(
        call.model, call.version, call.inputs, call.outputs, call.options
    )
    metadata = [*call.headers(api_key).items(), (kserve.ONE_TRACE, "true")]
    if call.streams:
        return stub.ModelStreamInfer(iter([request]), metadata=metadata, timeout=timeout_secs)
    return stub.ModelInfer.future(request, metadata=metadata, timeout=timeout_secs)


def _read(call: OutgoingCall, rpc: Any) -> None:
    if not call.streams:
        if outputs := kserve.read_outputs(rpc.result()):
            call.on_response(outputs)
        return
    count = 0
    for message in rpc:
        call.error = message.error_message or call.error
        if message.infer_response.outputs:
            call.on_response(kserve.read_outputs(message.infer_response))
            count += 1
            if count == call.max_responses:
                rpc.cancel()
                return


def _trusted_roots() -> grpc.ChannelCredentials:
    """Trust the same roots for gRPC as for HTTP, so that SSL_CERT_FILE serves both."""
    file = ssl.get_default_verify_paths().cafile
    return grpc.ssl_channel_credentials(Path(file).read_bytes() if file else None)
