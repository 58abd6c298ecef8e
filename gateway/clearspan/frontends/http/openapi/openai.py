"""The operations of the OpenAI API, and of vLLM's additions to it.

A vLLM model reads these bodies and writes their replies itself, so its version decides the rest of
their fields. The schemas have those that every model takes, or that most callers need.
"""

from dataclasses import replace

from clearspan_engines.protocol.openai import EVENT_STREAM

from ...openai import requests
from .kserve import ERROR_FIELDS
from .operation import JSON, Content, Operation
from .schemas import (
    ANY,
    BOOLEAN,
    BYTES,
    INTEGER,
    NUMBER,
    OBJECT,
    STRING,
    Schema,
    array,
    either,
    extended,
    from_struct,
    nullable,
    record,
    text,
)

_DETAIL = {"message": STRING, "type": STRING, "param": nullable(STRING)} | ERROR_FIELDS
ERROR = record("OpenAiError", {"error": record("OpenAiErrorDetail", _DETAIL)})

_MORE = "A vLLM model takes every option that `vllm serve` takes, and may answer with more fields."
_STREAMS = (
    f"{_MORE} With `stream`, the answer is events, and its schema is that of each one's `data`."
)
_MODEL = {"model": text("It may be left out if only one model serves this API.")}
_TEXTS = either(STRING, array(ANY))
_DONE = STRING | {"const": "[DONE]"}
_TOOL_CALLS = {"tool_calls": nullable(array(OBJECT))}
_MESSAGE = record(
    "ChatMessage",
    {"role": STRING},
    {"content": nullable(either(STRING, array(OBJECT))), "tool_call_id": STRING} | _TOOL_CALLS,
)
_GENERATION = _MODEL | {
    "stream_options": nullable(record("StreamOptions", {}, {"include_usage": BOOLEAN})),
    "response_format": nullable(
        record(
            "ResponseFormat",
            {"type": text("`text`, `json_object` or `json_schema`.")},
            {"json_schema": OBJECT},
        )
    ),
}
_CHAT_REQUEST = extended(
    "ChatRequest",
    from_struct("", requests.ChatBody, messages=array(_MESSAGE), **_GENERATION),
    {},
    {"tools": array(OBJECT), "tool_choice": either(STRING, OBJECT)},
)
_USAGE = record(
    "Usage",
    {"prompt_tokens": INTEGER, "total_tokens": INTEGER},
    {"completion_tokens": nullable(INTEGER)},
)
_MODEL_CARD = record(
    "ModelCard",
    {"id": STRING, "object": STRING, "created": INTEGER, "owned_by": STRING},
    {"parent": text("The model that an adapter belongs to.")},
)


def _completion(title: str, content: Schema) -> Schema:
    choice = record(
        f"{title}Choice",
        {"index": INTEGER} | content,
        {"logprobs": nullable(OBJECT), "finish_reason": nullable(STRING)},
    )
    head = {"id": STRING, "object": STRING, "created": INTEGER, "model": STRING}
    return record(title, head | {"choices": array(choice)}, {"usage": nullable(_USAGE)})


def _whole_or_events(whole: Schema, chunk: Schema) -> Content:
    return {JSON: whole, EVENT_STREAM: either(chunk, ERROR, _DONE)}


def _results(title: str, key: str, item: Schema) -> Content:
    items = array(record(f"{title}Item", {"index": INTEGER} | item, {"object": STRING}))
    optional = {"id": STRING, "object": STRING, "created": INTEGER}
    return {JSON: record(title, {"model": STRING, key: items, "usage": _USAGE}, optional)}


def _task(
    id: str, summary: str, response: Content, required: Schema, optional: Schema
) -> Operation:
    request = record(f"{id.capitalize()}Request", required, _MODEL | optional)
    return Operation(id, summary, response, {JSON: request}, description=_MORE)


def _audio(id: str, summary: str) -> Operation:
    options = {"language": STRING, "prompt": STRING, "response_format": STRING, "stream": BOOLEAN}
    form = record("AudioRequest", {"file": BYTES}, _MODEL | options)
    response = _whole_or_events(either(record("AudioText", {"text": STRING}), STRING), OBJECT)
    return Operation(id, summary, response, {"multipart/form-data": form}, description=_STREAMS)


_COMPLETION = _completion("Completion", {"text": STRING})
_DELTA = record("ChatDelta", {}, dict.fromkeys(("role", "content"), nullable(STRING)) | _TOOL_CALLS)
_RERANK = _task(
    "rerank",
    "Rank documents by their relevance to a query",
    _results("Reranking", "results", {"document": OBJECT, "relevance_score": NUMBER}),
    {"query": either(STRING, OBJECT), "documents": _TEXTS},
    {"top_n": INTEGER},
)
_SCORE = _task(
    "score",
    "Score pairs of texts",
    _results("Scores", "data", {"score": NUMBER}),
    {},
    {"queries": _TEXTS, "documents": _TEXTS},
)
_RESPONSE = record(
    "ModelResponse", {"id": STRING, "object": STRING, "model": STRING, "output": array(OBJECT)}
)
OPERATIONS = {
    "GET /v1/models": Operation(
        "listModels",
        "List the models that serve the OpenAI API",
        {JSON: record("ModelList", {"object": STRING, "data": array(_MODEL_CARD)})},
    ),
    "GET /v1/models/{name}": Operation(
        "getModel",
        "Get one model of the OpenAI API",
        {JSON: _MODEL_CARD},
        parameters={"name": "A name that GET /v1/models lists. It may hold slashes."},
    ),
    "POST /v1/chat/completions": Operation(
        "createChatCompletion",
        "Continue a chat",
        _whole_or_events(
            _completion("ChatCompletion", {"message": _MESSAGE}),
            _completion("ChatCompletionChunk", {"delta": _DELTA}),
        ),
        {JSON: _CHAT_REQUEST},
        description=_STREAMS,
    ),
    "POST /v1/completions": Operation(
        "createCompletion",
        "Continue a text",
        _whole_or_events(_COMPLETION, _COMPLETION),
        {
            JSON: from_struct(
                "CompletionRequest", requests.CompletionBody, prompt=_TEXTS, **_GENERATION
            )
        },
        description=_STREAMS,
    ),
    "POST /v1/responses": Operation(
        "createResponse",
        "Generate a response, as in OpenAI's Responses API",
        _whole_or_events(_RESPONSE, record("ModelResponseEvent", {"type": STRING})),
        {
            JSON: record(
                "ModelResponseRequest",
                {"input": _TEXTS},
                _MODEL
                | {"instructions": STRING, "max_output_tokens": INTEGER}
                | {"stream": BOOLEAN, "tools": array(OBJECT)},
            )
        },
        description=_STREAMS,
    ),
    "POST /v1/embeddings": Operation(
        "createEmbeddings",
        "Embed texts",
        _results("Embeddings", "data", {"embedding": either(array(NUMBER), STRING)}),
        {JSON: from_struct("EmbeddingRequest", requests.EmbeddingBody, **_MODEL)},
        description=_MORE,
    ),
    "POST /v1/audio/transcriptions": _audio("transcribe", "Transcribe speech"),
    "POST /v1/audio/translations": _audio("translate", "Translate speech into English text"),
    "POST /rerank": _RERANK,
    "POST /v1/rerank": replace(_RERANK, id="rerankV1"),
    "POST /v2/rerank": replace(_RERANK, id="rerankV2"),
    "POST /score": _SCORE,
    "POST /v1/score": replace(_SCORE, id="scoreV1"),
    "POST /classify": _task(
        "classify",
        "Classify texts",
        _results("Classes", "data", {"label": nullable(STRING), "probs": array(NUMBER)}),
        {},
        {"input": _TEXTS, "messages": array(_MESSAGE)},
    ),
    "POST /tokenize": _task(
        "tokenize",
        "Turn a prompt or a chat into tokens",
        {
            JSON: record(
                "Tokens", {"count": INTEGER, "max_model_len": INTEGER, "tokens": array(INTEGER)}
            )
        },
        {},
        {"prompt": text("Send this or `messages`."), "messages": array(_MESSAGE)},
    ),
    "POST /detokenize": _task(
        "detokenize",
        "Turn tokens into text",
        {JSON: record("DetokenizedText", {"prompt": STRING})},
        {"tokens": array(INTEGER)},
        {},
    ),
}
