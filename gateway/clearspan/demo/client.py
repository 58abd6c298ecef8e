"""Talks to the demo's server over HTTP and gRPC, as any client would."""

import asyncio
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from copy import copy
from dataclasses import dataclass, field
from http.client import HTTPConnection
from typing import Any

import grpc
from tritonclient.grpc import InferResult, service_pb2, service_pb2_grpc

from ..kserve import CHANNEL_OPTIONS
from ..tracing.schema import Document
from .deploys import RankerDeploys

HOST = "127.0.0.1"
CLIENT_HEADER = "x-client"
_TIMEOUT_SECS = 60
# These models take batches, so their inputs have a first dimension for that.
_BATCHING_MODELS = ("embedder",)

# Every input of the demo's models is one string.
Texts = Mapping[str, str]


@dataclass
class DemoResult:
    """Everything that came back for one request."""

    protocol: str
    span_id: str = ""
    values: list[Any] = field(default_factory=list)  # This has the first value of each response.
    errors: list[str] = field(default_factory=list)
    ended: bool = False


class DemoClient:
    """Sends text to the demo's models, and reads the debug API."""

    def __init__(self, http_port: int, grpc_port: int, token: str, deploys: RankerDeploys) -> None:
        self.deploys = deploys
        self.sent: Counter[str] = Counter()  # This counts the requests to each model.
        self._headers = {CLIENT_HEADER: "tour"}
        self._http_port = http_port
        self._token = token
        self._channel = grpc.aio.insecure_channel(f"{HOST}:{grpc_port}", CHANNEL_OPTIONS)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)

    def named(self, name: str) -> "DemoClient":
        """Return a client that shares this one's channel and counts, under another name."""
        other = copy(self)
        other._headers = {CLIENT_HEADER: name}
        return other

    async def close(self) -> None:
        await self._channel.close()

    async def http(self, model: str, **texts: str) -> DemoResult:
        self.sent[model] += 1
        inputs = [
            {"name": name, "datatype": "BYTES", "shape": _shape(model), "data": [text]}
            for name, text in texts.items()
        ]
        span_id, reply = await self._fetch(f"/v2/models/{model}/infer", {"inputs": inputs})
        if "error" in reply:
            return DemoResult("HTTP", span_id, errors=[reply["error"]], ended=True)
        return DemoResult("HTTP", span_id, [reply["outputs"][0]["data"][0]], ended=True)

    async def grpc(self, model: str, **texts: str) -> DemoResult:
        self.sent[model] += 1
        call = self._stub.ModelInfer(_grpc_request(model, texts), **self._call_options())
        result = DemoResult("gRPC", ended=True)
        try:
            result.values += _first_value(await call)
        except grpc.aio.AioRpcError as error:
            result.errors.append(str(error.details()))
        result.span_id = (await call.trailing_metadata()).get("x-span-id", "")
        return result

    async def stream(self, model: str, requests: Sequence[Texts]) -> list[DemoResult]:
        """Send all the requests down one gRPC stream, and read it to its end."""
        self.sent[model] += len(requests)
        messages = [_grpc_request(model, texts) for texts in requests]
        for index, message in enumerate(messages):
            message.id = f"{model}-{index}"
            message.parameters["triton_enable_empty_final_response"].bool_param = True
        results = {message.id: DemoResult("gRPC") for message in messages}
        async for reply in self._stub.ModelStreamInfer(iter(messages), **self._call_options()):
            response = reply.infer_response
            result = results[response.id]
            result.span_id = result.span_id or response.parameters["span_id"].string_param
            result.ended = response.parameters["triton_final_response"].bool_param
            result.values += _first_value(response)
            if reply.error_message:
                result.errors.append(reply.error_message)
        return list(results.values())

    async def debug(self, path: str) -> Document:
        """Get the document at /debug/PATH. Raises LookupError if the server refuses."""
        _, document = await self._fetch(f"/debug/{path}", None)
        if "error" in document:
            raise LookupError(document["error"])
        return document

    def _call_options(self) -> dict[str, Any]:
        return {"timeout": _TIMEOUT_SECS, "metadata": tuple(self._headers.items())}

    async def _fetch(self, path: str, body: Document | None) -> tuple[str, Document]:
        def exchange() -> tuple[str, Document]:
            with closing(HTTPConnection(HOST, self._http_port, _TIMEOUT_SECS)) as connection:
                if body is None:
                    headers = {"Authorization": f"Bearer {self._token}"}
                    connection.request("GET", path, headers=headers)
                else:
                    connection.request("POST", path, json.dumps(body), self._headers)
                response = connection.getresponse()
                return response.getheader("x-span-id", ""), json.load(response)

        # The server that must answer runs on this event loop.
        return await asyncio.to_thread(exchange)


def _shape(model: str) -> list[int]:
    return [1, 1] if model in _BATCHING_MODELS else [1]


def _grpc_request(model: str, texts: Texts) -> Any:
    request = service_pb2.ModelInferRequest(model_name=model)
    for name, text in texts.items():
        tensor = request.inputs.add(name=name, datatype="BYTES", shape=_shape(model))
        tensor.contents.bytes_contents.append(text.encode())
    return request


def _first_value(response: Any) -> Iterator[Any]:
    """Yield a response's first value, or nothing for an error or a bare FINAL flag."""
    for output in response.outputs[:1]:
        value = InferResult(response).as_numpy(output.name).flat[0]
        yield value.decode() if isinstance(value, bytes) else value
