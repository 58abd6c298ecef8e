"""Sends captured calls to a server: over HTTP as binary tensors, or over gRPC if they stream."""

import http.client
import json
import secrets
import ssl
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import grpc
from tritonclient.grpc import service_pb2_grpc

from clearspan_engines.protocol.frames import Options
from clearspan_engines.protocol.tensors import Tensor

from .. import kserve

_HEADER_LENGTH = "Inference-Header-Content-Length"


class ReplayError(Exception):
    """A replay cannot go on. The message is a sentence for the user."""


@dataclass
class OutgoingCall:
    """One request to send. Responses go to `on_response`, and a failure is left in `error`."""

    model: str
    version: str
    inputs: list[Tensor]
    outputs: tuple[str, ...]
    options: Options
    streams: bool
    on_response: Callable[[list[Tensor]], None]
    # The client chooses the trace ID, so that the trace can be found even if no response comes.
    trace_id: str = field(default_factory=lambda: secrets.token_hex(16))
    error: str = ""


@dataclass(frozen=True)
class ReplaySender:
    """A blocking client of one server. `grpc_url` is called only if a call streams."""

    url: str
    grpc_url: Callable[[], str]
    api_key: str
    timeout_secs: float

    def send(self, calls: Sequence[OutgoingCall]) -> None:
        """Send calls in order, close enough together to share a batch, and wait for them all."""
        (self._over_grpc if any(each.streams for each in calls) else self._over_http)(calls)

    def _headers(self, call: OutgoingCall) -> dict[str, str]:
        key = {"authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        return key | {"traceparent": f"00-{call.trace_id}-{secrets.token_hex(8)}-00"}

    def _over_http(self, calls: Sequence[OutgoingCall]) -> None:
        try:
            with ExitStack() as stack:
                begun = [self._begin(call, stack) for call in calls]
                for connection, last_byte in begun:
                    connection.send(last_byte)
                for call, (connection, _) in zip(calls, begun, strict=True):
                    self._read(call, connection)
        except (OSError, http.client.HTTPException) as error:
            raise ReplayError(f"The request to {self.url} failed: {error}.") from None

    def _begin(
        self, call: OutgoingCall, stack: ExitStack
    ) -> tuple[http.client.HTTPConnection, bytes]:
        """Send all but the last byte, so that several requests can be completed at once."""
        parts = urlsplit(self.url)
        is_tls = parts.scheme == "https"
        kind = http.client.HTTPSConnection if is_tls else http.client.HTTPConnection
        connection = stack.enter_context(closing(kind(parts.netloc, timeout=self.timeout_secs)))
        head = _request_head(call)
        body = b"".join([head, *(tensor.data for tensor in call.inputs)])
        lengths = {_HEADER_LENGTH: str(len(head)), "Content-Length": str(len(body))}
        version = f"/versions/{call.version}" if call.version else ""
        path = quote(f"{parts.path}/v2/models/{call.model}{version}/infer")
        connection.request("POST", path, memoryview(body)[:-1], self._headers(call) | lengths)
        return connection, body[-1:]

    def _read(self, call: OutgoingCall, connection: http.client.HTTPConnection) -> None:
        try:
            response = connection.getresponse()
            body = response.read()
        except TimeoutError:
            call.error = f"no answer within {self.timeout_secs:g} s"
            return
        offset = int(response.headers.get(_HEADER_LENGTH, len(body)))
        try:
            head = json.loads(body[:offset])
        except ValueError:
            raise ReplayError(f"{self.url} answered with status {response.status}.") from None
        if response.status in (http.client.UNAUTHORIZED, http.client.FORBIDDEN):
            raise _needs_key()
        call.error = head.get("error", "")
        outputs = []
        for entry in head.get("outputs", ()):
            start, offset = offset, offset + entry["parameters"]["binary_data_size"]
            shape = tuple(entry["shape"])
            outputs.append(Tensor(entry["name"], entry["datatype"], shape, body[start:offset]))
        if outputs:
            call.on_response(outputs)

    def _over_grpc(self, calls: Sequence[OutgoingCall]) -> None:
        url = self.grpc_url()
        address = url.partition("://")[2] or url
        channel = (
            grpc.secure_channel(address, _trusted_roots(), kserve.CHANNEL_OPTIONS)
            if url.startswith("https://")
            else grpc.insecure_channel(address, kserve.CHANNEL_OPTIONS)
        )
        with channel:
            try:
                grpc.channel_ready_future(channel).result(5)
            except grpc.FutureTimeoutError:
                raise ReplayError(
                    f"A stream is replayed over gRPC, but nothing answers at {url}. Give that "
                    "address with --grpc-url."
                ) from None
            stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
            rpcs = [self._open_stream(stub, call) for call in calls]
            for call, rpc in zip(calls, rpcs, strict=True):
                _read_stream(call, rpc)

    def _open_stream(self, stub: Any, call: OutgoingCall) -> Any:
        request = kserve.infer_request(
            call.model, call.version, call.inputs, call.outputs, call.options
        )
        metadata = [*self._headers(call).items(), (kserve.ONE_TRACE, "true")]
        return stub.ModelStreamInfer(iter([request]), metadata=metadata, timeout=self.timeout_secs)


def _request_head(call: OutgoingCall) -> bytes:
    head = {
        "id": call.options.id,
        "parameters": kserve.wire_parameters(call.options) | {"binary_data_output": True},
        "inputs": [
            {
                "name": tensor.name,
                "datatype": tensor.datatype,
                "shape": tensor.shape,
                "parameters": {"binary_data_size": len(tensor.data)},
            }
            for tensor in call.inputs
        ],
        "outputs": [{"name": name} for name in call.outputs],
    }
    return json.dumps(head).encode()


def _read_stream(call: OutgoingCall, rpc: Any) -> None:
    try:
        for message in rpc:
            call.error = message.error_message or call.error
            if message.infer_response.outputs:
                call.on_response(kserve.read_outputs(message.infer_response))
    except grpc.RpcError:
        if rpc.code() in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED):
            raise _needs_key() from None
        call.error = rpc.details()


def _trusted_roots() -> grpc.ChannelCredentials:
    """Trust the same roots for gRPC as for HTTP, so that SSL_CERT_FILE serves both."""
    file = ssl.get_default_verify_paths().cafile
    return grpc.ssl_channel_credentials(Path(file).read_bytes() if file else None)


def _needs_key() -> ReplayError:
    return ReplayError("The server refuses this inference. Give --api-key, or CLEARSPAN_API_KEY.")
