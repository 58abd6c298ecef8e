"""Tensors as they travel: the bytes of KServe's binary layout, with a type and a shape."""

import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from .structs import plain_writes

Shape = tuple[int, ...]
Array = NDArray[Any]

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    # numpy has no bfloat16, so its bits are held in a type of the same width.
    "BF16": np.dtype(np.uint16),
    "BYTES": np.dtype(object),
}
ITEM_BYTES = {name: dtype.itemsize for name, dtype in DTYPES.items() if name != "BYTES"}
FLOAT_TYPES = frozenset({"FP16", "BF16", "FP32", "FP64"})
_DATATYPES = {dtype: name for name, dtype in DTYPES.items() if name != "BF16"}
_LENGTH = struct.Struct("<I")
_INFINITY_BITS = {"FP16": 0x7C00, "BF16": 0x7F80}
_SMALL_BYTES = 1024
# In each float type, a NaN's exponent is all ones, and five or more of its bits follow the sign.
_NEVER_LAST_IN_NAN = bytes(byte for byte in range(256) if byte & 0x7C != 0x7C)


@plain_writes
class Tensor(Struct, array_like=True, gc=False):
    """A named tensor. `data` is bytes or a flat memoryview, and is read-only, so calls share it."""

    name: str
    datatype: str
    shape: Shape
    data: Any


def describe(datatype: str, shape: Sequence[int]) -> str:
    return f"{datatype} {list(shape)}"


def byte_size(datatype: str, shape: Sequence[int]) -> int | None:
    """Return how many bytes such a tensor holds, if its type and shape decide that."""
    if datatype not in ITEM_BYTES or -1 in shape:
        return None
    return math.prod(shape) * ITEM_BYTES[datatype]


def datatype_of(dtype: np.dtype[Any]) -> str | None:
    """Return the protocol's name for a numpy type, if it has one."""
    if name := _DATATYPES.get(dtype):
        return name
    if dtype.kind in "SUT":
        return "BYTES"
    if dtype.name == "bfloat16":
        return "BF16"
    return _DATATYPES.get(dtype.newbyteorder())


def pack_elements(elements: Iterable[Any]) -> bytes:
    """Lay out the elements of a BYTES tensor. As in Triton, other objects are sent as text."""
    parts: list[bytes | bytearray] = []
    for element in elements:
        data = element if isinstance(element, (bytes, bytearray)) else str(element).encode()
        parts += (_LENGTH.pack(len(data)), data)
    return b"".join(parts)


def element_bounds(data: bytes | memoryview) -> Iterator[tuple[int, int]]:
    """Yield where each BYTES element starts and stops. Raise ValueError if one is cut short."""
    stop, size = 0, len(data)
    while stop < size:
        start = stop + _LENGTH.size
        if start > size:
            raise ValueError(f"it ends inside the 4-byte length at offset {stop}")
        (length,) = _LENGTH.unpack_from(data, stop)
        stop = start + length
        if stop > size:
            raise ValueError(f"an element claims {length} bytes, but only {size - start} follow")
        yield start, stop


def unpack_elements(data: bytes | memoryview) -> list[bytes]:
    return [bytes(data[start:stop]) for start, stop in element_bounds(data)]


def to_array(tensor: Tensor) -> Array:
    """View a tensor as an array, which is writable only if the tensor's buffer is."""
    if tensor.datatype == "BYTES":
        return np.array(unpack_elements(tensor.data), dtype=object).reshape(tensor.shape)
    return np.frombuffer(tensor.data, DTYPES[tensor.datatype]).reshape(tensor.shape)


def to_bytes(array: Array, datatype: str) -> bytes:
    """Copy an array's elements in row-major order, whatever its strides."""
    if datatype == "BYTES":
        return pack_elements(array.ravel().tolist())
    if not array.dtype.isnative:
        array = array.astype(DTYPES[datatype])
    return array.tobytes()


def widen_bf16(bits: Array) -> Array:
    return (bits.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def narrow_to_bf16(values: Array) -> Array:
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


def total_bytes(tensors: Iterable[Tensor]) -> int:
    return sum([len(tensor.data) for tensor in tensors])


def has_nan(array: Array, datatype: str) -> bool:
    """Return whether an array of one of FLOAT_TYPES holds a NaN. Infinities do not count."""
    if not (size := array.nbytes):
        return False
    if size <= _SMALL_BYTES and (dtype := array.dtype).isnative:
        # The last byte of each element nearly always rules out NaN, faster than numpy could.
        last_bytes = array.tobytes()[dtype.itemsize - 1 :: dtype.itemsize]
        if not last_bytes.translate(None, _NEVER_LAST_IN_NAN):
            return False
    if (infinity := _INFINITY_BITS.get(datatype)) and array.dtype.isnative:
        # numpy is slow with 16-bit floats, so their bits are compared as integers. A NaN's bits are
        # greater than those of the infinity with the same sign.
        is_positive_nan = array.view(np.int16).max() > infinity
        return bool(is_positive_nan or array.view(np.uint16).max() > 0x8000 + infinity)
    # argmax stops at a NaN. Unlike isnan it allocates nothing, and it is quick to call.
    return math.isnan(array.item(array.argmax()))


def holds_nan(tensor: Tensor) -> bool:
    return tensor.datatype in FLOAT_TYPES and has_nan(to_array(tensor), tensor.datatype)
