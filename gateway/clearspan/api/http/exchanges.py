"""The inference endpoints: `infer`, `generate` and `generate_stream`."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import msgspec

from clearspan_engines.contract.findings import Fault, Finding
from clearspan_engines.contract.frames import Response
from clearspan_engines.contract.tensors import Tensor

from ...tracing.ids import parse_traceparent
from ..errors import error_document, http_status, malformed
from ..exchange import OFF_LOOP_BINARY_BYTES, Exchange
from ..gateway import Gateway
from ..inference import forwarded, read_options
from . import generate_format, infer_format
from .body import BodyBuffer, choose_coding, compress
from .connection import JSON, Body, Connection, Headers, error_headers
from .infer_format import HEADER_LENGTH, Decoded

T = TypeVar("T")

# Past this much JSON or compression, the work moves to a thread so that the loop keeps turning.
_OFF_LOOP_BYTES = 256 << 10
_BINARY = b"content-type: application/octet-stream\r\n" + HEADER_LENGTH + b": %d\r\n"
_EVENTS = b"content-type: text/event-stream; charset=utf-8\r\ncache-control: no-cache\r\n"


class Route(NamedTuple):
    exchange: type["HttpExchange"]
    template: str
    model: str
    version: str


class HttpExchange(Exchange):
    __slots__ = ("_binary_outputs", "_body", "_connection", "_headers", "_route")
    streaming = False

    def __init__(
        self, gateway: Gateway, connection: Connection, route: Route, headers: Headers
    ) -> None:
        header = headers.get(b"traceparent")
        parent = parse_traceparent(header.decode("latin-1")) if header else None
        super().__init__(
            gateway, gateway.recorder.begin("http", route.template, route.model, parent)
        )
        self._connection = connection
        self._route = route
        self._headers = headers
        self._body = BodyBuffer(gateway.settings, self.claim, headers)

    def feed(self, chunk: bytes) -> bool:
        return self._body.feed(chunk)

    def refuse(self, fault: Fault) -> None:
        self._body.refuse(fault)

    def start(self) -> None:
        headers, size = self._headers, self._body.size
        if self._body.refusal is not None:
            self.fail(self._body.refusal)
            return
        if (
            b"content-encoding" in headers
            or size > OFF_LOOP_BINARY_BYTES
            or (size > _OFF_LOOP_BYTES and len(headers.get(HEADER_LENGTH, b"999999")) > 5)
        ):
            self._off_loop(self._decode, self._submit_later)
            return
        try:
            self._submit(self._decode())
        except Exception as error:
            self.fail(error)

    def pause(self, paused: bool) -> None:
        pass

    def disconnected(self) -> None:
        self.abandon("the client closed its connection", "499")

    def end_early(self, finding: Finding) -> None:
        if self.call is None:  # it is still arriving, so it may not be this request's turn
            self._connection.abort()
        else:
            self.fail(finding)

    def write_response(self, outputs: list[Tensor] | None, response: Response) -> None:
        outputs = outputs or []
        accepted = self._headers.get(b"accept-encoding")
        coding = choose_coding(accepted) if accepted else None
        is_work = coding is not None or not self._binary_outputs
        if is_work and self.record.steps[0].response_bytes > _OFF_LOOP_BYTES // 4:
            self._off_loop(partial(self._package, outputs, response, coding), self._respond)
        else:
            self._respond(self._package(outputs, response, coding))

    def write_error(self, finding: Finding, *, final: bool) -> None:
        status = http_status(finding)
        if self.call is not None:
            self.call.cancel(finding)
        self.finish(str(status), finding)
        body = msgspec.json.encode(self._error_document(finding))
        self._connection.respond(status, error_headers(finding) + self._id_headers(), [body])

    def _error_document(self, finding: Finding) -> dict[str, Any]:
        return error_document(finding, self.record)

    def _read(self, body: bytes) -> Decoded:
        """Sets the model, and the request's id before that, so a refusal can be found by it."""
        raise NotImplementedError

    def _encode(self, outputs: list[Tensor], response: Response) -> Body:
        raise NotImplementedError

    def _decode(self) -> Decoded:
        return self._read(self._body.take(self._headers))

    def _find_model(self, request_id: str) -> None:
        route = self._route
        self.identify(route.model, request_id)
        self.model = self.gateway.repository.find(route.model, route.version)

    def _submit(self, decoded: Decoded) -> None:
        parameters = decoded.parameters
        self.wishes, self._binary_outputs = decoded.wishes, decoded.binary_outputs
        if pattern := self.gateway.settings.http_header_forward_pattern:
            headers = ((k.decode(), v.decode(errors="replace")) for k, v in self._headers.items())
            parameters |= forwarded(headers, pattern, self.gateway.access.secret_headers)
        options = read_options(self.request_id, parameters)
        self.submit(decoded.inputs, options, streaming=self.streaming)

    def _respond(self, encoded: tuple[bytes, Body]) -> None:
        self.finish("200")
        self._connection.respond(200, encoded[0] + self._id_headers(), encoded[1])

    def _package(
        self, outputs: list[Tensor], response: Response, coding: bytes | None
    ) -> tuple[bytes, Body]:
        body = self._encode(outputs, response)
        headers = JSON if len(body) == 1 else _BINARY % len(body[0])
        if coding is None:
            return headers, body
        return b"%bcontent-encoding: %b\r\n" % (headers, coding), [compress(body, coding)]

    def _submit_later(self, decoded: Decoded) -> None:
        self._find_model(self.request_id)  # a reload may have retired it while the body was read
        self._submit(decoded)

    def _off_loop(self, work: Callable[[], T], use: Callable[[T], None]) -> None:
        def resume(future: asyncio.Future[T]) -> None:
            try:
                result = future.result()
                if not self.done:
                    use(result)
            except Exception as error:
                self.fail(error)

        asyncio.get_running_loop().run_in_executor(None, work).add_done_callback(resume)

    def _envelope(self) -> dict[str, Any]:
        envelope = {"model_name": self.model.name, "model_version": self.model.version}
        if self.request_id:
            envelope["id"] = self.request_id
        return envelope

    def _id_headers(self) -> bytes:
        record = self.record
        return f"x-trace-id: {record.trace_id}\r\nx-span-id: {record.span_id}\r\n".encode()


class Infer(HttpExchange):
    __slots__ = ()

    def _read(self, body: bytes) -> Decoded:
        settings, length = self.gateway.settings, self._headers.get(HEADER_LENGTH)
        head, tail = infer_format.split_body(body, length, settings.max_json_depth)
        self._find_model((head and head.id) or "")
        if head is None:
            return infer_format.read_raw_request(self.model.signature, tail)
        return infer_format.read_request(head, tail, self.gateway.regions, settings)

    def _encode(self, outputs: list[Tensor], response: Response) -> Body:
        return infer_format.write_response(
            self._envelope(), outputs, response.parameters, self.wishes, self._binary_outputs
        )


class Generate(HttpExchange):
    __slots__ = ()

    def _read(self, body: bytes) -> Decoded:
        fields = generate_format.read_fields(body, self.gateway.settings.max_json_depth)
        request_id = fields.get("id") or ""
        if not isinstance(request_id, (str, int)):
            raise malformed("`id` is not a string", "send it as one")
        self._find_model(str(request_id))
        return generate_format.read_request(self.model.signature, fields)

    def _encode(self, outputs: list[Tensor], response: Response) -> Body:
        envelope = (response.parameters or {}) | self._envelope()
        return [generate_format.write_response(envelope, outputs)]


class GenerateStream(Generate):
    """The status waits for the first event, so that an early error can set it."""

    __slots__ = ("_begun",)
    streaming = True

    def __init__(
        self, gateway: Gateway, connection: Connection, route: Route, headers: Headers
    ) -> None:
        super().__init__(gateway, connection, route, headers)
        self._begun = False

    def pause(self, paused: bool) -> None:
        if self.call is not None:
            self.call.pause(paused)

    def write_response(self, outputs: list[Tensor] | None, response: Response) -> None:
        if outputs or (outputs is not None and response.parameters):
            self._write_event(b"".join(self._encode(outputs or [], response)))
        if response.final:
            self._end(None)

    def write_error(self, finding: Finding, *, final: bool) -> None:
        if not self._begun:
            super().write_error(finding, final=final)
            return
        self._write_event(msgspec.json.encode(self._error_document(finding)))
        if final:
            self._end(finding)

    def _begin(self) -> None:
        if not self._begun:
            self._begun = True
            self._connection.begin_stream(_EVENTS + self._id_headers())

    def _write_event(self, document: bytes) -> None:
        self._begin()
        self._connection.write_chunk(b"data: %b\n\n" % document)

    def _end(self, error: Finding | None) -> None:
        self._begin()
        self.finish("200", error)
        self._connection.end_stream()
