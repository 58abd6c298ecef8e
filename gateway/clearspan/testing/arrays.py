"""Converts between the values that a test writes and the tensors that a model is sent."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from clearspan_engines.protocol.frames import Parameters
from clearspan_engines.protocol.signature import TensorSpec
from clearspan_engines.protocol.tensors import (
    DTYPES,
    FLOAT_TYPES,
    Array,
    Tensor,
    datatype_of,
    narrow_to_bf16,
    to_array,
    to_bytes,
)

# A value is an array, or anything that numpy can make one of: a list, a number, a str or bytes.
Inputs = Mapping[str, Any]


class Outputs(dict[str, Array]):
    """One response's arrays by name. `parameters` has the response's own parameters."""

    def __init__(self, tensors: Iterable[Tensor] = (), parameters: Parameters | None = None):
        super().__init__(to_arrays(tensors))
        self.parameters: Parameters = dict(parameters or {})


def to_arrays(tensors: Iterable[Tensor]) -> dict[str, Array]:
    """Return writable arrays. The elements of a BYTES tensor are bytes, as a client gets them."""
    return {tensor.name: to_array(tensor).copy() for tensor in tensors}


def to_tensors(values: Inputs, specs: Mapping[str, TensorSpec]) -> list[Tensor]:
    """Convert values for a model that declares `specs`. Raises TypeError or ValueError.

    An array keeps its type and shape, so a wrong one is refused as a client's would be. Python's
    own values have no exact type, and take the declared one if it can hold them.
    """
    if not isinstance(values, Mapping):
        raise TypeError(f"expected a dict from tensors' names to arrays, not {_kind(values)}")
    return [_to_tensor(name, value, specs.get(name)) for name, value in values.items()]


def _to_tensor(name: str, value: Any, spec: TensorSpec | None) -> Tensor:
    if not isinstance(name, str):
        raise TypeError(f"a tensor's name must be a str, not {_kind(name)}")
    is_typed = hasattr(value, "dtype")
    array = np.asarray(value) if is_typed else _from_python(name, value, spec)
    if spec and not array.ndim and (isinstance(value, np.generic) or not is_typed):
        array = array.reshape((1,) * len(spec.shape))
    datatype = datatype_of(array.dtype)
    if datatype is None:
        raise TypeError(f"`{name}` has the type {array.dtype}, which no tensor can have")
    if datatype == "UINT16" and spec and spec.datatype == "BF16":
        datatype = "BF16"
    return Tensor(name, datatype, array.shape, to_bytes(array, datatype))


def _from_python(name: str, value: Any, spec: TensorSpec | None) -> Array:
    try:
        array = np.array(value)
    except ValueError:
        raise ValueError(f"the lists of `{name}` differ in length, so it has no shape") from None
    if array.dtype.kind in "SUO":
        array = np.array(value, dtype=object)  # numpy's own strings lose their trailing zeros.
        for element in array.flat:
            if not isinstance(element, str | bytes | bytearray):
                raise TypeError(f"`{name}` holds {_kind(element)}; give only numbers, or only text")
    elif spec:
        array = _as_declared(array, spec.datatype)
    return array


def _as_declared(array: Array, datatype: str) -> Array:
    """Cast numbers to the declared type, unless that would change more than their precision."""
    dtype = DTYPES[datatype]
    if not array.size:
        return array.astype(dtype)
    if datatype in FLOAT_TYPES and array.dtype.kind in "iuf":
        return narrow_to_bf16(array) if datatype == "BF16" else array.astype(dtype)
    if array.dtype.kind in "iu" and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        if limits.min <= int(array.min()) and int(array.max()) <= limits.max:
            return array.astype(dtype)
    return array


def _kind(value: object) -> str:
    return "None" if value is None else f"a value of type {type(value).__name__}"
