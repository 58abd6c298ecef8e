"""POST /v1/completions, /v1/chat/completions and /v1/embeddings."""

import re
from collections.abc import Callable
from typing import Any, cast

from clearspan_engines.findings.finding import Finding
from clearspan_engines.protocol.frames import Response
from clearspan_engines.protocol.tensors import Tensor, total_bytes

from ...transport.http1.body import Body, Chunks
from ..kserve_http.exchanges import GenerateStream, HttpExchange, HttpRoute
from ..kserve_http.infer_format import DecodedRequest
from ..offload import compute, unwrap
from . import replies, requests
from .errors import openai_error
from .tensors import input_tensors

_MODEL_FIELD = re.compile(rb'"model"\s*:\s*"([^"]+)"')
_SEARCHED_BYTES = 4 << 10


class _OpenAiExchange(GenerateStream):
    """A request whose body says which model is meant, and whether the reply is a stream."""

    read_request: Callable[[dict[str, Any]], requests.CompletionRequest]
    reply_type: type[replies.OpenAiReply]

    def write_response(self, outputs: list[Tensor] | None, response: Response) -> None:
        writer = GenerateStream if self.streaming else HttpExchange
        writer.write_response(self, outputs, response)

    def _likely_model(self, chunks: Chunks) -> str:
        # The body is not parsed yet, so this looks for `"model"` near its two ends. After a wrong
        # guess, the request merely waits in another offload queue.
        ends = bytes(chunks[0][:_SEARCHED_BYTES] + chunks[-1][-_SEARCHED_BYTES:])
        match = _MODEL_FIELD.search(ends)
        return match[1].decode(errors="replace") if match else ""

    def _read(self, body: bytes) -> DecodedRequest:
        settings = self.context.settings
        name, user, read = compute(
            len(body), requests.read_body, body, self.read_request, settings.max_json_depth
        )
        if settings.client_openai_user and not self.record.client:
            self.record.client = self.context.origins.name(user)
        # The reply's id is also the request's, so `clearspan why` takes it.
        self._find_model(name, f"{self.reply_type.id_prefix}-{self.record.span_id}")
        request = unwrap(read)
        self.streaming = request.streams
        created = self.record.wall_ns // 10**9
        self._reply = self.reply_type(request, self.signature.model, self.request_id, created)
        return DecodedRequest(input_tensors(self.signature, request.inputs), {}, {}, False)

    def _encode(self, outputs: list[Tensor], response: Response) -> Body:
        return [compute(total_bytes(outputs), replies.write_whole, self._reply, outputs)]

    def _events(self, outputs: list[Tensor] | None, response: Response) -> bytes:
        reply, outputs = cast(replies.CompletionReply, self._reply), outputs or []
        events, self._reply = compute(
            total_bytes(outputs), replies.write_events, reply, outputs, response.final
        )
        return events

    def _error_reply(self, finding: Finding) -> tuple[bytes, bytes]:
        # OpenAI's clients read the body of any failed request as JSON.
        return HttpExchange._error_reply(self, finding)

    def _error_document(self, finding: Finding) -> dict[str, Any]:
        return openai_error(finding, self.record, self.context.errors)

    def _trace_headers(self) -> bytes:
        return super()._trace_headers() + b"x-request-id: %b\r\n" % self.record.span_id.encode()


class _CompletionExchange(_OpenAiExchange):
    read_request = staticmethod(requests.read_completion)
    reply_type = replies.CompletionReply


class _ChatExchange(_OpenAiExchange):
    read_request = staticmethod(requests.read_chat)
    reply_type = replies.ChatReply


class _EmbeddingExchange(_OpenAiExchange):
    read_request = staticmethod(requests.read_embedding)
    reply_type = replies.EmbeddingReply


ROUTES = {
    path.encode(): HttpRoute(exchange, path, "", "")
    for path, exchange in (
        ("/v1/completions", _CompletionExchange),
        ("/v1/chat/completions", _ChatExchange),
        ("/v1/embeddings", _EmbeddingExchange),
    )
}
