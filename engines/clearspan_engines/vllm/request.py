"""Reads a call's tensors and parameters. None of this needs vLLM."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from ..sdk import Array, Parameters, WorkerCall, name_list, near_match
from ..sdk.llm import OUTPUTS

Text = str | list[int]  # A text may be given as its token ids.

_MAX_TEXTS = 2048  # This is OpenAI's limit. Each text becomes a request in the engine.
_PAUSE_SECS = 0.02


class Unacceptable(Exception):
    """The request is at fault. `problem` never quotes a prompt, since findings are stored."""

    def __init__(self, problem: str, hint: str, parameter: str = "") -> None:
        super().__init__(problem)
        self.hint = hint
        self.parameter = parameter[:200]


class UnsupportedOption(Unacceptable):
    """An OpenAI request has an option that cannot be honoured."""


class ServingError(Exception):
    """vLLM's serving layer answered with an error, and this HTTP status."""

    def __init__(self, message: str, status: int, parameter: str | None) -> None:
        super().__init__(message)
        self.status = status
        self.parameter = parameter


class _Pooling(msgspec.Struct, forbid_unknown_fields=True):
    dimensions: tuple[int] | None = None


class _EmbeddingRequest(msgspec.Struct, forbid_unknown_fields=True):
    input: str | list[int | Text]
    pooling_params: _Pooling = msgspec.field(default_factory=_Pooling)


@dataclass
class Inputs:
    """The tensors and parameters of one call. Its methods raise Unacceptable for bad values."""

    arrays: dict[str, Array]
    parameters: Parameters | None

    def operation(self) -> str:
        """Return the kind of request, as a value of OpenTelemetry's `gen_ai.operation.name`."""
        if "embedding_request" in self.arrays:
            return "embeddings"
        return "chat" if "messages" in self.arrays else "text_completion"

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self._first(name)) if name in self.arrays else default

    def wanted_outputs(self) -> list[str]:
        return [name for name in OUTPUTS if name == "text_output" or self.flag(f"return_{name}")]

    def text(self) -> str:
        try:
            return bytes(self._first("text_input")).decode()
        except UnicodeDecodeError as error:
            problem = f"`text_input` is not UTF-8, at byte {error.start}"
            raise Unacceptable(problem, "encode the prompt as UTF-8", "text_input") from None

    def echoes_prompt(self) -> bool:
        streams = self.flag("stream")
        echoes = not self.flag("exclude_input_in_output", default=streams)
        if echoes and streams:
            raise Unacceptable(
                "when streaming, `exclude_input_in_output` = False is not allowed",
                "leave it out: a stream never repeats its prompt",
                "exclude_input_in_output",
            )
        return echoes

    def sampling(self) -> dict[str, Any]:
        """Return the sampling parameters from their tensor, or else the request's parameters."""
        if "sampling_parameters" not in self.arrays:
            return dict(self.parameters or {})
        values: dict[str, Any] = self.document("sampling_parameters", dict[str, Any])
        return values

    def embedding(self) -> tuple[list[Text], int | None]:
        """Return the texts to embed, and how many dimensions their embeddings should have."""
        request = self.document("embedding_request", _EmbeddingRequest)
        given = request.input
        is_one = isinstance(given, str) or all(isinstance(item, int) for item in given)
        texts = [given] if is_one else given
        if not all(text and not isinstance(text, int) for text in texts):
            hint = "send a text, a list of token ids, or a list of those"
            raise Unacceptable("`input` is empty, or holds an item that is no text", hint, "input")
        check_text_count(len(texts))
        return texts, (request.pooling_params.dimensions or (None,))[0]

    def document(self, name: str, form: Any) -> Any:
        """Decode a tensor's one element as JSON of the type `form`."""
        return _decode(name, self._first(name), form)

    def element(self, name: str) -> bytes:
        """Return the one element of a BYTES input, which is empty if the input is absent."""
        return bytes(self._first(name)) if name in self.arrays else b""

    def _first(self, name: str) -> Any:
        array = self.arrays[name]
        if array.size != 1:  # A config may declare other dims.
            raise Unacceptable(f"`{name}` has {array.size} elements", "send exactly one", name)
        return array.item()


def check_text_count(count: int) -> None:
    if not 0 < count <= _MAX_TEXTS:
        raise Unacceptable(f"`input` holds {count} texts", f"send 1 to {_MAX_TEXTS}", "input")


def find_adapter(name: str | None, adapters: Mapping[str, Any]) -> Any:
    """Return the LoRA adapter that a request names, if it names one."""
    if name is None:
        return None
    if not adapters:
        hint = 'set `"enable_lora": true` in model.json, and list adapters in multi_lora.json'
        raise Unacceptable("LoRA feature is not enabled", hint, "lora_name")
    if name not in adapters:
        meant = near_match(name, adapters)
        raise Unacceptable(
            f"LoRA `{name[:200]}` is not supported; it has {name_list(adapters)}",
            f"did you mean `{meant}`?" if meant else "add it to multi_lora.json",
            "lora_name",
        )
    return adapters[name]


async def wait_for_reader(call: WorkerCall) -> None:
    """Wait while a stream is paused. Meanwhile vLLM merges its deltas, so nothing piles up."""
    while call.paused and not call.cancelled:
        await asyncio.sleep(_PAUSE_SECS)


def typed(values: Mapping[str, Any], types: Mapping[str, Any], kind: str) -> dict[str, Any]:
    """Convert values to their types. Clients send numbers as text, and objects as JSON text."""
    converted = {}
    for key, value in values.items():
        if key not in types:
            meant = near_match(key, types)
            hint = f"did you mean `{meant}`?" if meant else "remove it"
            raise Unacceptable(f"`{key[:200]}` is not a {kind} of this vLLM", hint, key)
        try:
            converted[key] = msgspec.convert(value, types[key], strict=False)
        except msgspec.ValidationError as error:
            if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
                problem = f"the {kind} `{key}` has the wrong type: {error}"
                raise Unacceptable(problem, "correct it, or leave it out", key) from None
            converted[key] = _decode(key, value, types[key])
        if isinstance(converted[key], int) and not -(2**63) <= converted[key] < 2**63:
            raise Unacceptable(f"the {kind} `{key}` does not fit 64 bits", "make it smaller", key)
    return converted


def _decode(name: str, text: str | bytes, form: Any) -> Any:
    try:
        return msgspec.json.decode(text, type=form)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        problem = f"`{name}` is not JSON of the right form: {error}"
        raise Unacceptable(problem, "docs/llm.md describes it", name) from None
