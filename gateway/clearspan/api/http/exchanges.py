"""The inference endpoints: `infer`, `generate` and `generate_stream`."""

from functools import partial
from typing import Any

import msgspec

from clearspan_engines.contract.findings import Fault, Finding
from clearspan_engines.contract.frames import Options, Response
from clearspan_engines.contract.tensors import Tensor

from ...tracing.ids import Parent
from ..errors import error_document, http_status, malformed
from ..exchange import OFF_LOOP_BINARY_BYTES, Exchange
from ..gateway import Gateway
from ..inference import forwarded, read_options, read_parent
from . import generate_format, infer_format
from .body import Body, Chunks, choose_coding, compress, unpack
from .connection import JSON, Connection, error_headers
from .heads import Headers
from .infer_format import HEADER_LENGTH, Decoded, Reply

# Past this much JSON or compression, the work moves to a thread so that the loop keeps turning.
_OFF_LOOP_BYTES = 256 << 10
_OFF_LOOP_ANSWER_BYTES = _OFF_LOOP_BYTES // 4  # of tensors, whose JSON is longer
_SHORT_JSON_DIGITS = 5
_BINARY = b"content-type: application/octet-stream\r\n" + HEADER_LENGTH + b": %d\r\n"
_EVENTS = b"content-type: text/event-stream; charset=utf-8\r\ncache-control: no-cache\r\n"


class Route(msgspec.Struct, frozen=True, gc=False):
    exchange: type["HttpExchange"]
    template: str
    model: str
    version: str


class Terms(msgspec.Struct, frozen=True, gc=False):
    """What a request's head says. Requests with equal heads share one."""

    route: Route
    headers: Headers
    parent: Parent | None
    json_length: bytes | None  # as the client wrote it
    most_on_loop_bytes: int  # of a body that is read without a thread
    coding: bytes | None  # for the answer


def read_terms(route: Route, headers: Headers) -> Terms:
    accepted = headers.get(b"accept-encoding")
    json_length = headers.get(HEADER_LENGTH)
    is_mostly_binary = json_length is not None and len(json_length) <= _SHORT_JSON_DIGITS
    most_bytes = OFF_LOOP_BINARY_BYTES if is_mostly_binary else _OFF_LOOP_BYTES
    return Terms(
        route,
        headers,
        read_parent(headers),
        json_length,
        -1 if b"content-encoding" in headers else most_bytes,
        choose_coding(accepted) if accepted else None,
    )


class HttpExchange(Exchange):
    __slots__ = ("_binary_outputs", "_connection", "_terms")
    streaming = False
    _read_options = staticmethod(read_options)

    def __init__(self, gateway: Gateway, terms: Terms, connection: Connection) -> None:
        route = terms.route
        record = gateway.recorder.begin("http", route.template, route.model, terms.parent)
        Exchange.__init__(self, gateway, record)
        self._connection = connection
        self._terms = terms

    def start(self, chunks: Chunks, size: int) -> None:
        try:
            claim = self.claim
            claim.grow(claim.model, size)  # if it came in one piece, it has not been charged yet
            if size <= self._terms.most_on_loop_bytes:
                self._submit(self._read(b"".join(chunks)))
            else:
                self.off_loop(partial(self._unpack, chunks), self._submit_later)
        except Exception as error:
            self.fail(error)

    def refuse(self, fault: Fault) -> None:
        self.fail(fault)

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
        is_large = self.record.steps[0].response_bytes > _OFF_LOOP_ANSWER_BYTES
        if is_large and (self._terms.coding or not self._binary_outputs):
            self.off_loop(partial(self._package, outputs or [], response), self._respond)
        else:
            self._respond(self._package(outputs or [], response))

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

    def _unpack(self, chunks: Chunks) -> Decoded:
        return self._read(unpack(chunks, self._terms.headers, self.gateway.settings))

    def _find_model(self, name: str, request_id: str) -> None:
        self.identify(name, request_id)
        self.model = self.gateway.repository.find(name, self._terms.route.version)

    def _submit(self, decoded: Decoded) -> None:
        parameters = decoded.parameters
        self.wishes = decoded.wishes
        self._binary_outputs = decoded.binary_outputs
        if pattern := self.gateway.settings.http_header_forward_pattern:
            secret = self.gateway.access.secret_headers
            parameters |= forwarded(self._terms.headers, pattern, secret)
        id = self.request_id
        options = self._read_options(id, parameters) if parameters else Options(id)
        self.submit(decoded.inputs, options, streaming=self.streaming)

    def _submit_later(self, decoded: Decoded) -> None:
        # A reload may have retired it while the body was read.
        self._find_model(self.model.name, self.request_id)
        self._submit(decoded)

    def _package(self, outputs: list[Tensor], response: Response) -> tuple[bytes, Body]:
        body = self._encode(outputs, response)
        headers = JSON if len(body) == 1 else _BINARY % len(body[0])
        if coding := self._terms.coding:
            return b"%bcontent-encoding: %b\r\n" % (headers, coding), [compress(body, coding)]
        return headers, body

    def _respond(self, package: tuple[bytes, Body]) -> None:
        # The answer leaves first, so the client need not wait for the bookkeeping.
        self._connection.respond(200, package[0] + self._id_headers(), package[1])
        self.finish("200")

    def _id_headers(self) -> bytes:
        record = self.record
        return f"x-trace-id: {record.trace_id}\r\nx-span-id: {record.span_id}\r\n".encode()


class Infer(HttpExchange):
    __slots__ = ()

    def _read(self, body: bytes) -> Decoded:
        gateway, route = self.gateway, self._terms.route
        settings = gateway.settings
        head, tail = infer_format.split_body(body, self._terms.json_length, settings.max_json_depth)
        if head and head.id:
            self.identify(route.model, head.id)
        self.model = gateway.repository.find(route.model, route.version)
        if head is None:
            return infer_format.read_raw_request(self.model.signature, tail)
        return infer_format.read_request(head, tail, gateway.regions, settings)

    def _encode(self, outputs: list[Tensor], response: Response) -> Body:
        model = self.model
        reply = Reply(model.name, model.version, self.request_id, response.parameters or None)
        return infer_format.write_response(reply, outputs, self.wishes, self._binary_outputs)


class Generate(HttpExchange):
    __slots__ = ()
    _read_options = staticmethod(generate_format.read_generate_options)

    def _read(self, body: bytes) -> Decoded:
        fields = generate_format.read_fields(body, self.gateway.settings.max_json_depth)
        request_id = fields.get("id") or ""
        if not isinstance(request_id, (str, int)):
            raise malformed("`id` is not a string", "send it as one")
        self._find_model(self._terms.route.model, str(request_id))
        return generate_format.read_request(self.model.signature, fields)

    def _encode(self, outputs: list[Tensor], response: Response) -> Body:
        envelope = {"model_name": self.model.name, "model_version": self.model.version}
        if self.request_id:
            envelope["id"] = self.request_id
        return [generate_format.write_response((response.parameters or {}) | envelope, outputs)]


class GenerateStream(Generate):
    """The status waits for the first event, so that an early error can set it."""

    __slots__ = ("_begun",)
    streaming = True

    def __init__(self, gateway: Gateway, terms: Terms, connection: Connection) -> None:
        super().__init__(gateway, terms, connection)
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
