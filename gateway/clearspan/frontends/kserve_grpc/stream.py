"""ModelStreamInfer: many requests down one gRPC call, each with a trace of its own.

Each message that is read becomes a `_StreamExchange`. Messages are decoded one at a time, so that
requests reach their models in the order in which they were sent. An exchange encodes each response
and `post`s it to the stream, where it passes three stages:

- It is held while an earlier request is unanswered. `StreamOrder` decides that.
- It is written to the outbox, where it stays unsent until HTTP/2's flow control lets it go.
- `sent` learns that it has gone, and stops counting its bytes.

Backpressure works in both directions. A request with too many unsent bytes pauses its model. A
stream that holds too much in all is no longer read, which `StreamFlow` decides.
"""

import asyncio
from collections import deque
from typing import Any

from clearspan_engines.findings.catalogue.requests import SERVER_STOPPING
from clearspan_engines.findings.finding import Finding
from clearspan_engines.protocol.frames import Options, Response
from clearspan_engines.protocol.signature import Signature
from clearspan_engines.protocol.tensors import Tensor

from ...kserve import ONE_TRACE
from ...tracing.records import Record, ServedModel
from ...tracing.relay import MAX_SERVED_MODELS, TOKENS, format_tokens, models_run
from ...transport.grpc.reader import Message
from ...transport.http2.session import HeaderFields
from ...transport.http2.streams import Http2Stream, Piece
from ..admission import Reservation, UnreadAnswers
from ..exchange import FrontendContext
from ..inference import read_options, read_parent
from . import messages, status
from .exchange import SERVICE, GrpcExchange
from .rpc import Metadata, Rpc
from .stream_flow import StreamFlow
from .stream_order import StreamOrder

ROUTE = f"{SERVICE}/ModelStreamInfer"
_MESSAGE_OVERHEAD_BYTES = 256
# A request's model is paused while more than this many bytes of its responses are unsent.
_PAUSE_ABOVE_BYTES = 1 << 20
# Messages are joined and left out of the budget below this size, which saves time on each token.
_SMALL_BYTES = 64 << 10
_LAST_READ_SECS = 0.1

Outgoing = list[Piece] | Finding  # A finding ends the stream with that error.


class _StreamExchange(GrpcExchange):
    """One request on a stream.

    A stream of tokens repeats all but its data, so `_head` keeps that part encoded for as long as
    the outputs have the same `_layout`. Only the first response and errors carry the trace's ids.
    `wants_end` says that the client wants a message even for a FINAL flag that comes alone.
    """

    __slots__ = ("_head", "_layout", "_sent_ids", "_stream", "options", "unsent_bytes", "wants_end")

    def __init__(self, stream: "ModelStreamInfer") -> None:
        record = stream.context.core.begin("grpc_stream", ROUTE, "", stream.parent)
        record.link, record.deadline_ns = stream.link, stream.deadline_ns
        super().__init__(stream.context, record, stream.origin)
        self._stream = stream
        self._layout: object = None
        self._head = b""
        self._sent_ids = self.wants_end = False
        self.unsent_bytes = 0
        self.options: Options | None = None

    def is_reader_behind(self) -> bool:
        return self.unsent_bytes > _PAUSE_ABOVE_BYTES

    def reads_steps(self) -> bool:
        return self._stream.wants_tokens or bool(self.record.caller)

    def write_response(self, outputs: list[Tensor] | None, response: Response) -> None:
        if outputs is not None or self.wants_end or not self.signature.decoupled:
            stream, outputs = self._stream, outputs or []
            if stream.flow.is_backed_up():
                is_oldest = stream.order.is_oldest(self)
                stream.flow.check_backlog(self.signature.model, is_oldest=is_oldest)
            layout = ([(t.name, t.datatype, t.shape) for t in outputs], response.final)
            if layout != self._layout or response.parameters:
                is_reusable = self._sent_ids and not (response.parameters or self.requested)
                self._layout = layout if is_reusable else None
                model, version = self.signature.model, self.signature.version
                self._head = messages.encode_metadata(model, version, outputs, self.requested)
                self._head += self._encode_parameters(response.parameters or {}, response.final)
            parts = [self._head, *messages.raw_contents(outputs, self.requested)]
            stream.post(self, messages.stream_parts(parts))
        if response.final:
            self.finish("OK")

    def write_error(self, finding: Finding, *, final: bool) -> None:
        signature: Signature | None = getattr(self, "signature", None)
        if not (signature and signature.decoupled):
            self._stream.order.join(self)  # It may have been refused before it could join.
        if self._stream.ends_on_error:
            self._stream.post(self, finding)
            self.cancel(finding)
        else:
            model = signature.model if signature else self.record.model
            head = messages.encode_metadata(model, signature.version if signature else "", [], {})
            self._sent_ids = False  # Every error repeats the ids.
            parts = [head, self._encode_parameters({}, final)]
            text = self.context.errors.grpc_message(finding, self.record, is_trailer=False)
            self._stream.post(self, messages.stream_parts(parts, text))
        if final or self._stream.ends_on_error:
            self.finish(status.GRPC_STATUS[finding.status].name, finding)

    def finish(self, status: str, error: Finding | None = None) -> None:
        super().finish(status, error)
        if error is not None and self.options is not None and self.options.sequence_id:
            self._stream.flow.sequences.failed(self.signature.model, self.options, error)
        self._stream.finished(self)

    def _submit(self, inputs: list[Tensor], parameters: dict[str, Any]) -> None:
        self.wants_end = parameters.get("triton_enable_empty_final_response") is True
        options = self.options = read_options(self.request_id, parameters)
        if not self.signature.decoupled:
            self._stream.order.join(self)
        if options.sequence_id:
            self._stream.flow.sequences.submitted(self.signature.model, options, self.reservation)
        self.reservation.stream = self._stream
        self.submit(inputs, options, streaming=True, deadline_ns=self._stream.deadline_ns)
        self._stream.submitted(self)

    def _encode_parameters(self, parameters: dict[str, Any], final: bool) -> bytes:
        parameters = parameters | {"triton_final_response": final}
        if not self._sent_ids:
            parameters |= {"trace_id": self.record.trace_id, "span_id": self.record.span_id}
            if self._stream.wants_tokens and (tokens := format_tokens(self.record)):
                parameters[TOKENS] = tokens
            self._sent_ids = True
        return messages.encode_parameters(self.request_id, parameters)


class ModelStreamInfer(Rpc):
    """One ModelStreamInfer call: it reads the requests, and writes their responses in order.

    With the metadata `triton_grpc_error`, the first error ends the call. Otherwise an error is a
    message like any other.
    """

    is_unary = False

    def __init__(
        self,
        open_streams: set["ModelStreamInfer"],
        context: FrontendContext,
        stream: Http2Stream,
        metadata: Metadata,
    ) -> None:
        super().__init__(context, stream, metadata)
        self._open_streams = open_streams
        parent = read_parent(metadata)
        self.parent = parent if ONE_TRACE.encode() in metadata else None
        is_link = parent and not self.parent
        self.link = metadata[b"traceparent"].decode("latin-1").strip()[:55] if is_link else ""
        self.origin = context.origins.read(metadata, is_grpc=True)
        # This is an ordered set of the models that ran for a gateway, which the trailers list.
        self._served_by: dict[ServedModel, None] = {}
        self._tokens = ""  # A gateway sends one request on each stream, so the latest will do.
        self.wants_tokens = TOKENS.encode() in metadata
        self.ends_on_error = metadata.get(b"triton_grpc_error") == b"true"
        self._open: dict[_StreamExchange, int] = {}  # The values are their sizes in `flow`.
        self._decoding: _StreamExchange | None = None  # The next message waits for this one.
        self.flow = StreamFlow(context.settings, context.budget)
        self.order = StreamOrder[_StreamExchange, Outgoing]()
        # Each unsent message has its request, its size, and whether the budget counts that size.
        self._unsent: deque[tuple[_StreamExchange, int, bool]] = deque()
        self._unread = UnreadAnswers()
        self._has_read_all = False

    def begin(self) -> None:
        self._open_streams.add(self)
        self.outbox.open()  # Some clients wait for the response's headers before they send.
        self.end_if_idle()

    def refuse(self, finding: Finding) -> None:
        record = self.context.core.begin("grpc_stream", ROUTE, "")
        if self.origin is not None:
            self.origin.write_to(record)
        self.context.core.end(record, status.GRPC_STATUS[finding.status].name, finding)
        self.fail(finding, record)
        self._abandon("its stream was refused", "CANCELLED")

    def end(self, trailers: HeaderFields) -> None:
        trailers = status.with_tokens(trailers, self._tokens)
        super().end(status.with_served_by(trailers, self._served_by))

    def end_if_idle(self) -> None:
        """End the call if no request is open, and the client is done or the server is stopping."""
        if self._open or self.is_over:
            return
        if self._has_read_all:
            self.end(status.OK)
        elif self.context.state.is_draining:
            asyncio.get_running_loop().call_later(_LAST_READ_SECS, self._stop_if_idle)

    def is_reader_behind(self) -> bool:
        return self.flow.is_reader_behind() and self in self._open_streams

    def count_slot_wait(self, model: str, size: int) -> None:
        self.flow.slot_waits.add(model, size)
        # Reading is resumed on a later turn, because the caller is in the middle of a scheduler.
        if not self._is_reading:
            asyncio.get_running_loop().call_soon(self._update_reading)

    def post(self, request: _StreamExchange, message: Outgoing) -> None:
        """Write a request's message, now or when its turn comes."""
        cost, flow = _cost(message), self.flow
        flow.unsent_bytes += cost
        flow.unsent_messages += 1
        request.unsent_bytes += cost
        if self.order.hold(request, message):
            flow.held_bytes += cost
            return
        self._write(request, message, cost)
        if request.unsent_bytes > _PAUSE_ABOVE_BYTES:
            request.pause_producer(True)

    def submitted(self, request: _StreamExchange) -> None:
        """Count a request that has reached the core, and read the next."""
        if not request.done:
            self._open[request] = request.reservation.size
            self.flow.request_bytes += request.reservation.size
        if request is self._decoding:
            self._decoding = None
            self._update_reading()

    def finished(self, request: _StreamExchange) -> None:
        """Forget a request that has ended, and write the messages that waited for it."""
        self.flow.request_bytes -= self._open.pop(request, 0)
        if request.record.caller:
            self._note_models(request.record)
        if request is self._decoding:
            self._decoding = None
        for sender, message in self.order.finish(request):
            self.flow.held_bytes -= (cost := _cost(message))
            self._write(sender, message, cost)
        self.end_if_idle()
        if not self._is_reading:  # Reading resumes later, as the caller may be inside a model.
            asyncio.get_running_loop().call_soon(self._update_reading)

    def sent(self) -> None:
        """Stop counting the messages that have left, and lift the backpressure they caused."""
        super().sent()
        was_behind = self.is_reader_behind()
        for _ in range(self.outbox.count_gone()):
            request, cost, is_counted = self._unsent.popleft()
            if is_counted:
                self._unread.remove(request.reservation.model, cost)
            self.flow.unsent_bytes -= cost
            self.flow.unsent_messages -= 1
            request.unsent_bytes -= cost
            if request.unsent_bytes < _PAUSE_ABOVE_BYTES // 2:
                request.pause_producer(False)
        if was_behind and not self.is_reader_behind():
            self.context.budget.resume_queues()
        self._update_reading()

    def closed(self, why: str) -> None:
        self._open_streams.discard(self)
        super().closed(why)
        self._unsent.clear()
        self._unread.release()

    def _accept(self, message: Message, reservation: Reservation | None) -> None:
        request = self._decoding = self._add_request()
        request.accept(message, reservation, self.metadata)
        self._update_reading()

    def _refuse_message(self, finding: Finding, model: str, request_id: str) -> None:
        request = self._add_request()
        request.identify(model, request_id)
        request.fail(finding)

    def _input_ended(self) -> None:
        self._has_read_all = True
        self.end_if_idle()

    def _abandon(self, why: str, code: str) -> None:
        for request in list(self._open):
            request.abandon(why, code)

    def _must_be_read(self) -> bool:
        return self._unread.is_blocking_others

    def _add_request(self) -> _StreamExchange:
        request = _StreamExchange(self)
        self._open[request] = 0
        return request

    def _note_models(self, record: Record) -> None:
        self._tokens = format_tokens(record)
        if len(self._served_by) < MAX_SERVED_MODELS:
            self._served_by |= dict.fromkeys(models_run(record))

    def _update_reading(self) -> None:
        """Start or stop reading, as the stream's state now requires."""
        self.set_reading(
            not (self._decoding or self._has_read_all or self.is_over or self.flow.is_full())
        )

    def _write(self, request: _StreamExchange, message: Outgoing, cost: int) -> None:
        if self.is_over:
            return
        if isinstance(message, Finding):
            if request.record.caller:
                self._note_models(request.record)
            self.fail(message, request.record)
            # The others are abandoned later, so that this request is recorded with its own error.
            why = "another request on its stream failed"
            asyncio.get_running_loop().call_soon(self._abandon, why, "CANCELLED")
        else:
            self.outbox.put(message if cost > _SMALL_BYTES else [b"".join(message)])
            if is_counted := self.flow.unsent_bytes > min(_SMALL_BYTES, self.flow.max_unread_bytes):
                self._unread.add(request.reservation, cost)
            self._unsent.append((request, cost, is_counted))

    def _stop_if_idle(self) -> None:
        """End with an error, because OK would say that requests still in transit were answered."""
        if not self._open:
            finding = SERVER_STOPPING(
                "the server is stopping, and takes no more requests on this stream",
                "send those that have no answer again, on a new stream",
            )
            self.fail(finding, None)


def _cost(message: Outgoing) -> int:
    return _MESSAGE_OVERHEAD_BYTES + (sum(map(len, message)) if isinstance(message, list) else 0)
