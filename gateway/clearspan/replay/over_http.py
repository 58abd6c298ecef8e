"""Sends calls over KServe's HTTP protocol, as binary tensors or as JSON."""

import http.client
import json
import math
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any
from urllib.parse import quote, urlsplit

import numpy as np

from clearspan_engines.protocol.frames import Options
from clearspan_engines.protocol.tensors import (
    DTYPES,
    Tensor,
    narrow_to_bf16,
    to_array,
    to_bytes,
)

from .. import kserve
from .differences import numbers_of
from .errors import ReplayError
from .outgoing import OutgoingCall, needs_key

_HEADER_LENGTH = "Inference-Header-Content-Length"
_MAX_ERROR_BYTES = 200


def send_over_http(
    url: str, calls: Sequence[OutgoingCall], api_key: str, timeout_secs: float, *, binary: bool
) -> None:
    try:
        with ExitStack() as stack:
            begun = []
            # Each request's last byte is held back, so that all can be completed at once.
            for call in calls:
                connection = stack.enter_context(closing(_connection(url, timeout_secs)))
                body, headers = encode_request(
                    call.inputs, call.outputs, call.options, binary=binary
                )
                version = f"/versions/{call.version}" if call.version else ""
                path = quote(f"{urlsplit(url).path}/v2/models/{call.model}{version}/infer")
                connection.request(
                    "POST", path, memoryview(body)[:-1], call.headers(api_key) | headers
                )
                begun.append((connection, body[-1:]))
            for connection, last_byte in begun:
                connection.send(last_byte)
            for call, (connection, _) in zip(calls, begun, strict=True):
                try:
                    _read(url, call, connection.getresponse())
                except TimeoutError:
                    call.give_up(timeout_secs)
    except (OSError, http.client.HTTPException) as error:
        raise ReplayError(f"The request to {url} failed: {error}.") from None


def get_json(url: str, path: str, api_key: str, timeout_secs: float) -> dict[str, Any] | None:
    """Get a JSON object, or None if the server answers otherwise. Raises ReplayError."""
    headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
    try:
        with closing(_connection(url, timeout_secs)) as connection:
            connection.request("GET", quote(urlsplit(url).path + path), headers=headers)
            response = connection.getresponse()
            document = json.loads(response.read())
    except (OSError, UnicodeError, http.client.InvalidURL) as error:
        reason = getattr(error, "strerror", None) or error
        raise ReplayError(f"No server answers at {url} ({reason}).") from None
    except (http.client.HTTPException, ValueError):
        return None
    if response.status == http.client.UNAUTHORIZED and path.startswith("/v2"):
        raise needs_key()
    return document if response.status == http.client.OK and isinstance(document, dict) else None


def _connection(url: str, timeout_secs: float) -> http.client.HTTPConnection:
    parts = urlsplit(url)
    kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    return kind(parts.netloc, timeout=timeout_secs)


def encode_request(
    inputs: Sequence[Tensor], outputs: Sequence[str], options: Options, *, binary: bool
) -> tuple[bytes, dict[str, str]]:
    """Return a request's body, and the headers that describe it."""
    parameters = kserve.wire_parameters(options)
    head = {
        "id": options.id,
        "parameters": parameters | {"binary_data_output": True} if binary else parameters,
        "inputs": [_input_entry(tensor, binary=binary) for tensor in inputs],
        "outputs": [{"name": name} for name in outputs],
    }
    # To some servers, an empty list of outputs asks for none.
    body = json.dumps({key: value for key, value in head.items() if value or key == "inputs"})
    if not binary:
        return body.encode(), {"Content-Type": "application/json", "Content-Length": str(len(body))}
    whole = b"".join([body.encode(), *(tensor.data for tensor in inputs)])
    return whole, {_HEADER_LENGTH: str(len(body)), "Content-Length": str(len(whole))}


def _input_entry(tensor: Tensor, *, binary: bool) -> dict[str, Any]:
    entry = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape}
    if binary:
        return entry | {"parameters": {"binary_data_size": len(tensor.data)}}
    values = numbers_of(tensor).tolist()
    try:
        return entry | {"data": [v.decode() if isinstance(v, bytes) else v for v in values]}
    except UnicodeDecodeError:
        raise ReplayError(
            f"Input `{tensor.name}` is not text, and the server takes only JSON over HTTP. "
            "Give its gRPC address, as grpc://HOST:PORT."
        ) from None


def _read(url: str, call: OutgoingCall, response: http.client.HTTPResponse) -> None:
    body = response.read()
    if response.status in (http.client.UNAUTHORIZED, http.client.FORBIDDEN):
        raise needs_key()
    if response.status != http.client.OK:
        call.error, call.code = read_failure(response.status, body)
        return
    try:
        outputs = _decode(body, int(response.headers.get(_HEADER_LENGTH, len(body))))
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise ReplayError(f"The answer of {url} is not a KServe v2 response: {error!r}.") from None
    if outputs:
        call.on_response(outputs)


def read_failure(status: int, body: bytes) -> tuple[str, str]:
    """Return an error's message and code. A proxy's or a framework's error may have any form."""
    try:
        document = json.loads(body)
        return str(document["error"]) or f"status {status}", str(document.get("code", ""))
    except (ValueError, LookupError, TypeError):
        return f"status {status}: {body[:_MAX_ERROR_BYTES].decode(errors='replace')}", ""


def _decode(body: bytes, offset: int) -> list[Tensor]:
    outputs = []
    for entry in json.loads(body[:offset]).get("outputs") or ():
        datatype = entry["datatype"]
        size = (entry.get("parameters") or {}).get("binary_data_size")
        if size is None:
            data = _from_json(entry["data"], datatype)
        else:
            data, offset = body[offset : offset + size], offset + size
        tensor = Tensor(str(entry["name"]), datatype, tuple(entry["shape"]), data)
        if to_array(tensor).size != math.prod(tensor.shape):
            raise ValueError(f"the shape of `{tensor.name}` does not fit its data")
        outputs.append(tensor)
    return outputs


def _from_json(values: Any, datatype: str) -> bytes:
    if datatype == "BF16":
        return narrow_to_bf16(np.array(values, np.float32)).tobytes()
    return to_bytes(np.array(values, DTYPES[datatype]), datatype)
