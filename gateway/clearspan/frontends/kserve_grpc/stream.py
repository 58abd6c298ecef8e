"""ModelStreamInfer: many requests down one call, each a trace of its own."""

import asyncio
from collections import deque
from typing import Any

from clearspan_engines.findings.catalogue.lifecycles import READER_TOO_SLOW
from clearspan_engines.findings.catalogue.requests import SERVER_STOPPING
from clearspan_engines.findings.finding import Fault, Finding
from clearspan_engines.protocol.frames import Response
from clearspan_engines.protocol.tensors import Tensor

from ...kserve import ONE_TRACE
from ...transport.grpc.reader import Message
from ...transport.http2.streams import Http2Stream, Piece
from ..admission import Reservation, UnreadAnswers, Usage
from ..gateway import Gateway
from ..inference import read_options, read_parent
from . import messages, status
from .exchange import SERVICE, GrpcExchange
from .open_sequences import OpenSequences
from .rpc import Metadata, Rpc
from .status import GRPC_STATUS

ROUTE = f"{SERVICE}/ModelStreamInfer"
_MESSAGE_OVERHEAD_BYTES = 256
_PAUSE_ABOVE_BYTES = 1 << 20  # unwritten, of one request
_STOP_READING_ABOVE_BYTES = 32 << 20  # unwritten, of the whole stream
# Requests that were read before that are still answered, and tiny ones can have large answers. So
# a stream holds at most this many times --max-stream-buffer-bytes, or else just a few messages.
_BUFFERS_PER_STREAM = 4
_FEW_MESSAGES = 8
# Messages are joined and left out of the budget below this size, which saves time on each token.
_SMALL_BYTES = 64 << 10
# A full stream is read on to find the END of a sequence, but only until this share of the budget
# for slot waits is used. The rest is left for other clients.
_READ_AHEAD_SHARE = 0.75
_LAST_READ_SECS = 0.1

Outgoing = list[Piece] | Finding  # a message in parts, or the error that ends the stream


class _Request(GrpcExchange):
    __slots__ = ("_head", "_layout", "_stream", "_told_ids", "held", "unwritten", "wants_end")

    def __init__(self, stream: "ModelStreamInfer") -> None:
        record = stream.gateway.recorder.begin("grpc_stream", ROUTE, "", stream.parent)
        record.link, record.deadline_ns = stream.link, stream.deadline_ns
        super().__init__(stream.gateway, record)
        self._stream = stream
        self._layout: object = None
        self._head = b""
        self._told_ids = False
        self.wants_end = False  # a message for a FINAL flag that comes alone
        self.unwritten = 0
        self.held: list[Outgoing] | None = None  # while it waits its turn

    def is_reader_behind(self) -> bool:
        return self.unwritten > _PAUSE_ABOVE_BYTES

    def write_response(self, outputs: list[Tensor] | None, response: Response) -> None:
        if outputs is not None or self.wants_end or not self.model.signature.decoupled:
            if self._stream.unwritten > _STOP_READING_ABOVE_BYTES:
                self._stream.check_backlog(self)
            outputs = outputs or []
            layout = ([(t.name, t.datatype, t.shape) for t in outputs], response.final)
            if layout != self._layout or response.parameters:
                is_plain = self._told_ids and not response.parameters
                self._layout = layout if is_plain and not self.requested else None
                self._head = messages.describe_outputs(
                    self.model.name, self.model.version, outputs, self.requested
                ) + self._describe(
                    response.parameters or {}, response.final, ids=not self._told_ids
                )
            parts = [self._head, *messages.raw_contents(outputs, self.requested)]
            self._stream.post(self, messages.stream_parts(parts))
        if response.final:
            self.finish("OK")

    def write_error(self, finding: Finding, *, final: bool) -> None:
        model = getattr(self, "model", None)
        if self.held is None and not (model and model.signature.decoupled):
            self._join_order()  # it was refused before it could
        if self._stream.errors_end_it:
            self._stream.post(self, finding)
            if self.call is not None:
                self.call.cancel(finding)
        else:
            name, version = (model.name, model.version) if model else (self.record.model, "")
            parts = [
                messages.describe_outputs(name, version, [], {}),
                self._describe({}, final, ids=True),
            ]
            errors = self.gateway.errors
            # The usual line is the same as on a unary call. A model's own text is not cut here.
            text = errors.text(finding, self.record, for_trailer=not errors.is_plain)
            self._stream.post(self, messages.stream_parts(parts, text))
        if final or self._stream.errors_end_it:
            self.finish(GRPC_STATUS[finding.status].name, finding)

    def finish(self, status: str, error: Finding | None = None) -> None:
        super().finish(status, error)
        if error is not None and self.call is not None and self.call.options.sequence_id:
            self._stream.sequences.failed(self.model.name, self.call.options, error)
        self._stream.finished(self)

    def _submit(self, inputs: list[Tensor], parameters: dict[str, Any]) -> None:
        self.wants_end = parameters.get("triton_enable_empty_final_response") is True
        options = read_options(self.request_id, parameters)
        if not self.model.signature.decoupled:
            self._join_order()
        if options.sequence_id:
            self._stream.sequences.submitted(self.model.name, options, self.reservation)
        self.reservation.stream = self._stream
        self.submit(inputs, options, streaming=True)
        self._stream.submitted(self)

    def _join_order(self) -> None:
        self.held = []
        self._stream.in_order.append(self)

    def _describe(self, parameters: dict[str, Any], final: bool, *, ids: bool) -> bytes:
        parameters = parameters | {"triton_final_response": final}
        if ids:
            parameters |= {"trace_id": self.record.trace_id, "span_id": self.record.span_id}
            self._told_ids = True
        return messages.describe_request(self.request_id, parameters)


class ModelStreamInfer(Rpc):
    is_unary = False

    def __init__(
        self,
        open_streams: set["ModelStreamInfer"],
        gateway: Gateway,
        stream: Http2Stream,
        metadata: Metadata,
    ) -> None:
        super().__init__(gateway, stream, metadata)
        self._open_streams = open_streams
        parent = read_parent(metadata)
        self.parent = parent if ONE_TRACE.encode() in metadata else None
        is_link = parent and not self.parent
        self.link = metadata[b"traceparent"].decode("latin-1").strip()[:55] if is_link else ""
        self.errors_end_it = metadata.get(b"triton_grpc_error") == b"true"
        self._open: dict[_Request, int] = {}  # with the bytes that each is charged
        self._decoding: _Request | None = None  # the next is not read until it is submitted
        self._charged = 0
        self._slot_waits = Usage()  # the part of `_charged` that waits for a sequence slot
        self.sequences = OpenSequences()
        # A stream that runs ahead of its model is made to wait before it has to be refused.
        settings = gateway.settings
        self._max_charged = min(settings.max_model_inflight_bytes, settings.max_inflight_bytes) // 2
        self._max_unread = min(self._max_charged, _STOP_READING_ABOVE_BYTES)
        # As in Triton, models that are not decoupled answer in the order of the requests.
        self.in_order: deque[_Request] = deque()
        # Each unsent message has its request, its size, and whether the budget counts that size.
        self._leaving: deque[tuple[_Request, int, bool]] = deque()
        self._unread = UnreadAnswers()
        self.unwritten = self._unwritten_count = 0
        self._held_bytes = 0  # the part of `unwritten` that waits its turn
        self._has_read_all = False

    def begin(self) -> None:
        self._open_streams.add(self)
        self.outbox.open()  # some clients wait for them before they send
        self.end_if_idle()

    def refuse(self, finding: Finding) -> None:
        recorder = self.gateway.recorder
        record = recorder.begin("grpc_stream", ROUTE, "")
        recorder.end(record, GRPC_STATUS[finding.status].name, finding)
        self.fail(finding, record)
        self._abandon("its stream was refused", "CANCELLED")

    def end_if_idle(self) -> None:
        if self._open or self.is_over:
            return
        if self._has_read_all:
            self.end(status.OK)
        elif self.gateway.draining:
            asyncio.get_running_loop().call_later(_LAST_READ_SECS, self._stop_if_idle)

    def is_reader_behind(self) -> bool:
        """Whether so much is unread that the stream's reading and its queued requests must wait."""
        return self.unwritten - self._held_bytes > self._max_unread

    def count_slot_wait(self, model: str, size: int) -> None:
        self._slot_waits.add(model, size)
        # Reading is resumed on a later turn, because the caller is in the middle of a scheduler.
        if not self._is_reading:
            asyncio.get_running_loop().call_soon(self._pace)

    def check_backlog(self, request: _Request) -> None:
        """Raises Fault if there is no room for another response."""
        limit = self.gateway.settings.max_stream_buffer_bytes
        unread = self.unwritten - self._held_bytes
        # The oldest request's answer is what lets the held ones go.
        waiting = unread if self.in_order and self.in_order[0] is request else self.unwritten
        if waiting <= _BUFFERS_PER_STREAM * limit or self._unwritten_count <= _FEW_MESSAGES:
            return
        why, remedy = "to be read from this gRPC stream", "read faster"
        if unread < self._held_bytes:
            why, remedy = "for an earlier request on this gRPC stream", "use unary calls"
        raise Fault(
            READER_TOO_SLOW(
                f"the responses that wait {why} are more than {_BUFFERS_PER_STREAM} times "
                f"--max-stream-buffer-bytes, which is {limit}",
                f"{remedy}, keep fewer requests open on one stream, or raise the limit",
                model=request.model.name,
                setting="--max-stream-buffer-bytes",
                limit=limit,
            )
        )

    def post(self, request: _Request, message: Outgoing) -> None:
        cost = _cost(message)
        self.unwritten += cost
        self._unwritten_count += 1
        request.unwritten += cost
        if request.held is not None:
            request.held.append(message)
            self._held_bytes += cost
            return
        self._write(request, message, cost)
        if request.unwritten > _PAUSE_ABOVE_BYTES and request.call is not None:
            request.call.pause(True)

    def submitted(self, request: _Request) -> None:
        if not request.done:
            self._open[request] = request.reservation.size
            self._charged += request.reservation.size
        if request is self._decoding:
            self._decoding = None
            self._pace()

    def finished(self, request: _Request) -> None:
        self._charged -= self._open.pop(request, 0)
        if request is self._decoding:
            self._decoding = None
        while self.in_order and (first := self.in_order[0]).done:
            for message in self.in_order.popleft().held or ():
                self._held_bytes -= (cost := _cost(message))
                self._write(first, message, cost)
        self.end_if_idle()
        if not self._is_reading:  # not from here, which may be deep inside a model
            asyncio.get_running_loop().call_soon(self._pace)

    def sent(self) -> None:
        super().sent()
        was_behind = self.is_reader_behind()
        for _ in range(self.outbox.count_gone()):
            request, cost, is_counted = self._leaving.popleft()
            if is_counted:
                self._unread.remove(request.reservation.model, cost)
            self.unwritten -= cost
            self._unwritten_count -= 1
            request.unwritten -= cost
            call = request.call
            if call and call.paused_since_ns and request.unwritten < _PAUSE_ABOVE_BYTES // 2:
                call.pause(False)
        if was_behind and not self.is_reader_behind():
            self.gateway.budget.resume_queues()
        self._pace()

    def closed(self, why: str) -> None:
        self._open_streams.discard(self)
        super().closed(why)
        self._leaving.clear()
        self._unread.release()

    def _accept(self, message: Message, reservation: Reservation | None) -> None:
        request = self._decoding = self._add_request()
        request.accept(message, reservation, self.metadata)
        self._pace()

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

    def _add_request(self) -> _Request:
        request = _Request(self)
        self._open[request] = 0
        return request

    def _pace(self) -> None:
        self.set_reading(
            not (self._decoding or self._has_read_all or self.is_over or self._is_full())
        )

    def _is_full(self) -> bool:
        held, waits = self._charged + self.unwritten - self._held_bytes, self._slot_waits
        has_room = held <= self._max_charged and self.unwritten <= _STOP_READING_ABOVE_BYTES
        if not waits.total:
            return not has_room
        used_share = max(map(self.gateway.budget.slot_wait_share, waits.by_model))
        if has_room and used_share < 1:
            return False
        if self.is_reader_behind() or held - waits.total > self._max_charged // 2:
            return True
        # It is full of requests that wait for slots, and the END that frees one may come next.
        if used_share < _READ_AHEAD_SHARE:
            return False
        # Further requests may be refused, so the stream is read on only if it would otherwise
        # deadlock.
        is_stuck = self._charged == waits.total and self.sequences.any_holds_a_slot(waits.by_model)
        return not is_stuck

    def _write(self, request: _Request, message: Outgoing, cost: int) -> None:
        if self.is_over:
            return
        if isinstance(message, Finding):
            self.fail(message, request.record)
            # Later, so that the request that failed is recorded with its own error.
            why = "another request on its stream failed"
            asyncio.get_running_loop().call_soon(self._abandon, why, "CANCELLED")
        else:
            self.outbox.put(message if cost > _SMALL_BYTES else [b"".join(message)])
            if is_counted := self.unwritten > min(_SMALL_BYTES, self._max_unread):
                self._unread.add(request.reservation, cost)
            self._leaving.append((request, cost, is_counted))

    def _stop_if_idle(self) -> None:
        """Ending with OK would tell the client that what it has sent since was answered too."""
        if not self._open:
            finding = SERVER_STOPPING(
                "the server is stopping, and takes no more requests on this stream",
                "send those that have no answer again, on a new stream",
            )
            self.fail(finding, None)


def _cost(message: Outgoing) -> int:
    return _MESSAGE_OVERHEAD_BYTES + (sum(map(len, message)) if isinstance(message, list) else 0)
