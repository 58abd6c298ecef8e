"""Tensor, and the helpers that convert between Triton's types and numpy's."""

import sys
from time import monotonic_ns
from typing import Any

import numpy as np

from ...sdk import (
    DTYPES,
    Array,
    NamedArray,
    active_batch,
    datatype_of,
    span_event,
    to_bytes,
    unpack_elements,
)
from . import _state
from ._capsules import BF16, DLPACK_CPU, DLPACK_CUDA, UINT16, Capsule, relabel
from ._errors import TritonModelException
from ._text import as_text

# These are in the order of Triton's DataType enum, which starts at 1.
_TYPE_NAMES = [
    "BOOL",
    *(f"{kind}{bits}" for kind in ("UINT", "INT") for bits in (8, 16, 32, 64)),
    *("FP16", "FP32", "FP64", "BYTES", "BF16"),
]
_blank = object.__new__

TRITON_STRING_TO_NUMPY: dict[str, Any] = {
    **{f"TYPE_{name.replace('BYTES', 'STRING')}": DTYPES[name].type for name in _TYPE_NAMES},
    "TYPE_BOOL": bool,
}


class Tensor(NamedArray):
    """A named array. It remembers the model's line that made it, for findings to point at."""

    __slots__ = ()

    def __init__(self, name: str, numpy_array: Any) -> None:
        if type(name) is not str or not name:
            name = _as_name(name)
        array = numpy_array if type(numpy_array) is np.ndarray else _as_array(name, numpy_array)
        # Triton copies these two kinds of array, so a model may go on to change them.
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
        return numpy_to_triton_type(self.array.dtype) or 0

    def is_cpu(self) -> bool:
        return True

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    def __dlpack__(self, stream: Any = None, **options: Any) -> Any:
        if datatype_of(self.array.dtype) == "BYTES":
            raise TritonModelException(f"DLPack cannot carry the string tensor `{self.label}`")
        # An unversioned capsule cannot say that it is read-only, so numpy would refuse to make it.
        array = self.array if options.get("max_version") else writable(self.array)
        return array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CPU

    @staticmethod
    def from_dlpack(name: str, tensor: Any) -> "Tensor":
        try:
            result = _import(name, tensor)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise TritonModelException(f"DLPack cannot import tensor `{name}`: {error}") from error
        caller = sys._getframe(1)
        result.made_at = (caller.f_code.co_filename, caller.f_lineno)
        return result


class _Bf16(Tensor):
    """A BF16 tensor, whose `array` holds the bits as uint16."""

    __slots__ = ()

    def triton_dtype(self) -> int:
        return _TYPE_NAMES.index("BF16") + 1

    def __dlpack__(self, stream: Any = None, **options: Any) -> Any:
        capsule = (self.array.copy() if options.get("copy") else self.array).__dlpack__()
        relabel(capsule, UINT16, BF16)
        return capsule


class _OnGpu(Tensor):
    """A tensor that numpy cannot view.

    DLPack hands out the original. `array` is in host memory, which is how it leaves the process.
    """

    __slots__ = ("_source",)

    def __init__(self, name: str, source: Any, array: Array) -> None:
        super().__init__(name, array)
        self._source = source

    def is_cpu(self) -> bool:
        return False

    def triton_dtype(self) -> int:
        is_bf16 = "bfloat16" in str(getattr(self._source, "dtype", ""))
        return _TYPE_NAMES.index("BF16") + 1 if is_bf16 else super().triton_dtype()

    def __dlpack__(self, stream: Any = None, **options: Any) -> Any:
        source, torch = self._source, sys.modules.get("torch")
        # PyTorch exports a tensor only while its GPU is the thread's current one.
        if torch and isinstance(source, torch.Tensor):
            with torch.cuda.device(source.device):
                return source.__dlpack__(stream=stream, **options)
        return source.__dlpack__(stream=stream, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        kind, index = self._source.__dlpack_device__()
        return int(kind), index


def _import(name: str, source: Any) -> Tensor:
    if isinstance(source, _OnGpu):
        return _OnGpu(name, source._source, source.array)
    if isinstance(source, Tensor):
        return (_Bf16 if isinstance(source, _Bf16) else Tensor)(name, source.array)
    torch, is_bf16 = sys.modules.get("torch"), False
    if hasattr(source, "__dlpack__"):
        pass
    elif torch:  # Unlike numpy, it opens a capsule of any device.
        source = torch.from_dlpack(source)
    else:
        is_bf16, source = relabel(source, BF16, UINT16), Capsule(source)
    kind, index = source.__dlpack_device__()
    started_ns = monotonic_ns()
    if torch and isinstance(source, torch.Tensor):
        source = source.detach()
        is_bf16 = source.dtype == torch.bfloat16
        array = (source.view(torch.uint16) if is_bf16 else source).numpy(force=True)
    elif kind == DLPACK_CUDA:
        # The producer makes the copy, which needs numpy 2.1.
        array = np.from_dlpack(source, device="cpu")
    else:
        array = np.from_dlpack(source)
    if kind != DLPACK_CUDA:
        # numpy cannot tell that an unversioned capsule is writable, but Triton's tensors are.
        return (_Bf16 if is_bf16 else Tensor)(name, writable(array))
    if batch := active_batch():
        facts = {"clearspan.device": f"cuda:{index}", "clearspan.tensor": name}
        copy = span_event("copy_out", started_ns, monotonic_ns(), facts, shared=len(batch.ids) > 1)
        _state.worker.reporter.note(copy, batch.ids)
    return _OnGpu(name, source, array)


def _as_name(name: object) -> str:
    if not (name and isinstance(name, (str, bytes))):
        raise TritonModelException(f"a tensor's name must be a non-empty string, not {name!r}")
    return as_text(name)


def _as_array(name: str, value: Any) -> Array:
    if value is None:
        raise TritonModelException(f"tensor `{name}` was given None in place of an array")
    return np.asarray(value)


def writable(array: Array) -> Array:
    return array if array.flags.writeable else array.copy()


def received_tensor(name: str, datatype: str, array: Array) -> Tensor:
    """Wrap an array that came from the gateway, without copying or checking it."""
    tensor = _blank(_Bf16 if datatype == "BF16" else Tensor)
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
