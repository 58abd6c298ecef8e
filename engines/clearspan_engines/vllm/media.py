"""Images and other media, and the chat messages that may hold them."""

import base64
import io
from collections.abc import Collection, Iterator
from typing import Any
from urllib.parse import urlsplit

from PIL import Image, UnidentifiedImageError

from .request import Unacceptable

# Pillow knows many more formats, and hands some of them to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_ROLES = ("system", "developer", "user", "assistant")
_MEDIA_KEYS = ("image_url", "audio_url", "video_url")
# These fields of a request may hold content parts. Others, such as `tools`, are the client's own.
_CONTENT_FIELDS = (
    "messages", "input", "query", "queries", "documents", "items", "text_1", "text_2", "data_1",
    "data_2",
)  # fmt: skip


def decode_image(text: str | bytes, name: str, *, header_only: bool = False) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(base64.b64decode(text)), formats=_FORMATS)
        return image if header_only else image.convert("RGB")
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        unknown = isinstance(error, UnidentifiedImageError)
        reason = "its format is unknown" if unknown else error
        hint = f"send a whole file, in base64: one of {', '.join(_FORMATS)}"
        raise Unacceptable(f"`{name}` is not an image: {reason}", hint, name) from None


def check_media(
    fields: dict[str, Any], hosts: Collection[str], *, may_read_files: bool = False
) -> None:
    """Refuse an OpenAI request whose media are on another host, or are images of an odd format.

    vLLM checks the host again when it fetches. This check is the one that names the field.
    """
    for field in _CONTENT_FIELDS:
        for path, key, url in _media_urls(fields.get(field), field):
            scheme = url[:5].lower()
            if scheme == "data:":
                if key == "image_url":
                    decode_image(url.partition(",")[2], path, header_only=True)
            elif not (scheme == "file:" and may_read_files):
                _check_host(url, hosts, path)


def _media_urls(value: Any, path: str) -> Iterator[tuple[str, str, str]]:
    """Yield the path, the key and the text of each URL in messages or content parts."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            if isinstance(item, (dict, list)):
                yield from _media_urls(item, f"{path}[{index}]")
    elif isinstance(value, dict):
        for key in _MEDIA_KEYS:
            if isinstance(media := value.get(key), str):
                yield f"{path}.{key}", key, media
            elif isinstance(media, dict) and isinstance(media.get("url"), str):
                yield f"{path}.{key}.url", key, media["url"]
        for key in ("content", "output"):
            yield from _media_urls(value.get(key), f"{path}.{key}")


def _check_host(url: str, hosts: Collection[str], path: str) -> None:
    try:
        parts = urlsplit(url)
        is_allowed = parts.scheme in ("http", "https") and parts.hostname in hosts
    except ValueError:
        is_allowed = False
    if not is_allowed:
        raise Unacceptable(
            f"`{path}` is neither a `data:` URL nor on a host that the server may fetch from",
            "send it as `data:image/png;base64,...`, or allow its host with --media-host",
            path,
        )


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
