"""Tensors as JSON arrays. Large ones are handled in pieces, so that a thread can yield the GIL."""

import codecs
import json
import math
import re
import struct
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, TypeVar

import msgspec
import numpy as np

from clearspan_engines.contract.catalogue.tensors import OUTPUT_UNENCODABLE
from clearspan_engines.contract.findings import Fault
from clearspan_engines.contract.tensors import (
    FLOAT_TYPES,
    Shape,
    Tensor,
    narrow_to_bf16,
    pack_elements,
    to_array,
    unpack_elements,
    widen_bf16,
)

from ..errors import malformed
from .json_depth import check_depth

T = TypeVar("T")

_STRUCT_CODES = dict(
    zip(
        "BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 BF16".split(),  # noqa: SIM905
        "?BHIQbhiqefdf",
        strict=True,
    )
)
_PLAIN_TYPES = _STRUCT_CODES.keys() - {"BOOL", "BF16"}  # `struct` takes these as they are
_VIEW_CODES = {name: code for name, code in _STRUCT_CODES.items() if name not in ("FP16", "BF16")}
_N_OF_NULL = ord("n")  # msgspec writes NaN and Infinity as null
_PIECE_BYTES = 64 << 10
_PIECE_ELEMENTS = 8192
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_BARE_NON_FINITE = re.compile(rb'("[^"\\]*+(?:\\.[^"\\]*+)*+"?)|(NaN|-?Infinity)', re.DOTALL)
_decode_any = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode


def decode_document(body: bytes, decoder: msgspec.json.Decoder[T], max_depth: int) -> T:
    """JSON as people send it: with a BOM, or with the NaN and Infinity that Python writes."""
    try:
        if body.startswith(_UTF16_MARKS):  # PowerShell's `>` writes this
            body = body.decode("utf-16").encode()
        check_depth(body, max_depth)
        try:
            return decoder.decode(body)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            return decoder.decode(_standardize(body))
    except msgspec.ValidationError as error:
        hint = "see the KServe v2 protocol for this endpoint's fields"
        raise malformed(f"the JSON body does not have the right form: {error}", hint) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        hint = "send UTF-8 JSON; binary tensors need the Inference-Header-Content-Length header"
        problem = f"is not valid: {error}" if len(body) else "is empty"
        raise malformed(f"the JSON body {problem}", hint) from None


def _standardize(body: bytes) -> bytes:
    body = body.removeprefix(codecs.BOM_UTF8)
    if b"NaN" in body or b"Infinity" in body:
        body = _BARE_NON_FINITE.sub(lambda match: match[1] or b'"%b"' % match[2], body)
    return body


def decode_data(name: str, datatype: str, text: msgspec.Raw, shape: Shape, count: int) -> bytes:
    """The bytes of a JSON array, nested or flat, which must have `count` elements."""
    if count and len(text) <= _PIECE_BYTES and datatype in _PLAIN_TYPES:
        try:
            return _packer(datatype, count)(*_decode_any(text))
        except (struct.error, OverflowError, TypeError, ValueError):
            pass  # it is nested, or wrong
    if not len(text):
        hint = "give it `data`, a `binary_data_size` parameter, or a shared-memory region"
        raise malformed(f"input `{name[:200]}` has no data", hint)
    data, actual = _decode_all(name, datatype, text)
    if actual != count:
        raise malformed(
            f"input `{name[:200]}` has {actual} values in its data, but its shape {list(shape)} "
            f"takes {count}",
            "look for a row that is short or long",
            expected_elements=count,
            actual_elements=actual,
        )
    return data


@lru_cache(maxsize=1024)
def _packer(datatype: str, count: int) -> Callable[..., bytes]:
    return struct.Struct(f"<{count}{_STRUCT_CODES[datatype]}").pack


def _decode_all(name: str, datatype: str, text: msgspec.Raw) -> tuple[bytes, int]:
    try:
        if len(text) <= _PIECE_BYTES or datatype == "BYTES":
            return pack_values(name, datatype, _decode_any(text))
        try:
            pieces = [pack_values(name, datatype, _decode_any(p)) for p in _pieces(bytes(text))]
        except (Fault, msgspec.DecodeError):  # whole, it gives the right index or the right answer
            return pack_values(name, datatype, _decode_any(text))
        return b"".join(data for data, _ in pieces), sum(count for _, count in pieces)
    except (msgspec.DecodeError, UnicodeError) as error:
        message = f"the data of input `{name[:200]}` is not valid: {error}"
        raise malformed(message, "send bytes that are not text as a binary tensor") from None


def _pieces(text: bytes) -> Iterator[bytes]:
    start = 0
    while start < len(text):
        stop = text.find(b",", start + _PIECE_BYTES)
        stop = len(text) if stop < 0 else stop
        yield b"[%b]" % text[start:stop].translate(None, b"[]")
        start = stop + 1


def pack_values(name: str, datatype: str, data: Any) -> tuple[bytes, int]:
    values = data if type(data) is list else [data]
    if datatype in _PLAIN_TYPES:
        try:
            return _packer(datatype, len(values))(*values), len(values)
        except (struct.error, OverflowError):
            pass
    values = _flatten(values)
    try:
        return _pack_exactly(datatype, values), len(values)
    except (struct.error, ValueError, OverflowError, TypeError):
        index = next(i for i, value in enumerate(values) if not _can_hold(datatype, value))
    # The value itself is the client's data, and findings are stored.
    kind = {str: "a string", dict: "an object", type(None): "null"}.get(
        type(values[index]), "a value"
    )
    raise malformed(
        f"element {index} of input `{name[:200]}` is {kind} that {datatype} cannot hold",
        "check the datatype, and that each element is in its range",
        element=index,
    )


def _pack_exactly(datatype: str, values: list[Any]) -> bytes:
    if datatype == "BYTES":
        return pack_elements([str.encode(value) for value in values])
    if datatype in FLOAT_TYPES:
        values = [_NON_FINITE.get(v) if type(v) is str else v for v in values]
    elif datatype == "BOOL":
        if not all(value in (0, 1) for value in values):
            raise ValueError
    else:
        values = [int(v) if type(v) is float and v.is_integer() else v for v in values]
    data = struct.pack(f"<{len(values)}{_STRUCT_CODES[datatype]}", *values)
    return narrow_to_bf16(np.frombuffer(data, np.float32)).tobytes() if datatype == "BF16" else data


def _can_hold(datatype: str, value: Any) -> bool:
    try:
        _pack_exactly(datatype, [value])
    except (struct.error, ValueError, OverflowError, TypeError):
        return False
    return True


def _flatten(values: list[Any]) -> list[Any]:
    while list in set(map(type, values)):
        values = [item for value in values for item in (value if type(value) is list else [value])]
    return values


def encode_data(tensor: Tensor, model: str) -> bytes:
    """A flat JSON array. As in Triton, NaN and Infinity are written bare."""
    values: Any
    if (code := _VIEW_CODES.get(tensor.datatype)) and tensor.data:
        values = memoryview(tensor.data).cast(code)  # type: ignore[call-overload]
    elif tensor.datatype == "BYTES":
        return _encode_text(tensor, model)
    else:
        values = to_array(tensor).ravel()
        values = widen_bf16(values) if tensor.datatype == "BF16" else values
    if len(values) <= _PIECE_ELEMENTS:
        return _encode_numbers(values.tolist())
    starts = range(0, len(values), _PIECE_ELEMENTS)
    pieces = [_encode_numbers(values[at : at + _PIECE_ELEMENTS].tolist())[1:-1] for at in starts]
    return b"[%b]" % b",".join(pieces)


def _encode_numbers(values: list[Any]) -> bytes:
    text = _encode(values)
    return json.dumps(values, separators=(",", ":")).encode() if _N_OF_NULL in text else text


def _encode_text(tensor: Tensor, model: str) -> bytes:
    try:
        return _encode([element.decode() for element in unpack_elements(tensor.data)])
    except UnicodeDecodeError:
        message = f"output `{tensor.name}` of model `{model}` is not UTF-8, so JSON cannot hold it"
        hint = "ask for it with `binary_data: true`, or use gRPC"
        raise Fault(OUTPUT_UNENCODABLE(message, hint, model=model, tensor=tensor.name)) from None
