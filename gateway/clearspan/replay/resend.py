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

from clearspan_engines.contract.frames import Options
from clearspan_engines.contract.tensors import Tensor

from .. import kserve

_HEADER_LENGTH = "Inference-Header-Content-Length"
_CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
]


class ReplayError(Exception):
    """The message is a sentence for the user."""


@dataclass
class Errand:
    model: str
    version: str
    inputs: list[Tensor]
    outputs: tuple[str, ...]
    options: Options
    streams: bool
    on_response: Callable[[list[Tensor]], None]
    # Chosen here, so that its trace can be found even if no answer comes.
    trace_id: str = field(default_factory=lambda: secrets.token_hex(16))
    error: str = ""


@dataclass(frozen=True)
class Sender:
    url: str
    grpc_url: Callable[[], str]
    api_key: str
    timeout_secs: float

    def send(self, errands: Sequence[Errand]) -> None:
        """They arrive in order, and close enough together to share a batch."""
        (self._over_grpc if any(each.streams for each in errands) else self._over_http)(errands)

    def _headers(self, errand: Errand) -> dict[str, str]:
        key = {"authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        return key | {"traceparent": f"00-{errand.trace_id}-{secrets.token_hex(8)}-00"}

    def _over_http(self, errands: Sequence[Errand]) -> None:
        try:
            with ExitStack() as stack:
                begun = [self._begin(errand, stack) for errand in errands]
                for connection, last_byte in begun:
                    connection.send(last_byte)
                for errand, (connection, _) in zip(errands, begun, strict=True):
                    self._read(errand, connection)
        except (OSError, http.client.HTTPException) as error:
            raise ReplayError(f"The request to {self.url} failed: {error}.") from None

    def _begin(self, errand: Errand, stack: ExitStack) -> tuple[http.client.HTTPConnection, bytes]:
        """Sends all but the last byte, so that several requests can become whole at once."""
        parts = urlsplit(self.url)
        is_tls = parts.scheme == "https"
        kind = http.client.HTTPSConnection if is_tls else http.client.HTTPConnection
        connection = stack.enter_context(closing(kind(parts.netloc, timeout=self.timeout_secs)))
        head = _request_head(errand)
        body = b"".join([head, *(tensor.data for tensor in errand.inputs)])
        lengths = {_HEADER_LENGTH: str(len(head)), "Content-Length": str(len(body))}
        version = f"/versions/{errand.version}" if errand.version else ""
        path = quote(f"{parts.path}/v2/models/{errand.model}{version}/infer")
        connection.request("POST", path, memoryview(body)[:-1], self._headers(errand) | lengths)
        return connection, body[-1:]

    def _read(self, errand: Errand, connection: http.client.HTTPConnection) -> None:
        try:
            response = connection.getresponse()
            body = response.read()
        except TimeoutError:
            errand.error = f"no answer within {self.timeout_secs:g} s"
            return
        offset = int(response.headers.get(_HEADER_LENGTH, len(body)))
        try:
            head = json.loads(body[:offset])
        except ValueError:
            raise ReplayError(f"{self.url} answered with status {response.status}.") from None
        if response.status in (http.client.UNAUTHORIZED, http.client.FORBIDDEN):
            raise _needs_key()
        errand.error = head.get("error", "")
        outputs = []
        for entry in head.get("outputs", ()):
            start, offset = offset, offset + entry["parameters"]["binary_data_size"]
            shape = tuple(entry["shape"])
            outputs.append(Tensor(entry["name"], entry["datatype"], shape, body[start:offset]))
        if outputs:
            errand.on_response(outputs)

    def _over_grpc(self, errands: Sequence[Errand]) -> None:
        url = self.grpc_url()
        address = url.partition("://")[2] or url
        channel = (
            grpc.secure_channel(address, _trusted_roots(), _CHANNEL_OPTIONS)
            if url.startswith("https://")
            else grpc.insecure_channel(address, _CHANNEL_OPTIONS)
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
            calls = [self._open_stream(stub, errand) for errand in errands]
            for errand, call in zip(errands, calls, strict=True):
                _read_stream(errand, call)

    def _open_stream(self, stub: Any, errand: Errand) -> Any:
        request = kserve.infer_request(
            errand.model, errand.version, errand.inputs, errand.outputs, errand.options
        )
        metadata = [*self._headers(errand).items(), (kserve.ONE_TRACE, "true")]
        return stub.ModelStreamInfer(iter([request]), metadata=metadata, timeout=self.timeout_secs)


def _request_head(errand: Errand) -> bytes:
    head = {
        "id": errand.options.id,
        "parameters": kserve.wire_parameters(errand.options) | {"binary_data_output": True},
        "inputs": [
            {
                "name": tensor.name,
                "datatype": tensor.datatype,
                "shape": tensor.shape,
                "parameters": {"binary_data_size": len(tensor.data)},
            }
            for tensor in errand.inputs
        ],
        "outputs": [{"name": name} for name in errand.outputs],
    }
    return json.dumps(head).encode()


def _read_stream(errand: Errand, call: Any) -> None:
    try:
        for message in call:
            errand.error = message.error_message or errand.error
            if message.infer_response.outputs:
                errand.on_response(kserve.read_outputs(message.infer_response))
    except grpc.RpcError:
        if call.code() in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED):
            raise _needs_key() from None
        errand.error = call.details()


def _trusted_roots() -> grpc.ChannelCredentials:
    """The same as for HTTP, so that SSL_CERT_FILE serves both."""
    file = ssl.get_default_verify_paths().cafile
    return grpc.ssl_channel_credentials(Path(file).read_bytes() if file else None)


def _needs_key() -> ReplayError:
    return ReplayError("The server refuses this inference. Give --api-key, or CLEARSPAN_API_KEY.")
