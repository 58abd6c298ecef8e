"""Tensor, and the helpers that convert between Triton's types and numpy's."""

import sys
from typing import Any

import numpy as np

from ...contract.tensors import DTYPES, Array, datatype_of, to_bytes, unpack_elements
from ...worker.outputs import NamedArray
from ._errors import TritonModelException

# In the order of Triton's DataType enum, which starts at 1.
_TYPE_NAMES = [
    "BOOL",
    *(f"{kind}{bits}" for kind in ("UINT", "INT") for bits in (8, 16, 32, 64)),
    *("FP16", "FP32", "FP64", "BYTES", "BF16"),
]
_DLPACK_CPU = (1, 0)

TRITON_STRING_TO_NUMPY: dict[str, Any] = {
    **{f"TYPE_{name.replace('BYTES', 'STRING')}": DTYPES[name].type for name in _TYPE_NAMES},
    "TYPE_BOOL": bool,
}


class Tensor(NamedArray):
    __slots__ = ()

    def __init__(self, name: str, numpy_array: Any) -> None:
        if type(name) is not str or not name:
            raise TritonModelException(f"a tensor's name must be a non-empty string, not {name!r}")
        array = numpy_array if type(numpy_array) is np.ndarray else _as_array(name, numpy_array)
        # Triton takes these two kinds as they are now, so a model may go on to change them.
        if not array.flags.c_contiguous or array.dtype.hasobject:
            array = array.copy()
        caller = sys._getframe(1)
        self.label = name
        self.array = array
        self.made_at = (caller.f_code.co_filename, caller.f_lineno)

    def name(self) -> str:
        return self.label

    def as_numpy(self) -> Array:
        return self.array

    def shape(self) -> list[int]:
        return list(self.array.shape)

    def triton_dtype(self) -> int:
        datatype = datatype_of(self.array.dtype)
        return _TYPE_NAMES.index(datatype) + 1 if datatype else 0

    def is_cpu(self) -> bool:
        return True

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    def __dlpack__(self, stream: Any = None, **options: Any) -> Any:
        if datatype_of(self.array.dtype) == "BYTES":
            raise TritonModelException(f"DLPack cannot carry the string tensor `{self.label}`")
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU

    @staticmethod
    def from_dlpack(name: str, tensor: Any) -> "Tensor":
        source = tensor if hasattr(tensor, "__dlpack__") else _Capsule(tensor)
        try:
            array = source.array if isinstance(source, Tensor) else np.from_dlpack(source)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            message = f"tensor `{name}` must be in host memory, with a type that numpy has: {error}"
            raise TritonModelException(message) from error
        # numpy cannot tell that an unversioned capsule is writable, but Triton's tensors are.
        result = Tensor(name, array if array.flags.writeable else array.copy())
        caller = sys._getframe(1)
        result.made_at = (caller.f_code.co_filename, caller.f_lineno)
        return result


class _Capsule:
    """Offers a bare DLPack capsule through the protocol that numpy reads."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_options: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU


def _as_array(name: str, value: Any) -> Array:
    if value is None:
        raise TritonModelException(f"tensor `{name}` was given None in place of an array")
    return np.asarray(value)


def received_tensor(name: str, array: Array) -> Tensor:
    tensor = Tensor.__new__(Tensor)
    tensor.label, tensor.array, tensor.made_at = name, array, None
    return tensor


def check_tensors(tensors: Any, argument: str) -> list[Tensor]:
    tensors = list(tensors)
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            kind = type(tensor).__name__
            raise TritonModelException(f"`{argument}` must hold pb_utils.Tensor, not {kind}")
    checked: list[Tensor] = tensors
    return checked


def triton_string_to_numpy(triton_type_string: str) -> Any:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> Any:
    known = 1 <= data_type <= len(_TYPE_NAMES)
    return DTYPES[_TYPE_NAMES[data_type - 1]].type if known else None


def numpy_to_triton_type(data_type: Any) -> int | None:
    datatype = datatype_of(np.dtype(data_type))
    return _TYPE_NAMES.index(datatype) + 1 if datatype else None


def serialize_byte_tensor(input_tensor: Array) -> bytes:
    return to_bytes(input_tensor, "BYTES")


def deserialize_bytes_tensor(encoded_tensor: Any) -> Array:
    return np.array(unpack_elements(bytes(encoded_tensor)), dtype=object)
