"""ModelStreamInfer: many requests down one call, each a trace of its own."""

import asyncio
from collections import deque
from typing import Any

import grpc

from clearspan_engines.contract.catalogue.lifecycles import READER_TOO_SLOW
from clearspan_engines.contract.catalogue.requests import SERVER_STOPPING
from clearspan_engines.contract.findings import Fault, Finding
from clearspan_engines.contract.frames import Response
from clearspan_engines.contract.tensors import Tensor

from ...kserve import ONE_TRACE
from ...tracing.ids import parse_traceparent
from ..errors import error_line
from ..gateway import Gateway
from ..inference import read_options
from . import messages
from .status import GRPC_STATUS, abort
from .unary import SERVICE, GrpcExchange, deadline_ns, why_cancelled

_ROUTE = f"{SERVICE}/ModelStreamInfer"
_MESSAGE_OVERHEAD_BYTES = 256
_PAUSE_ABOVE_BYTES = 1 << 20  # unwritten, of one request
_STOP_READING_ABOVE_BYTES = 32 << 20  # unwritten, of the whole stream
# Requests that were read before that are still answered, and tiny ones can have large answers. So
# a stream holds at most this many times --max-stream-buffer-bytes, or else just a few messages.
_BUFFERS_PER_STREAM = 4
_FEW_MESSAGES = 8
_LAST_READ_SECS = 0.1


class _Request(GrpcExchange):
    __slots__ = ("_head", "_layout", "_stream", "_told_ids", "held", "unwritten", "wants_end")

    def __init__(self, stream: "_Stream") -> None:
        record = stream.gateway.recorder.begin("grpc_stream", _ROUTE, "", stream.parent)
        record.link, record.deadline_ns = stream.link, stream.deadline_ns
        super().__init__(stream.gateway, record)
        self._stream = stream
        self._layout: object = None
        self._head = b""
        self._told_ids = False
        self.wants_end = False  # a message for a FINAL flag that comes alone
        self.unwritten = 0
        self.held: list[bytes | Finding] | None = None  # while it waits its turn

    def write_response(self, outputs: list[Tensor] | None, response: Response) -> None:
        if outputs is not None or self.wants_end or not self.model.signature.decoupled:
            if self._stream.unwritten > _STOP_READING_ABOVE_BYTES:
                self._stream.check_backlog(self)
            outputs = outputs or []
            layout = ([(t.name, t.datatype, t.shape) for t in outputs], response.final)
            if layout != self._layout or response.parameters:
                is_plain = self._told_ids and not response.parameters
                self._layout = layout if is_plain and not self.wishes else None
                self._head = messages.describe_outputs(
                    self.model.name, self.model.version, outputs, self.wishes
                ) + self._describe(
                    response.parameters or {}, response.final, ids=not self._told_ids
                )
            parts = [self._head, *messages.raw_contents(outputs, self.wishes)]
            self._stream.post(self, messages.stream_message(parts))
        if response.final:
            self.finish("OK")

    def write_error(self, finding: Finding, *, final: bool) -> None:
        if self._stream.errors_end_it:
            self._stream.post(self, finding)
            if self.call is not None:
                self.call.cancel(finding)
        else:
            model = getattr(self, "model", None)
            name, version = (model.name, model.version) if model else (self.record.model, "")
            parts = [
                messages.describe_outputs(name, version, [], {}),
                self._describe({}, final, ids=True),
            ]
            line = error_line(finding, self.record, for_grpc=True)
            self._stream.post(self, messages.stream_message(parts, line))
        if final or self._stream.errors_end_it:
            self.finish(GRPC_STATUS[finding.status].name, finding)

    def finish(self, status: str, error: Finding | None = None) -> None:
        super().finish(status, error)
        self._stream.finished(self)

    def _submit(self, inputs: list[Tensor], parameters: dict[str, Any]) -> None:
        self.wants_end = parameters.get("triton_enable_empty_final_response") is True
        options = read_options(self.request_id, parameters)
        if not self.model.signature.decoupled:
            self.held = []
            self._stream.in_order.append(self)
        self.submit(inputs, options, streaming=True)

    def _describe(self, parameters: dict[str, Any], final: bool, *, ids: bool) -> bytes:
        parameters = parameters | {"triton_final_response": final}
        if ids:
            parameters |= {"trace_id": self.record.trace_id, "span_id": self.record.span_id}
            self._told_ids = True
        return messages.describe_request(self.request_id, parameters)


class _Stream:
    def __init__(self, gateway: Gateway, context: Any) -> None:
        self.gateway = gateway
        self._context = context
        self._metadata = dict(context.invocation_metadata())
        header = self._metadata.get("traceparent", "")
        parent = parse_traceparent(header)
        self.parent = parent if ONE_TRACE in self._metadata else None
        self.link = header.strip()[:55] if parent and not self.parent else ""
        self.deadline_ns = deadline_ns(context)
        self.errors_end_it = self._metadata.get("triton_grpc_error") == "true"
        self._open: dict[_Request, int] = {}  # with the bytes that each is charged
        self._charged = 0
        # A stream that runs ahead of its model is made to wait before it has to be refused.
        settings = gateway.settings
        self._max_charged = min(settings.max_model_inflight_bytes, settings.max_inflight_bytes) // 2
        # As in Triton, models that are not decoupled answer in the order of the requests.
        self.in_order: deque[_Request] = deque()
        self._outbox: deque[tuple[_Request, bytes | Finding]] = deque()
        self.unwritten = self._unwritten_count = 0
        self._has_news = asyncio.Event()
        self._has_room = asyncio.Event()

    async def serve(self) -> None:
        reader = asyncio.create_task(self._read())
        reader.add_done_callback(lambda _: self._has_news.set())
        try:
            while self._outbox or self._open or not reader.done():
                if self._outbox:
                    await self._write(*self._outbox.popleft())
                elif self._open or not self.gateway.draining:
                    self._has_news.clear()
                    await self._has_news.wait()
                else:
                    await self._stop_if_idle(reader)
            if not reader.cancelled() and (error := reader.exception()):
                raise error
        finally:
            reader.cancel()
            for request in list(self._open):
                request.abandon(*why_cancelled(self._context))

    def wake(self) -> None:
        self._has_news.set()

    def check_backlog(self, request: _Request) -> None:
        """Raises Fault if there is no room for another response."""
        limit = self.gateway.settings.max_stream_buffer_bytes
        if self.unwritten > _BUFFERS_PER_STREAM * limit and self._unwritten_count > _FEW_MESSAGES:
            raise Fault(
                READER_TOO_SLOW(
                    f"the responses that wait to be read from this gRPC stream are more than "
                    f"{_BUFFERS_PER_STREAM} times --max-stream-buffer-bytes, which is {limit}",
                    "read faster, keep fewer requests open on one stream, or raise the limit",
                    model=request.model.name,
                    setting="--max-stream-buffer-bytes",
                    limit=limit,
                )
            )

    def post(self, request: _Request, message: bytes | Finding) -> None:
        cost = _cost(message)
        self.unwritten += cost
        self._unwritten_count += 1
        request.unwritten += cost
        if request.held is not None:
            request.held.append(message)
            return
        self._outbox.append((request, message))
        self._has_news.set()
        if request.unwritten > _PAUSE_ABOVE_BYTES and request.call is not None:
            request.call.pause(True)

    def finished(self, request: _Request) -> None:
        self._charged -= self._open.pop(request, 0)
        self._has_room.set()
        while self.in_order and (first := self.in_order[0]).done:
            self._outbox += [(first, message) for message in self.in_order.popleft().held or ()]
        self._has_news.set()

    async def _stop_if_idle(self, reader: asyncio.Task[None]) -> None:
        """Ending with OK would tell the client that what it has sent since was answered too."""
        await asyncio.wait([reader], timeout=_LAST_READ_SECS)
        if not (self._outbox or self._open or reader.done()):
            finding = SERVER_STOPPING(
                "the server is stopping, and takes no more requests on this stream",
                "send those that have no answer again, on a new stream",
            )
            reader.cancel()
            await abort(self._context, finding, None)

    async def _read(self) -> None:
        while (data := await self._context.read()) is not grpc.aio.EOF:
            await self._accept(data)
            del data
            while self.unwritten > _STOP_READING_ABOVE_BYTES or self._charged > self._max_charged:
                self._has_room.clear()
                await self._has_room.wait()

    async def _accept(self, data: bytes) -> None:
        request = _Request(self)
        self._open[request] = 0
        try:
            await request.accept(data, self._metadata)
        except Exception as error:
            request.fail(error)
        if not request.done:
            self._open[request] = request.claim.size
            self._charged += request.claim.size

    async def _write(self, request: _Request, message: bytes | Finding) -> None:
        if isinstance(message, Finding):
            await abort(self._context, message, request.record)
        await self._context.write(message)
        cost = _cost(message)
        self.unwritten -= cost
        self._unwritten_count -= 1
        request.unwritten -= cost
        self._has_room.set()
        call = request.call
        if call and call.paused_since_ns and request.unwritten < _PAUSE_ABOVE_BYTES // 2:
            call.pause(False)


def _cost(message: bytes | Finding) -> int:
    return _MESSAGE_OVERHEAD_BYTES + (len(message) if isinstance(message, bytes) else 0)


class Streams:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._open: set[_Stream] = set()

    async def serve(self, _requests: Any, context: Any) -> None:
        gateway = self._gateway
        if refusal := gateway.access.check_grpc("inference", dict(context.invocation_metadata())):
            record = gateway.recorder.begin("grpc_stream", _ROUTE, "")
            gateway.recorder.end(record, GRPC_STATUS[refusal.finding.status].name, refusal.finding)
            await abort(context, refusal.finding, record)
        stream = _Stream(gateway, context)
        self._open.add(stream)
        try:
            await stream.serve()
        finally:
            self._open.discard(stream)

    def drain(self) -> None:
        """Once the gateway is draining, a stream ends as soon as it has no open request."""
        for stream in self._open:
            stream.wake()
