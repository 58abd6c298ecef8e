"""The load generator's clients. They share the CPU with the server, so they do very little.

A request is encoded once, and a response is read only as far as its status. Streams go over gRPC,
and everything else over HTTP, which costs much less in Python.
"""

import asyncio
import re
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

import grpc
from msgspec.structs import replace
from tritonclient.grpc import service_pb2

from clearspan_engines.protocol.frames import SEQUENCE_END, Options

from .. import kserve
from ..replay.over_http import encode_request, read_failure
from ..replay.traffic import Case
from ..storage.captures import CapturedCall

_STREAM_METHOD = "/inference.GRPCInferenceService/ModelStreamInfer"
_CONTENT_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_READ_BUFFER_BYTES = 1 << 22


class LoadRequest:
    """A captured call, ready to be sent many times."""

    def __init__(self, call: CapturedCall, version: str) -> None:
        self.call, self._version = call, version
        self._encoded = self._encode(call.options)

    def encoded(self, options: Options) -> bytes:
        return self._encoded if options is self.call.options else self._encode(options)

    def _encode(self, options: Options) -> bytes:
        call, version = self.call, self._version
        if call.decoupled:
            request = kserve.infer_request(call.model, version, call.inputs, call.outputs, options)
            return bytes(request.SerializeToString())
        body, headers = encode_request(call.inputs, call.outputs, options, binary=True)
        path = quote(f"/v2/models/{call.model}{version and f'/versions/{version}'}/infer")
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{lines}\r\n".encode() + body


LoadCase = list[LoadRequest]


def prepare_cases(cases: list[Case], version: str) -> list[LoadCase]:
    return [[LoadRequest(request.call, version) for request in case] for case in cases]


def options_for(request: LoadRequest, sequence_number: int, *, is_last: bool) -> Options:
    """Give a sequence an ID of its own, and end it, since an open one would hold its slot."""
    options = request.call.options
    if not options.sequence_id:
        return options
    flags = options.flags | (SEQUENCE_END if is_last else 0)
    return replace(options, sequence_id=type(options.sequence_id)(sequence_number), flags=flags)


class LoadClient:
    """One caller, with one request open at a time."""

    def __init__(self, http_address: str, channel: "grpc.aio.Channel | None") -> None:
        self._host, _, self._port = http_address.rpartition(":")
        self._connection: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        parse = service_pb2.ModelStreamInferResponse.FromString
        self._open_stream: Any = channel and channel.stream_stream(_STREAM_METHOD, None, parse)

    async def send(self, request: LoadRequest, options: Options) -> str:
        """Wait for the whole answer, and return its error, or "" if it has none."""
        try:
            if request.call.decoupled:
                return await self._stream(request.encoded(options), request.call)
            return await self._post(request.encoded(options))
        except (OSError, EOFError) as error:
            self.close()
            return f"the connection was lost ({error})"
        except grpc.aio.AioRpcError as error:
            return error.details() or error.code().name

    def close(self) -> None:
        """Hang up, which also cancels the request that is open."""
        if self._connection is not None:
            self._connection[1].transport.abort()
            self._connection = None

    async def _post(self, data: bytes) -> str:
        if self._connection is None:
            self._connection = await asyncio.open_connection(
                self._host, self._port, limit=_READ_BUFFER_BYTES
            )
        reader, writer = self._connection
        writer.write(data)
        head = await reader.readuntil(b"\r\n\r\n")
        length = _CONTENT_LENGTH.search(head)
        body = await reader.readexactly(int(length[1]) if length else 0)
        if (status := int(head.split(maxsplit=2)[1])) == HTTPStatus.OK:
            return ""
        self.close()  # The server may hang up after a refusal.
        return read_failure(status, body)[0]

    async def _stream(self, data: bytes, call: CapturedCall) -> str:
        messages: Iterator[bytes] = iter([data])
        rpc, count = self._open_stream(messages), 0
        try:
            async for message in rpc:
                if message.error_message:
                    return str(message.error_message)
                count += 1
                # A stream that its client left may be one that never ends by itself.
                if call.cancelled and count >= call.answers.count:
                    break
        finally:
            rpc.cancel()
        return ""
