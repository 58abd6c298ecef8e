"""Prepares the JSON body of an OpenAI request for vLLM's serving layer. None of this needs vLLM.

That layer refuses some bodies that OpenAI accepts, and passes over options that it does not know.
"""

import json
from collections.abc import Callable, Collection
from difflib import get_close_matches
from typing import Any

from ..sdk.llm import HARMLESS_OPTIONS, NO_OP_VALUES
from .request import Unacceptable, UnsupportedOption, check_text_count, typed

Fields = dict[str, Any]

# This is stricter than a hint's match, since another provider's option must not be refused.
_MISSPELLING_SIMILARITY = 0.85
# Clients send these on every route. On one that lacks them, they would change no answer.
_QUIETLY_IGNORED = HARMLESS_OPTIONS | {"parallel_tool_calls", "stream_options"}


def read_body(body: bytes) -> Fields:
    """Decode a body, without the options that are null or ask for nothing."""
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise Unacceptable("the body is not a JSON object", "send one", "openai_request")
    fields = {
        key: value
        for key, value in fields.items()
        if value is not None and value not in NO_OP_VALUES.get(key, ())
    }
    if "tools" not in fields and fields.get("tool_choice") in ("none", "auto"):
        del fields["tool_choice"]
    if fields.get("background"):
        hint = "leave it out, and stream a long answer"
        raise UnsupportedOption("`background` is not supported", hint, "background")
    form = fields.get("response_format")
    if isinstance(form, dict) and isinstance(schema := form.get("json_schema"), dict):
        schema.setdefault("name", "response")  # vLLM demands a name, and has no use for it.
    structure = fields.get("structured_outputs")
    # Triton's clients send a list as JSON text.
    if isinstance(structure, dict) and isinstance(structure.get("choice"), str):
        structure |= typed({"choice": structure["choice"]}, {"choice": list[str]}, "option")
    for message in _objects_in(fields.get("messages")):
        _tidy_message(message)
    return fields


def _tidy_message(message: Fields) -> None:
    """Remove what vLLM would refuse, such as the null fields of a reply that is sent back."""
    _drop_empty(message, but="content")
    if isinstance(message.get("name"), int):
        message["name"] = str(message["name"])
    for part in _objects_in(message.get("content")):
        _drop_empty(part, but=part.get("type"))
        if isinstance(image := part.get("image_url"), dict):
            _drop_empty(image, but="url")
            # Many tools break base64 into lines.
            if isinstance(url := image.get("url"), str) and url.startswith("data:"):
                image["url"] = "".join(url.split())


def _objects_in(value: Any) -> list[Fields]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _drop_empty(fields: Fields, *, but: Any) -> None:
    for key in [key for key, value in fields.items() if value in (None, []) and key != but]:
        del fields[key]


def find_ignored(fields: Fields, known: Collection[str]) -> list[str]:
    """List the options that vLLM will ignore. Raises for one that the client surely relies on."""
    ignored = [key for key in fields if key not in known and key not in _QUIETLY_IGNORED]
    options = set(known) - {"model"}  # Some routers take `models`, and it is no misspelling.
    for key in ignored[:20]:
        meant = get_close_matches(key[:200], options, 1, _MISSPELLING_SIMILARITY)
        if meant or key in NO_OP_VALUES:
            hint = f"did you mean `{meant[0]}`?" if meant else "leave it out"
            raise UnsupportedOption(f"the option `{key[:200]}` is not supported", hint, key)
    return ignored


def limit_to_context(fields: Fields, max_model_len: int) -> None:
    """Lower a limit on tokens that exceeds the context, which vLLM would refuse."""
    for key in ("max_tokens", "max_completion_tokens", "max_output_tokens"):
        if type(limit := fields.get(key)) is int:
            fields[key] = min(limit, max_model_len)


def unify_embedding_input(fields: Fields, token_ids: Callable[[str], list[int]]) -> None:
    """Tokenize the texts of an `input` that has lists of token ids too, since vLLM takes no mix."""
    items = fields.get("input")
    kinds = set(map(type, items)) if isinstance(items, list) else {int}
    if isinstance(items, list) and kinds != {int}:
        check_text_count(len(items))
        if kinds == {str, list}:
            fields["input"] = [token_ids(item) if type(item) is str else item for item in items]
