"""The POST routes of the OpenAI API."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from clearspan_engines.findings.finding import Finding
from clearspan_engines.protocol.frames import Response
from clearspan_engines.protocol.openai import OPENAI_ROUTES
from clearspan_engines.protocol.tensors import Tensor, total_bytes

from ...transport.http1.body import Body, Chunks
from ..kserve_http.exchanges import GenerateStream, HttpExchange, HttpRoute
from ..kserve_http.infer_format import DecodedRequest
from ..offload import compute
from . import replies, requests
from .addressing import bad_model_field, read_form_addressing, read_json_addressing
from .errors import openai_error
from .passthrough import PassthroughReply
from .tensors import input_tensors, route_unsupported, takes_whole_requests

_MODEL_FIELD = re.compile(rb'"model"\s*:\s*"([^"]+)"')
_SEARCHED_BYTES = 4 << 10


class _Translation(NamedTuple):
    read_request: Callable[[dict[str, Any]], requests.CompletionRequest]
    reply_type: type[replies.OpenAiReply]


# Only these routes can be served by a model that does not take whole requests.
_TRANSLATIONS = {
    "/v1/completions": _Translation(requests.read_completion, replies.CompletionReply),
    "/v1/chat/completions": _Translation(requests.read_chat, replies.ChatReply),
    "/v1/embeddings": _Translation(requests.read_embedding, replies.EmbeddingReply),
}


class _OpenAiExchange(GenerateStream):
    """A request whose body says which model is meant, and whether the reply is a stream."""

    _passthrough: PassthroughReply | None = None

    def write_response(self, outputs: list[Tensor] | None, response: Response) -> None:
        if (reply := self._passthrough) is None:
            writer = GenerateStream if self.streaming else HttpExchange
            writer.write_response(self, outputs, response)
            return
        reply.add(outputs, response)
        if reply.is_stream:
            self._write_events(reply.take(final=response.final), final=response.final)
        elif response.final:
            body = reply.take(final=True)
            HttpExchange.write_response(self, [Tensor("", "UINT8", (len(body),), body)], response)

    def has_alias_resolved(self) -> bool:
        return self.context.core.resolve_openai_name(self.record.model) != self.record.model

    def _likely_model(self, chunks: Chunks) -> str:
        # The body is not parsed yet, so this looks for `"model"` near its two ends. After a wrong
        # guess, the request merely waits in another offload queue.
        ends = bytes(chunks[0][:_SEARCHED_BYTES] + chunks[-1][-_SEARCHED_BYTES:])
        match = _MODEL_FIELD.search(ends)
        name = match[1].decode(errors="replace") if match else ""
        return name and self.context.core.resolve_openai_name(name)

    def _read(self, body: bytes) -> DecodedRequest:
        path, settings = self._headers.route.template, self.context.settings
        route, content_type = OPENAI_ROUTES[path], self._headers.raw.get(b"content-type", b"")
        if route.takes_form:
            asked, user = compute(len(body), read_form_addressing, body, content_type)
        else:
            asked, user = compute(len(body), read_json_addressing, body, settings.max_json_depth)
        if settings.client_openai_user and not self.record.client:
            self.record.client = self.context.origins.name(user)
        if not (name := self.context.core.resolve_openai_name(asked)):
            raise bad_model_field("is missing")
        # The reply's id is also the request's, so `clearspan why` takes it.
        self._find_model(name, route.id_prefix + self.record.span_id)
        if takes_whole_requests(self.signature):
            self._passthrough = PassthroughReply()
            inputs: dict[str, bool | bytes] = {
                "text_input": b"",
                "openai_route": path.encode(),
                "openai_request": body,
            }
            if route.takes_form:
                inputs["openai_content_type"] = content_type
        else:
            inputs = self._translate(path, body, asked or name)
        return DecodedRequest(input_tensors(self.signature, inputs), {}, {}, False)

    def _translate(self, path: str, body: bytes, model: str) -> dict[str, bool | bytes]:
        if path not in _TRANSLATIONS:
            raise route_unsupported(self.signature, path)
        read_request, reply_type = _TRANSLATIONS[path]
        max_depth = self.context.settings.max_json_depth
        request = compute(len(body), requests.read_body, body, read_request, max_depth)
        self.streaming = request.streams
        self._reply = reply_type(request, model, self.request_id, self.record.wall_ns // 10**9)
        return request.inputs

    def _encode(self, outputs: list[Tensor], response: Response) -> Body:
        if self._passthrough is not None:
            return [outputs[0].data]
        return [compute(total_bytes(outputs), replies.write_whole, self._reply, outputs)]

    def _content_type(self, body: Body) -> bytes:
        reply = self._passthrough
        return super()._content_type(body) if reply is None else reply.content_type_line

    def _note_json(self, tensors: list[Tensor], since_ns: int, *, is_input: bool) -> None:
        if self._passthrough is None:  # Otherwise no tensor is converted.
            super()._note_json(tensors, since_ns, is_input=is_input)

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
        given = self.record.header_id
        id = given if given and given.isascii() and given.isprintable() else self.record.span_id
        return super()._trace_headers() + b"x-request-id: %b\r\n" % id.encode()


ROUTES = {path.encode(): HttpRoute(_OpenAiExchange, path, "", "") for path in OPENAI_ROUTES}
