"""The HTTP inference endpoints: `infer`, `generate` and `generate_stream`.

The listener makes an `HttpExchange` as soon as a request's head has arrived, and the connection
calls its `start` once the body has too. From there a request passes through these methods:

    start -> _read -> _submit -> (the core) -> write_response -> _encode_reply -> _respond

A subclass supplies `_read` and `_encode`, which `_encode_reply` calls. Either may raise
TooHeavyError on the event loop, and is then run again on a thread. `GenerateStream` writes a
server-sent event for each response, where the others write one body.
"""

from collections.abc import Callable
from functools import partial
from time import monotonic_ns
from typing import Any

import msgspec

from clearspan_engines.findings.finding import Fault, Finding
from clearspan_engines.protocol.frames import Options, Response
from clearspan_engines.protocol.tensors import Tensor, total_bytes

from ...detectors.json_tensors import JsonConversion, measure_conversion
from ...tasks import reporting_exceptions
from ...tracing.ids import Parent
from ...tracing.stage_times import server_timing
from ...transport.http1.body import Body, Chunks
from ...transport.http1.connection import Http1Connection
from ...transport.http1.heads import Headers
from ..errors import JSON, error_headers, http_status
from ..exchange import Exchange, FrontendContext
from ..inference import forwarded_headers, read_options, read_parent
from ..offload import (
    INLINE_BYTES,
    INLINE_COPY_BYTES,
    TooHeavyError,
    catch_fault,
    compute,
    leave_loop,
    unwrap,
)
from ..origins import OriginReader, RequestOrigin
from . import generate_format, infer_format
from .content_coding import choose_coding, compress, unpack
from .infer_format import HEADER_LENGTH, DecodedRequest, InferReply

_BINARY = b"content-type: application/octet-stream\r\n" + HEADER_LENGTH + b": %d\r\n"
# Without the last header, nginx would hold events back until its buffer is full.
_EVENTS = (
    b"content-type: text/event-stream; charset=utf-8\r\n"
    b"cache-control: no-cache\r\n"
    b"x-accel-buffering: no\r\n"
)


class HttpRoute(msgspec.Struct, frozen=True, gc=False):
    """What an inference URL names. `template` is the route as a trace shows it."""

    exchange: type["HttpExchange"]
    template: str
    model: str
    version: str


class RequestHeaders(msgspec.Struct, frozen=True, gc=False):
    """What a request's head says. Requests with equal heads share one.

    `json_length` is Inference-Header-Content-Length as the client wrote it, not yet validated.
    """

    route: HttpRoute
    raw: Headers
    parent: Parent | None
    origin: RequestOrigin | None
    json_length: bytes | None
    is_compressed: bool
    response_coding: bytes | None


def read_headers(route: HttpRoute, headers: Headers, origins: OriginReader) -> RequestHeaders:
    accepted = headers.get(b"accept-encoding")
    return RequestHeaders(
        route,
        headers,
        read_parent(headers),
        origins.read(headers, is_grpc=False),
        headers.get(HEADER_LENGTH),
        b"content-encoding" in headers,
        choose_coding(accepted) if accepted else None,
    )


class HttpExchange(Exchange):
    """An inference request over HTTP. It is also its connection's `RequestHandler`."""

    __slots__ = ("_binary_outputs", "_connection", "_headers", "_json_conversions")
    streaming = False
    # A route that has no binary form carries every tensor as JSON.
    _has_binary_form = False
    _read_options = staticmethod(read_options)

    def __init__(
        self, context: FrontendContext, headers: RequestHeaders, connection: Http1Connection
    ) -> None:
        route = headers.route
        record = context.core.begin("http", route.template, route.model, headers.parent)
        Exchange.__init__(self, context, record, headers.origin)
        self.asked_version = route.version
        self._connection = connection
        self._headers = headers
        self._json_conversions: tuple[JsonConversion, ...] = ()

    def start(self, chunks: Chunks, size: int) -> None:
        """Decode the body and submit the request, at once unless it is large."""
        if self.context.settings.loads_on_demand:
            # The list is copied, because decoding may empty it.
            self.allow_retry(partial(self.start, chunks.copy(), size), size)
        try:
            try:
                if self._headers.is_compressed or size > INLINE_COPY_BYTES:
                    decoded = self._unpack(chunks.copy())
                else:
                    decoded = self._read(b"".join(chunks))
            except TooHeavyError:
                model = self._likely_model(chunks)
                submit = partial(self._submit_later, monotonic_ns())
                self.read_later(model, partial(self._unpack, chunks), submit)
            else:
                self._submit(decoded)
        except Exception as error:
            self.fail(error)

    def refuse(self, fault: Fault) -> None:
        self.fail(fault)

    def pause(self, paused: bool) -> None:
        """Do nothing, because a single response has no producer to hold back."""

    def disconnected(self) -> None:
        self.abandon("the client closed its connection", "499")

    def end_early(self, finding: Finding) -> None:
        # A pipelined request whose body is still arriving may not be next in line to be answered.
        if not (self.is_submitted or self.load_waits):
            self._connection.abort()
        else:
            self.fail(finding)

    def write_response(self, outputs: list[Tensor] | None, response: Response) -> None:
        try:
            reply = self._encode_reply(outputs or [], response)
        except TooHeavyError:
            respond = partial(self._respond_later, monotonic_ns(), outputs or [])
            self.write_later(partial(self._encode_reply, outputs or [], response), respond)
        else:
            self._respond(reply)

    def write_error(self, finding: Finding, *, final: bool) -> None:
        status = http_status(finding)
        self.cancel(finding)
        self.finish(str(status), finding)
        headers, body = self._error_reply(finding)
        self._connection.respond(status, headers + self._trace_headers(), [body])

    def _error_reply(self, finding: Finding) -> tuple[bytes, bytes]:
        """Return the header lines and the body of an error response."""
        return error_headers(finding), msgspec.json.encode(self._error_document(finding))

    def _error_document(self, finding: Finding) -> dict[str, Any]:
        return self.context.errors.document(finding, self.record)

    def _likely_model(self, chunks: Chunks) -> str:
        """Name the model in whose offload queue a large request waits to be decoded."""
        return self._headers.route.model

    def _read(self, body: bytes) -> DecodedRequest:
        """Decode the body and set `signature`. The id is recorded first, so a refusal has it."""
        raise NotImplementedError

    def _encode(self, outputs: list[Tensor], response: Response) -> Body:
        """Encode a response as its JSON, followed by any binary tensors."""
        raise NotImplementedError

    def _unpack(self, chunks: Chunks) -> DecodedRequest:
        return self._read(unpack(chunks, self._headers.raw, self.context.settings))

    def _find_model(self, name: str, request_id: str) -> None:
        self.identify(name, request_id)
        self.signature = self.context.core.describe(name, self._headers.route.version)

    def _submit(self, decoded: DecodedRequest) -> None:
        parameters = decoded.parameters
        self.requested = decoded.requested
        self._binary_outputs = decoded.binary_outputs
        if pattern := self.context.settings.http_header_forward_pattern:
            secret = self.context.access.secret_headers
            parameters |= forwarded_headers(self._headers.raw, pattern, secret)
        id = self.request_id
        options = self._read_options(id, parameters) if parameters else Options(id)
        self.submit(decoded.inputs, options, streaming=self.streaming)

    def _submit_later(self, since_ns: int, decoded: DecodedRequest) -> None:
        """Submit a request that left the loop at `since_ns` to be decoded."""
        as_json = decoded.inputs
        if self._has_binary_form:
            names = set(decoded.json_inputs)
            as_json = [tensor for tensor in as_json if tensor.name in names]
        self._note_json(as_json, since_ns, is_input=True)
        # A reload may have replaced the model while the body was decoded.
        self._find_model(self.signature.model, self.request_id)
        self._submit(decoded)

    def _encode_reply(self, outputs: list[Tensor], response: Response) -> tuple[bytes, Body]:
        """Return the header lines and the body of a response, compressed if the client asks."""
        coding = self._headers.response_coding
        if coding and total_bytes(outputs) > INLINE_BYTES:
            leave_loop()
        body = self._encode(outputs, response)
        headers = self._content_type(body)
        if coding:
            return b"%bcontent-encoding: %b\r\n" % (headers, coding), [compress(body, coding)]
        return headers, body

    def _content_type(self, body: Body) -> bytes:
        return JSON if len(body) == 1 else _BINARY % len(body[0])

    def _respond(self, reply: tuple[bytes, Body]) -> None:
        # The request's bytes are released before the answer is sent. Otherwise the client's next
        # request could reach another front-end process, and be refused for a full byte budget.
        self.reservation.release_request()
        # The answer leaves next, so the client need not wait for the rest of the bookkeeping.
        self._connection.respond(200, reply[0] + self._trace_headers(), reply[1])
        if self._json_conversions:
            self._inspect_json()
        self.finish("200")

    def _respond_later(
        self, since_ns: int, outputs: list[Tensor], reply: tuple[bytes, Body]
    ) -> None:
        """Send a response that left the loop at `since_ns` to be encoded."""
        as_json = infer_format.json_outputs(outputs, self.requested, self._binary_outputs)
        self._note_json(as_json, since_ns, is_input=False)
        self._respond(reply)

    def _note_json(self, tensors: list[Tensor], since_ns: int, *, is_input: bool) -> None:
        with reporting_exceptions():
            took_ns = monotonic_ns() - since_ns
            if conversion := measure_conversion(tensors, took_ns, is_input=is_input):
                self._json_conversions += (conversion,)

    def _inspect_json(self) -> None:
        with reporting_exceptions():
            if finding := self.context.json_tensors.inspect(
                self.signature,
                self._json_conversions,
                self.record.start_ns,
                monotonic_ns(),
                has_binary_form=self._has_binary_form,
            ):
                self.context.core.warn(finding, self.record)

    def _trace_headers(self) -> bytes:
        """Return the header lines that every response has, whatever its outcome."""
        record = self.record
        ids = f"x-trace-id: {record.trace_id}\r\nx-span-id: {record.span_id}\r\n".encode()
        if not self.context.settings.server_timing:
            return ids
        return b"%bserver-timing: %b\r\n" % (ids, server_timing(record, monotonic_ns()))


class Infer(HttpExchange):
    """POST /v2/models/NAME/infer: tensors as JSON, in binary or in shared memory."""

    __slots__ = ()
    _has_binary_form = True

    def _read(self, body: bytes) -> DecodedRequest:
        context, route = self.context, self._headers.route
        settings = context.settings
        document, tail = infer_format.split_body(body, self._headers.json_length, settings)
        if document and document.id:
            self.identify(route.model, document.id)
        self.signature = context.core.describe(route.model, route.version)
        if document is None:
            return infer_format.read_raw_request(self.signature, tail)
        return infer_format.read_request(document, tail, context.regions, settings)

    def _encode(self, outputs: list[Tensor], response: Response) -> Body:
        model, version = self.signature.model, self.signature.version
        reply = InferReply(model, version, self.request_id, response.parameters or None)
        return infer_format.write_response(reply, outputs, self.requested, self._binary_outputs)


class Generate(HttpExchange):
    """POST /v2/models/NAME/generate: one JSON field for each tensor."""

    __slots__ = ()
    _read_options = staticmethod(generate_format.read_generate_options)

    def _read(self, body: bytes) -> DecodedRequest:
        context, route = self.context, self._headers.route
        signature = catch_fault(context.core.describe, route.model, route.version)
        request_id, decoded = compute(
            len(body), generate_format.read_body, body, signature, context.settings.max_json_depth
        )
        self.identify(route.model, request_id)
        self.signature = unwrap(signature)
        return unwrap(decoded)

    def _encode(self, outputs: list[Tensor], response: Response) -> Body:
        return [self._render(generate_format.write_response, outputs, response)]

    def _render(
        self,
        write: Callable[[dict[str, Any], list[Tensor]], bytes],
        outputs: list[Tensor],
        response: Response,
    ) -> bytes:
        envelope = {"model_name": self.signature.model, "model_version": self.signature.version}
        if self.request_id:
            envelope["id"] = self.request_id
        return compute(total_bytes(outputs), write, (response.parameters or {}) | envelope, outputs)


class GenerateStream(Generate):
    """POST /v2/models/NAME/generate_stream: a server-sent event for each response.

    The status line waits for the first event, so that an early error can set it.
    """

    streaming = True
    _has_begun = _is_reader_behind = _is_submitting = False

    def is_reader_behind(self) -> bool:
        return self._is_reader_behind

    def pause(self, paused: bool) -> None:
        self._is_reader_behind = paused
        self.pause_producer(paused)

    def write_response(self, outputs: list[Tensor] | None, response: Response) -> None:
        try:
            events = self._events(outputs, response)
        except TooHeavyError:
            write = partial(self._write_events, final=response.final)
            self.write_later(partial(self._events, outputs, response), write)
        else:
            self._write_events(events, final=response.final)

    def write_error(self, finding: Finding, *, final: bool) -> None:
        if not self._has_begun:
            super().write_error(finding, final=final)
            return
        self._write_events(self._error_event(finding), final=False)
        if final:
            self._end(finding)

    def _error_reply(self, finding: Finding) -> tuple[bytes, bytes]:
        """Answer an error that comes before the first event.

        As in Triton, a model's first error sets the status, and is an event all the same. A client
        that has not asked for events gets plain JSON, as for any other failed request.
        """
        accepted = self._headers.raw.get(b"accept", b"").lower()
        # An error during `_submit` is a refusal, such as for bad inputs or a full queue. Only a
        # later one is the model's own, and so becomes an event.
        if b"text/event-stream" in accepted and self.is_submitted and not self._is_submitting:
            return _EVENTS, self._error_event(finding)
        return super()._error_reply(finding)

    def _error_event(self, finding: Finding) -> bytes:
        return generate_format.event(msgspec.json.encode(self._error_document(finding)))

    def _events(self, outputs: list[Tensor] | None, response: Response) -> bytes:
        """Encode the server-sent events for one response. This may run off the loop."""
        if outputs or (outputs is not None and response.parameters):
            return self._render(generate_format.write_event, outputs or [], response)
        return b""

    def _submit(self, decoded: DecodedRequest) -> None:
        self._is_submitting = True
        super()._submit(decoded)
        self._is_submitting = False

    def _begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._connection.begin_stream(_EVENTS + self._trace_headers())

    def _write_events(self, events: bytes, *, final: bool) -> None:
        if events:
            self._begin()
            self._connection.write_chunk(events)
        if final:
            self._end(None)

    def _end(self, error: Finding | None) -> None:
        self._begin()
        self.finish("200", error)
        self._connection.end_stream()
