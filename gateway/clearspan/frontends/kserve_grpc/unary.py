"""ModelInfer: one request and one response."""

from time import monotonic_ns
from typing import Any

from clearspan_engines.findings.finding import Finding
from clearspan_engines.protocol.frames import Response
from clearspan_engines.protocol.tensors import Tensor

from ...tracing.relay import format_tokens, models_run
from ...tracing.stage_times import server_timing
from ...transport.grpc.reader import Message
from ...transport.http2.session import HeaderFields
from ...transport.http2.streams import Http2Stream, Piece
from ..admission import REQUEST_OVERHEAD_BYTES, Reservation, UnreadAnswers
from ..exchange import FrontendContext
from ..inference import read_options, read_parent
from . import messages, status
from .exchange import SERVICE, GrpcExchange
from .rpc import Metadata, Rpc

ROUTE = f"{SERVICE}/ModelInfer"


class _UnaryExchange(GrpcExchange):
    __slots__ = ("_rpc",)

    def __init__(self, rpc: "ModelInfer") -> None:
        context, metadata = rpc.context, rpc.metadata
        record = context.core.begin("grpc", ROUTE, "", read_parent(metadata))
        super().__init__(context, record, context.origins.read(metadata, is_grpc=True))
        self.record.deadline_ns = rpc.deadline_ns
        self._rpc = rpc

    def write_response(self, outputs: list[Tensor] | None, response: Response) -> None:
        outputs, signature = outputs or [], self.signature
        parts: list[Piece] = [
            messages.encode_metadata(signature.model, signature.version, outputs, self.requested)
        ]
        if self.request_id or response.parameters:
            parts.append(messages.encode_parameters(self.request_id, response.parameters))
        parts += messages.raw_contents(outputs, self.requested)
        self._rpc.outbox.put(parts)
        self._end(status.success(self.record))
        if (size := sum(map(len, parts))) > REQUEST_OVERHEAD_BYTES:
            self._rpc.unread = UnreadAnswers()
            self._rpc.unread.add(self.reservation, size)
        self.finish("OK")

    def write_error(self, finding: Finding, *, final: bool) -> None:
        self._end(status.failure(finding, self.record, self.context.errors))
        self.finish(status.GRPC_STATUS[finding.status].name, finding)

    def _end(self, trailers: HeaderFields) -> None:
        if self.context.settings.server_timing:
            trailers += ((b"server-timing", server_timing(self.record, monotonic_ns())),)
        if self.record.caller:
            trailers = status.with_tokens(trailers, format_tokens(self.record))
            trailers = status.with_served_by(trailers, models_run(self.record))
        self._rpc.end(trailers)

    def _submit(self, inputs: list[Tensor], parameters: dict[str, Any]) -> None:
        options = read_options(self.request_id, parameters)
        self.submit(inputs, options, streaming=False, deadline_ns=self._rpc.deadline_ns)


class ModelInfer(Rpc):
    """One ModelInfer call. Its trace begins with its headers, before the message has arrived."""

    unread: UnreadAnswers | None = None  # This counts a large answer until the client has read it.

    def __init__(self, context: FrontendContext, stream: Http2Stream, metadata: Metadata) -> None:
        super().__init__(context, stream, metadata)
        self._request = _UnaryExchange(self)

    def refuse(self, finding: Finding) -> None:
        self._request.fail(finding)

    def closed(self, why: str) -> None:
        super().closed(why)
        if self.unread is not None:
            self.unread.release()
        del self._request  # This breaks the reference cycle, so that both are freed at once.

    def _accept(self, message: Message, reservation: Reservation | None) -> None:
        self._request.accept(message, reservation, self.metadata)

    def _refuse_message(self, finding: Finding, model: str, request_id: str) -> None:
        self._request.identify(model, request_id)
        self._request.fail(finding)

    def _abandon(self, why: str, code: str) -> None:
        self._request.abandon(why, code)
