"""OpenAI's request bodies, as the tensors of Triton's vLLM backend."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from clearspan_engines.findings.catalogue.llms import OPTION_UNSUPPORTED
from clearspan_engines.findings.finding import Fault, near_match
from clearspan_engines.protocol.openai import HARMLESS_OPTIONS, NO_OP_VALUES

from ...transport.refusals import malformed
from ..json_codec.documents import build_values, compact, is_raw_object, read_fields

T = TypeVar("T", bound=Struct)

_Choices = Annotated[int, Meta(ge=1, le=128)]
_TopLogprobs = Annotated[int, Meta(ge=0)]
# These lists can be long, and the engine checks their elements, so they are passed on as text.
_PASSED_ON = ("messages", "input")
# These say how to use tools, so they ask for nothing while a request may have none.
_NO_OP_VALUES = NO_OP_VALUES | {
    "parallel_tool_calls": (False, True),
    "tool_choice": ("none", "auto"),
}


class _StreamOptions(Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None  # This only pads chunks, to hide their sizes.


class _JsonSchema(Struct, forbid_unknown_fields=True):
    schema: dict[str, Any]
    # These three change nothing, because the schema is always enforced.
    name: str = ""
    description: str | None = None
    strict: bool | None = None


class _ResponseFormat(Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None


class _SamplingOptions(Struct, kw_only=True):
    """The options that vLLM takes as they are. It checks their ranges."""

    n: _Choices = 1
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    logit_bias: dict[str, float] | None = None
    # The rest are vLLM's own, which clients send through `extra_body`.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    stop_token_ids: list[int] | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    structured_outputs: dict[str, Any] | None = None
    lora_name: str | None = None


class _GenerationBody(_SamplingOptions, kw_only=True):
    model: str = ""
    stream: bool = False
    stream_options: _StreamOptions | None = None
    response_format: _ResponseFormat | None = None
    user: str = ""  # This may name the client, and does not reach the model.


class CompletionBody(_GenerationBody, kw_only=True):
    """The body of POST /v1/completions."""

    prompt: Any
    logprobs: _TopLogprobs | None = None


class ChatBody(_GenerationBody, kw_only=True):
    """The body of POST /v1/chat/completions."""

    messages: list[Any]  # The engine checks each message.
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: _TopLogprobs | None = None


class EmbeddingBody(Struct, kw_only=True):
    """The body of POST /v1/embeddings."""

    model: str = ""
    input: str | list[Any]
    dimensions: int | None = None
    encoding_format: Literal["float", "base64"] = "float"
    user: str = ""


@dataclass
class CompletionRequest:
    """A decoded request: the value of each of the model's inputs, and the form of the reply."""

    inputs: dict[str, bool | bytes]
    streams: bool = False
    streams_usage: bool = False
    top_logprobs: int | None = None  # None asks for no logprobs at all.
    as_base64: bool = False


def read_body(
    body: bytes, read_request: Callable[[dict[str, Any]], CompletionRequest], max_depth: int
) -> CompletionRequest:
    """Decode a body with one of the `read_` functions below. Raises Fault."""
    fields = read_fields(body, max_depth)
    for key in _PASSED_ON:
        if type(value := fields.get(key)) is Raw and not is_raw_object(value):
            # A list of one Raw, which holds all the elements, is encoded as the list that was sent.
            fields[key] = [Raw(memoryview(compact(value))[1:-1])]
    return read_request(build_values(fields))


def read_completion(fields: dict[str, Any]) -> CompletionRequest:
    request = _convert(fields, CompletionBody)
    prompt = request.prompt
    if isinstance(prompt, list) and len(prompt) == 1:
        (prompt,) = prompt
    if not isinstance(prompt, str):
        raise _unsupported("prompt", "other than one string", "send each prompt as text, by itself")
    max_tokens = 16 if request.max_tokens is None else request.max_tokens  # OpenAI defaults to 16.
    return _generation(request, {"text_input": prompt.encode()}, max_tokens, request.logprobs)


def read_chat(fields: dict[str, Any]) -> CompletionRequest:
    request = _convert(fields, ChatBody)
    if request.top_logprobs and not request.logprobs:
        hint = 'add `"logprobs": true`'
        raise malformed("`top_logprobs` needs `logprobs`", hint, parameter="top_logprobs")
    limits = {request.max_tokens, request.max_completion_tokens} - {None}
    if len(limits) > 1:
        message = "`max_tokens` and `max_completion_tokens` disagree"
        raise malformed(message, "send one of them", parameter="max_tokens")
    return _generation(
        request,
        {"text_input": b"", "messages": msgspec.json.encode(request.messages)},
        next(iter(limits), None),  # None allows as many tokens as the context has room for.
        (request.top_logprobs or 0) if request.logprobs else None,
    )


def read_embedding(fields: dict[str, Any]) -> CompletionRequest:
    request = _convert(fields, EmbeddingBody)
    pooling = {} if request.dimensions is None else {"dimensions": [request.dimensions]}
    document = msgspec.json.encode({"input": request.input, "pooling_params": pooling})
    return CompletionRequest(
        {"text_input": b"", "embedding_request": document, "return_num_input_tokens": True},
        as_base64=request.encoding_format == "base64",
    )


def _unsupported(option: str, detail: str, hint: str) -> Fault:
    message = " ".join(filter(None, (f"the option `{option[:200]}`", detail, "is not supported")))
    return Fault(OPTION_UNSUPPORTED(message, hint, parameter=option[:200]))


def _convert(fields: dict[str, Any], form: type[T]) -> T:
    """Validate the fields as a `form`, and refuse any option that would be ignored."""
    given = {k: v for k, v in fields.items() if v is not None and k not in HARMLESS_OPTIONS}
    for key, value in given.items():
        if key not in form.__struct_fields__ and value not in _NO_OP_VALUES.get(key, ()):
            meant = key not in _NO_OP_VALUES and near_match(key, form.__struct_fields__)
            raise _unsupported(key, "", f"did you mean `{meant}`?" if meant else "leave it out")
    try:
        return msgspec.convert(given, form)
    except msgspec.ValidationError as error:
        _, at, path = str(error).rpartition(" - at `$.")
        raise malformed(
            f"the JSON body does not have the right form: {error}",
            "docs/llm.md lists the options",
            parameter=path.rstrip("`") if at else None,
        ) from None


def _generation(
    request: _GenerationBody,
    prompt: dict[str, bool | bytes],
    max_tokens: int | None,
    top_logprobs: int | None,
) -> CompletionRequest:
    if request.stream_options and not request.stream:
        hint = 'add `"stream": true`'
        raise malformed("`stream_options` needs `stream`", hint, parameter="stream_options")
    given = {key: getattr(request, key) for key in _SamplingOptions.__struct_fields__}
    given |= {"logprobs": top_logprobs, "structured_outputs": _structured_outputs(request)}
    sampling = {key: value for key, value in given.items() if value is not None}
    inputs: dict[str, bool | bytes] = {
        **prompt,
        "sampling_parameters": msgspec.json.encode(sampling | {"max_tokens": max_tokens}),
        "stream": request.stream,
        "exclude_input_in_output": True,
        "return_finish_reason": True,
        "return_num_input_tokens": True,
        "return_num_output_tokens": True,
    }
    if top_logprobs is not None:
        inputs["return_logprobs"] = True
    streams_usage = bool(request.stream_options and request.stream_options.include_usage)
    return CompletionRequest(inputs, request.stream, streams_usage, top_logprobs)


def _structured_outputs(request: _GenerationBody) -> str | None:
    """Encode the output's constraint as a JSON string, as Triton's vLLM backend takes it."""
    structure, form = request.structured_outputs, request.response_format
    if form is not None and form.type != "text":
        if structure is not None:
            message = "`response_format` and `structured_outputs` are both set"
            raise malformed(message, "send one of them", parameter="response_format")
        if form.type == "json_object":
            structure = {"json_object": True}
        elif form.json_schema is not None:
            structure = {"json": form.json_schema.schema}
        else:
            hint = 'add `"json_schema": {"schema": {...}}`'
            raise malformed("`response_format` has no schema", hint, parameter="response_format")
    return None if structure is None else msgspec.json.encode(structure).decode()
