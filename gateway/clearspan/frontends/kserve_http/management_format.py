"""The JSON bodies of the management routes."""

import base64
import binascii
from typing import Any, TypeVar

from msgspec import Struct

from ...repository.uploads import FILE_PREFIX
from ...transport.refusals import malformed
from ..json_codec.documents import read_typed

T = TypeVar("T")
_WHITESPACE = b" \t\n\r\v\f"


class IndexRequest(Struct):
    """The body of POST /v2/repository/index."""

    ready: bool = False


class ControlRequest(Struct):
    """The body of a request to load or unload a model."""

    parameters: dict[str, Any] = {}


class RegionRequest(Struct):
    """The body of a request to register a shared-memory region."""

    key: str
    byte_size: int
    offset: int = 0


def read_body(kind: type[T], body: bytes, max_depth: int) -> T:
    """Decode a body as JSON whatever its Content-Type. Triton's clients may also send none."""
    return read_typed(body.strip() or b"{}", kind, max_depth)


def read_load_parameters(body: bytes, max_depth: int) -> dict[str, Any]:
    """Return the parameters of a load request, with each file decoded to bytes."""
    parameters = read_body(ControlRequest, body, max_depth).parameters
    for key, value in parameters.items():
        if key.startswith(FILE_PREFIX):
            try:
                text = value.encode().translate(None, _WHITESPACE)
                parameters[key] = base64.b64decode(text, validate=True)
            except (binascii.Error, AttributeError):
                raise malformed(f"`{key[:200]}` is not base64", "encode the file") from None
    return parameters
