"""POST /v1/completions, /v1/chat/completions and /v1/embeddings."""

from collections.abc import Callable
from typing import Any, cast

import msgspec

from clearspan_engines.contract.findings import Finding
from clearspan_engines.contract.frames import Response
from clearspan_engines.contract.tensors import Tensor

from ..http import generate_format
from ..http.body import Body
from ..http.exchanges import GenerateStream, HttpExchange, Route
from ..http.infer_format import Decoded
from . import replies, requests
from .errors import openai_error
from .tensors import input_tensors

_encode = msgspec.json.Encoder().encode


class _OpenAiExchange(GenerateStream):
    """Only the body says which model is meant, and whether the reply is a stream."""

    read_order: Callable[[dict[str, Any]], requests.Order]
    reply_type: type[replies.Reply]

    def write_response(self, outputs: list[Tensor] | None, response: Response) -> None:
        if not self.streaming:
            HttpExchange.write_response(self, outputs, response)
            return
        reply = cast(replies.Completion, self._reply)
        for chunk in reply.chunks(outputs or []):
            self._write_event(_encode(chunk))
        if response.final:
            if self._order.streams_usage:
                self._write_event(_encode(reply.usage_chunk()))
            self._write_event(b"[DONE]")
            self._end(None)

    def _read(self, body: bytes) -> Decoded:
        fields = generate_format.read_fields(body, self.gateway.settings.max_json_depth)
        # The reply's id is also the request's, so `clearspan why` takes it.
        request_id = f"{self.reply_type.id_prefix}-{self.record.span_id}"
        self._find_model(requests.model_name(fields), request_id)
        order = self._order = self.read_order(fields)
        self.streaming = order.streams
        created = self.record.wall_ns // 10**9
        self._reply = self.reply_type(order, self.model.name, self.request_id, created)
        return Decoded(input_tensors(self.model.signature, order.inputs), {}, {}, False)

    def _encode(self, outputs: list[Tensor], response: Response) -> Body:
        return [_encode(self._reply.whole(outputs))]

    def _error_document(self, finding: Finding) -> dict[str, Any]:
        return openai_error(finding, self.record)

    def _id_headers(self) -> bytes:
        return super()._id_headers() + b"x-request-id: %b\r\n" % self.record.span_id.encode()


class _Completions(_OpenAiExchange):
    read_order = staticmethod(requests.read_completion)
    reply_type = replies.Completion


class _Chat(_OpenAiExchange):
    read_order = staticmethod(requests.read_chat)
    reply_type = replies.Chat


class _Embeddings(_OpenAiExchange):
    read_order = staticmethod(requests.read_embedding)
    reply_type = replies.Embeddings


ROUTES = {
    path.encode(): Route(exchange, path, "", "")
    for path, exchange in (
        ("/v1/completions", _Completions),
        ("/v1/chat/completions", _Chat),
        ("/v1/embeddings", _Embeddings),
    )
}
