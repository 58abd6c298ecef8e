"""The output tensors of Triton's vLLM backend, as OpenAI's reply bodies."""

import base64
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from clearspan_engines.protocol.llm import UNFINISHED
from clearspan_engines.protocol.tensors import Tensor, to_array, unpack_elements

from ...tracing.schema import Document
from ..kserve_http.generate_format import event
from .requests import CompletionRequest


class _Logprob(msgspec.Struct):
    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


_read_logprobs = msgspec.json.Decoder(list[dict[int, _Logprob]] | None).decode


class OpenAiReply:
    """Builds one request's reply a response at a time, and keeps the token counts between them."""

    def __init__(self, request: CompletionRequest, model: str, id: str, created: int) -> None:
        self._request = replace(request, inputs={})  # A reply has no use for the prompt.
        self._model = model
        self._id = id
        self._created = created
        self._input_tokens = self._output_tokens = 0

    def whole(self, outputs: list[Tensor]) -> Document:
        """Make the body of a reply that is not streamed."""
        raise NotImplementedError

    def _read(self, outputs: list[Tensor]) -> dict[str, list[Any]]:
        """Unpack a response's outputs into lists by name, and count its tokens."""
        values: dict[str, list[Any]] = {
            tensor.name: unpack_elements(tensor.data)
            if tensor.datatype == "BYTES"
            else to_array(tensor).ravel().tolist()
            for tensor in outputs
        }
        self._input_tokens = sum(values.get("num_input_tokens", ())) or self._input_tokens
        self._output_tokens += sum(values.get("num_output_tokens", ()))
        return values


class EmbeddingReply(OpenAiReply):
    """The reply of /v1/embeddings."""

    def whole(self, outputs: list[Tensor]) -> Document:
        vectors = self._read(outputs).get("text_output", ())
        return {
            "object": "list",
            "model": self._model,
            "data": [
                {"object": "embedding", "index": index, "embedding": self._vector(text)}
                for index, text in enumerate(vectors)
            ],
            "usage": {"prompt_tokens": self._input_tokens, "total_tokens": self._input_tokens},
        }

    def _vector(self, text: bytes) -> Any:
        numbers = msgspec.json.decode(text, type=list[float])
        if self._request.as_base64:
            return base64.b64encode(np.array(numbers, "<f4").tobytes()).decode()
        return numbers


class CompletionReply(OpenAiReply):
    """The reply of /v1/completions, whole or in chunks."""

    _whole_object = _chunk_object = "text_completion"

    def __init__(self, request: CompletionRequest, model: str, id: str, created: int) -> None:
        super().__init__(request, model, id, created)
        self._begun: set[int] = set()
        self._finished: set[int] = set()
        self._offsets: defaultdict[int, int] = defaultdict(int)

    def whole(self, outputs: list[Tensor]) -> Document:
        return self._document(self._whole_object, list(self._choices(outputs)), self._usage())

    def chunks(self, outputs: list[Tensor], final: bool) -> Iterator[Document]:
        """Yield a chunk for each choice, since many clients read only a chunk's first choice."""
        for choice in self._choices(outputs):
            yield self._document(self._chunk_object, [choice], None)
        if final and self._request.streams_usage:
            yield self._document(self._chunk_object, [], self._usage())

    def _choices(self, outputs: list[Tensor]) -> Iterator[Document]:
        values = self._read(outputs)
        reasons, logprobs = values.get("finish_reason"), values.get("logprobs")
        for index, text in enumerate(values.get("text_output", ())):
            reason = reasons[index].decode() if reasons else UNFINISHED
            positions = _read_logprobs(logprobs[index]) if logprobs else None
            ends = reason != UNFINISHED
            if index in self._finished or (
                self._request.streams and not (text or positions or ends)
            ):
                continue
            if ends:
                self._finished.add(index)
            yield {
                "index": index,
                **self._content(index, text.decode(errors="replace")),
                "logprobs": None if positions is None else self._logprobs(index, positions),
                "finish_reason": reason if ends else None,
            }
            self._begun.add(index)

    def _content(self, index: int, text: str) -> Document:
        return {"text": text}

    def _logprobs(self, index: int, positions: list[dict[int, _Logprob]]) -> Document:
        sampled = [_sampled(position) for position in positions]
        offsets = []
        for entry in sampled:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(entry.decoded_token or "")
        return {
            "tokens": [entry.decoded_token or "" for entry in sampled],
            "token_logprobs": [entry.logprob for entry in sampled],
            "top_logprobs": [
                {entry.decoded_token or "": entry.logprob for entry in position.values()}
                for position in positions
            ],
            "text_offset": offsets,
        }

    def _usage(self) -> Document:
        return {
            "prompt_tokens": self._input_tokens,
            "completion_tokens": self._output_tokens,
            "total_tokens": self._input_tokens + self._output_tokens,
        }

    def _document(self, kind: str, choices: list[Document], usage: Document | None) -> Document:
        return {
            "id": self._id,
            "object": kind,
            "created": self._created,
            "model": self._model,
            "choices": choices,
            "usage": usage,
        }


class ChatReply(CompletionReply):
    """The reply of /v1/chat/completions, which differs in how a choice is written."""

    _whole_object, _chunk_object = "chat.completion", "chat.completion.chunk"

    def _content(self, index: int, text: str) -> Document:
        role = {} if index in self._begun else {"role": "assistant"}
        return {"delta" if self._request.streams else "message": role | {"content": text}}

    def _logprobs(self, index: int, positions: list[dict[int, _Logprob]]) -> Document:
        content = []
        for position in positions:
            likeliest = sorted(position.values(), key=lambda entry: -entry.logprob)
            top = [_token(entry) for entry in likeliest[: self._request.top_logprobs]]
            content.append(_token(_sampled(position)) | {"top_logprobs": top})
        return {"content": content}


def write_whole(reply: OpenAiReply, outputs: list[Tensor]) -> bytes:
    return msgspec.json.encode(reply.whole(outputs))


def write_events(
    reply: CompletionReply, outputs: list[Tensor], final: bool
) -> tuple[bytes, CompletionReply]:
    """Return one response's events and the updated reply, since a helper process gets a copy."""
    events = [event(msgspec.json.encode(chunk)) for chunk in reply.chunks(outputs, final)]
    return b"".join([*events, event(b"[DONE]")] if final else events), reply


def _sampled(position: dict[int, _Logprob]) -> _Logprob:
    return next(iter(position.values()))  # vLLM puts the sampled token first.


def _token(entry: _Logprob) -> Document:
    text = entry.decoded_token or ""
    return {"token": text, "logprob": entry.logprob, "bytes": list(text.encode())}
