"""Tensors as JSON arrays. Large ones are converted in pieces, to bound time and memory."""

import io
import math
import struct
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

import msgspec
import numpy as np

from clearspan_engines.findings.catalogue.tensors import OUTPUT_UNENCODABLE
from clearspan_engines.findings.finding import Fault
from clearspan_engines.protocol.tensors import (
    FLOAT_TYPES,
    Shape,
    Tensor,
    element_bounds,
    narrow_to_bf16,
    pack_elements,
    to_array,
    widen_bf16,
)

from ...transport.refusals import malformed
from .numbers import NumberReader, write_numbers
from .structure import array_pieces

_STRUCT_CODES = dict(
    zip(
        "BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 BF16".split(),  # noqa: SIM905
        "?BHIQbhiqefdf",
        strict=True,
    )
)
_PLAIN_TYPES = _STRUCT_CODES.keys() - {"BOOL", "BF16"}  # `struct` packs these unconverted.
_VIEW_CODES = {name: code for name, code in _STRUCT_CODES.items() if name not in ("FP16", "BF16")}
_N_OF_NULL = ord("n")  # msgspec writes NaN and Infinity as null.
_PIECE_BYTES = 64 << 10
_PIECE_ELEMENTS = 8192
# Up to this many elements, a list of Python numbers is faster to encode than an array.
_FEW_ELEMENTS = 256
_NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


def decode_data(name: str, datatype: str, text: msgspec.Raw, shape: Shape, count: int) -> bytes:
    """Pack a JSON array, nested or flat, which must have `count` elements. Raises Fault."""
    if count and len(text) <= _PIECE_BYTES and datatype in _PLAIN_TYPES:
        try:
            return _packer(datatype, count)(*msgspec.json.decode(text))
        except (struct.error, OverflowError, TypeError, ValueError):
            pass  # The array is nested or wrong, and the general path below handles both.
    if not len(text):
        hint = "give it `data`, a `binary_data_size` parameter, or a shared-memory region"
        raise malformed(f"input `{name[:200]}` has no data", hint)
    data, actual = pack_text(name, datatype, text)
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


def pack_text(name: str, datatype: str, text: msgspec.Raw) -> tuple[bytes, int]:
    """Return the packed bytes of the elements in JSON text, and their count."""
    try:
        if len(text) <= _PIECE_BYTES:
            return pack_values(name, datatype, _decode_elements(text))
        packed, count, reader = io.BytesIO(), 0, NumberReader(datatype)
        for piece in array_pieces(bytes(text)):
            if (numbers := reader.read(piece)) is not None:
                data, more = numbers.tobytes(), numbers.size
            else:
                data, more = pack_values(name, datatype, _decode_piece(piece), count)
            packed.write(data)
            count += more
        return packed.getvalue(), count
    except (msgspec.DecodeError, UnicodeError) as error:
        message = f"the data of input `{name[:200]}` is not valid: {error}"
        raise malformed(message, "send bytes that are not text as a binary tensor") from None


def _decode_piece(piece: bytes) -> Any:
    if b'"' not in piece:
        try:
            # Dropping the brackets is much quicker than building nested lists and flattening them.
            return msgspec.json.decode(b"[%b]" % piece.translate(None, b"[]"))
        except msgspec.DecodeError:
            pass  # An empty list has left a stray comma.
    return _decode_elements(piece)


def _decode_elements(text: bytes | msgspec.Raw) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.ValidationError:
        # A number is beyond FP64. msgspec would give its place in this piece, not in the tensor.
        return msgspec.json.Decoder(float_hook=_keep_overflow).decode(text)


def _keep_overflow(number: str) -> float:
    """Read a float. One beyond FP64 becomes an integer that no datatype holds, to be refused."""
    value = float(number)
    return value if math.isfinite(value) else 1 << 1024


def pack_values(name: str, datatype: str, data: Any, first_index: int = 0) -> tuple[bytes, int]:
    """Return the packed bytes of decoded elements, and their count.

    An error numbers the elements from `first_index`.
    """
    values = data if type(data) is list else [data]
    if datatype in _PLAIN_TYPES:
        try:
            return _packer(datatype, len(values))(*values), len(values)
        except (struct.error, OverflowError):
            pass
    values = _flatten(values, [])
    try:
        return _pack_exactly(datatype, values), len(values)
    except (struct.error, ValueError, OverflowError, TypeError):
        index = _first_invalid(datatype, values)
    # The message names only the value's type, because findings are stored and the value is private.
    kinds = {str: "a string", dict: "an object", type(None): "null"}
    kind = kinds.get(type(values[index]), "a value")
    hint = _element_hint(datatype, values[index])
    index += first_index
    raise malformed(
        f"element {index} of input `{name[:200]}` is {kind} that {datatype} cannot hold",
        hint,
        element=index,
    )


def _element_hint(datatype: str, value: Any) -> str:
    """Say how to send what the client seems to have meant by an element that was refused."""
    if type(value) is dict:
        if "b64" not in value:
            return "write each element as a plain value; for BYTES, put JSON in a string"
        return (
            'KServe has no {"b64": ...} objects: send raw bytes as a binary tensor or over gRPC '
            "or, for BYTES, send the base64 as a plain string and decode it in the model"
        )
    if datatype == "BYTES":
        return "write each element as a string, in quotes; for an array of byte values, use UINT8"
    if datatype == "BOOL":
        return "write each element as true or false"
    if type(value) is str:
        return "write numbers without quotes; text needs BYTES, and raw bytes a binary tensor"
    if value is None:
        has_nan = datatype in FLOAT_TYPES
        return 'write NaN as "NaN", with the quotes' if has_nan else "give every element a number"
    if datatype in FLOAT_TYPES:
        return "the number is too large: scale it, or use a wider datatype"
    limits = np.iinfo(datatype.lower())
    return f"send whole numbers from {limits.min} to {limits.max}, or use another datatype"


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


def _first_invalid(datatype: str, values: list[Any]) -> int:
    """Find the first value that the datatype cannot hold, by bisection."""
    low, high = 0, len(values)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            _pack_exactly(datatype, values[low:middle])
            low = middle
        except (struct.error, ValueError, OverflowError, TypeError):
            high = middle
    return low


def _flatten(values: list[Any], flat: list[Any]) -> list[Any]:
    for value in values:
        if type(value) is list:
            _flatten(value, flat)
        else:
            flat.append(value)
    return flat


def encode_data(tensor: Tensor, model: str) -> bytes:
    """Encode a tensor as a flat JSON array. As in Triton, NaN and Infinity are written bare."""
    values: Any
    if (code := _VIEW_CODES.get(tensor.datatype)) and tensor.data:
        values = memoryview(tensor.data).cast(code)  # type: ignore[call-overload]
    elif tensor.datatype == "BYTES":
        return _encode_text(tensor, model)
    else:
        values = to_array(tensor).ravel()
        values = widen_bf16(values) if tensor.datatype == "BF16" else values
    if len(values) <= _FEW_ELEMENTS:
        text = msgspec.json.encode(values.tolist())
        if _N_OF_NULL not in text:
            return text
    values = np.asarray(values)
    starts = range(0, len(values), _PIECE_ELEMENTS)
    return _join_arrays(write_numbers(values[at : at + _PIECE_ELEMENTS]) for at in starts)


def _join_arrays(arrays: Iterable[bytes]) -> bytes:
    """Join JSON arrays that are not empty. Only one of them is held at a time."""
    joined = io.BytesIO()
    joined.write(b"[")
    for index, array in enumerate(arrays):
        if index:
            joined.write(b",")
        joined.write(memoryview(array)[1:-1])
    joined.write(b"]")
    return joined.getvalue()


def _encode_text(tensor: Tensor, model: str) -> bytes:
    data = tensor.data
    try:
        if len(data) <= _PIECE_BYTES:
            texts = [str(data[start:stop], "utf-8") for start, stop in element_bounds(data)]
            return msgspec.json.encode(texts)
        return _join_arrays(map(msgspec.json.encode, _text_pieces(data)))
    except UnicodeDecodeError:
        message = f"output `{tensor.name}` of model `{model}` is not UTF-8, so JSON cannot hold it"
        hint = "ask for it with `binary_data: true`, or use gRPC"
        raise Fault(OUTPUT_UNENCODABLE(message, hint, model=model, tensor=tensor.name)) from None


def _text_pieces(data: bytes | memoryview) -> Iterator[list[str]]:
    texts = (str(data[start:stop], "utf-8") for start, stop in element_bounds(data))
    while piece := list(islice(texts, _PIECE_ELEMENTS)):
        yield piece
