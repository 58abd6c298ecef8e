"""Images, and the chat messages that may hold them."""

import base64
import io
from typing import Any

from PIL import Image, UnidentifiedImageError

from .request import Unacceptable

# Pillow knows many more formats, and hands some of them to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_ROLES = ("system", "developer", "user", "assistant")


def decode_image(text: str | bytes, name: str) -> Image.Image:
    try:
        return Image.open(io.BytesIO(base64.b64decode(text)), formats=_FORMATS).convert("RGB")
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        unknown = isinstance(error, UnidentifiedImageError)
        reason = "its format is unknown" if unknown else error
        hint = f"send a whole file, in base64: one of {', '.join(_FORMATS)}"
        raise Unacceptable(f"`{name}` is not an image: {reason}", hint, name) from None


def read_messages(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Rebuild OpenAI's messages from the parts that we know.

    Given them as they are, vLLM would fetch any URL in them, and unpickle tensors.
    """
    if not messages:
        raise Unacceptable("`messages` is empty", "send at least one", "messages")
    return [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _message(message: dict[str, Any], path: str) -> dict[str, Any]:
    role, content = message.get("role"), message.get("content")
    if role not in _ROLES:
        raise _unsupported(f"{path}.role", f"use one of {', '.join(_ROLES)}")
    _allow_only(message, ("role", "content", "name"), path)
    if isinstance(content, list):
        content = [_part(part, f"{path}.content[{index}]") for index, part in enumerate(content)]
    elif not isinstance(content, str):
        raise _unsupported(f"{path}.content", "send a string, or a list of parts")
    # Open models' templates know `developer` by its older name.
    known = {"role": "system" if role == "developer" else role, "content": content}
    return known | ({"name": str(message["name"])} if message.get("name") else {})


def _part(part: Any, path: str) -> dict[str, Any]:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind not in ("text", "image_url"):
        raise _unsupported(f"{path}.type", "send parts of the types `text` and `image_url`")
    _allow_only(part, ("type", kind), path)
    value, path = part.get(kind), f"{path}.{kind}"
    if kind == "text":
        if not isinstance(value, str):
            raise _unsupported(path, "send a string")
        return {"type": "text", "text": value}
    if not isinstance(value, dict):
        raise _unsupported(path, 'send {"url": "data:image/png;base64,..."}')
    _allow_only(value, ("url", "detail") if value.get("detail") == "auto" else ("url",), path)
    scheme, _, data = str(value.get("url")).partition(";base64,")
    if not (scheme.startswith("data:") and data):
        hint = "the server fetches nothing: send the image as `data:image/png;base64,...`"
        raise _unsupported(f"{path}.url", hint)
    return {"type": "image_pil", "image_pil": decode_image(data, f"{path}.url")}


def _allow_only(fields: dict[str, Any], known: tuple[str, ...], path: str) -> None:
    """Refuse unknown fields, unless they are empty, as `tool_calls` is in a reply sent back."""
    for key, value in fields.items():
        if key not in known and value not in (None, []):
            raise _unsupported(f"{path}.{key[:100]}", "leave it out")


def _unsupported(path: str, hint: str) -> Unacceptable:
    return Unacceptable(f"the value of `{path}` is not supported", hint, path)
