"""Converts between JSON text and arrays of numbers, with no Python object for each element.

simdjson reads and orjson writes. Both hold the GIL, so callers pass a large tensor in pieces.
"""

import sys
from typing import Literal

import msgspec
import numpy as np

from clearspan_engines.protocol.tensors import DTYPES, FLOAT_TYPES, Array, narrow_to_bf16

# Later versions of Python lack wheels of these libraries, and convert element by element.
HAS_SIMDJSON = sys.version_info < (3, 14)
HAS_ORJSON = sys.version_info < (3, 15)
if HAS_SIMDJSON:
    import simdjson
if HAS_ORJSON:
    import orjson

# simdjson reserves over ten times a text's size. Only a huge element makes a piece this long.
_MAX_PIECE_BYTES = 1 << 20
_NON_FINITE_NAMES = np.array([b"NaN", b"Infinity", b"-Infinity"], object)


class NumberReader:
    """Packs the pieces of one tensor, as long as they hold only numbers that its datatype can.

    It never refuses anything. It leaves what is unusual to `tensors.pack_values`, which alone
    decides what else is allowed and words the errors.
    """

    def __init__(self, datatype: str) -> None:
        self._datatype = datatype
        self._parser = simdjson.Parser() if HAS_SIMDJSON and datatype != "BYTES" else None

    def read(self, piece: bytes) -> Array | None:
        """Return the elements of a valid JSON array, nested or flat, or None if any is unusual."""
        if self._datatype in FLOAT_TYPES:
            values = self._parse(piece, "d", np.float64)
            return None if values is None else _narrow_floats(values, self._datatype)
        if self._datatype == "BOOL":
            piece = piece.replace(b"true", b"1").replace(b"false", b"0")
        if self._datatype.startswith("INT"):
            values = self._parse(piece, "i", np.int64)
        else:
            values = self._parse(piece, "u", np.uint64)
        if values is None:
            return None
        narrowed = values.astype(DTYPES[self._datatype])
        return narrowed if np.array_equal(narrowed, values) else None

    def _parse(self, piece: bytes, code: Literal["d", "i", "u"], dtype: type) -> Array | None:
        if self._parser is None or len(piece) > _MAX_PIECE_BYTES:
            return None
        try:
            document = self._parser.parse(piece)
            if not isinstance(document, simdjson.Array):
                return None
            return np.frombuffer(document.as_buffer(of_type=code), dtype)
        except (TypeError, ValueError, RuntimeError):
            return None  # An element is of another type, or does not fit in 64 bits.


def _narrow_floats(values: Array, datatype: str) -> Array | None:
    """Round finite doubles to a datatype. Returns None if one is too large for it."""
    with np.errstate(over="ignore", under="ignore"):
        narrowed = values.astype(np.float32 if datatype == "BF16" else DTYPES[datatype])
    if np.isinf(narrowed).any():
        return None
    return narrow_to_bf16(narrowed) if datatype == "BF16" else narrowed


def write_numbers(values: Array) -> bytes:
    """Encode a flat array. As in Triton, NaN and Infinity are written bare."""
    if values.dtype.kind != "f":
        # A tensor in a binary body may be unaligned, and any byte but 0 counts as true.
        values = values.view(np.uint8) != 0 if values.dtype.kind == "b" else values.copy()
        return _dump(values)
    # A float is written as the double that equals it, so every reader gets its exact value.
    with np.errstate(invalid="ignore"):  # Widening a signalling NaN would warn.
        values = values.astype(np.float64)
    text = _dump(values)
    non_finite = values[~np.isfinite(values)]
    if not non_finite.size:
        return text
    names = _NON_FINITE_NAMES[(non_finite > 0) + 2 * (non_finite < 0)]
    return text.replace(b"null", b"%b") % tuple(names)


def _dump(values: Array) -> bytes:
    """Encode a flat, aligned array, with null for each value that is not finite."""
    if HAS_ORJSON:
        return orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY)
    return msgspec.json.encode(values.tolist())
