"""Tensor, and the helpers that convert between Triton's types and numpy's."""

import sys
from time import monotonic_ns
from typing import Any

import numpy as np

from ...contract.events import span_event
from ...contract.tensors import DTYPES, Array, datatype_of, to_bytes, unpack_elements
from ...worker.ledger import active_batch
from ...worker.outputs import NamedArray
from . import _state
from ._errors import TritonModelException
from ._text import as_text

# In the order of Triton's DataType enum, which starts at 1.
_TYPE_NAMES = [
    "BOOL",
    *(f"{kind}{bits}" for kind in ("UINT", "INT") for bits in (8, 16, 32, 64)),
    *("FP16", "FP32", "FP64", "BYTES", "BF16"),
]
_DLPACK_CPU = (1, 0)
_DLPACK_CUDA = 2

TRITON_STRING_TO_NUMPY: dict[str, Any] = {
    **{f"TYPE_{name.replace('BYTES', 'STRING')}": DTYPES[name].type for name in _TYPE_NAMES},
    "TYPE_BOOL": bool,
}


class Tensor(NamedArray):
    __slots__ = ()

    def __init__(self, name: str, numpy_array: Any) -> None:
        if type(name) is not str or not name:
            name = _as_name(name)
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
        try:
            result = _import(name, tensor)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise TritonModelException(f"DLPack cannot import tensor `{name}`: {error}") from error
        caller = sys._getframe(1)
        result.made_at = (caller.f_code.co_filename, caller.f_lineno)
        return result


class _Foreign(Tensor):
    """A tensor that numpy cannot view: one on a GPU, or in BF16.

    DLPack hands out the original. `array` is in host memory, which is how it leaves the process.
    """

    __slots__ = ("_source",)

    def __init__(self, name: str, source: Any, array: Array) -> None:
        super().__init__(name, array)
        self._source = source

    def is_cpu(self) -> bool:
        return self.__dlpack_device__()[0] != _DLPACK_CUDA

    def triton_dtype(self) -> int:
        is_bf16 = "bfloat16" in str(getattr(self._source, "dtype", ""))
        return _TYPE_NAMES.index("BF16") + 1 if is_bf16 else super().triton_dtype()

    def __dlpack__(self, stream: Any = None, **options: Any) -> Any:
        return self._source.__dlpack__(stream=stream, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        kind, index = self._source.__dlpack_device__()
        return int(kind), index


def _import(name: str, source: Any) -> Tensor:
    if isinstance(source, _Foreign):
        return _Foreign(name, source._source, source.array)
    if isinstance(source, Tensor):
        return Tensor(name, source.array)
    torch = sys.modules.get("torch")
    if not hasattr(source, "__dlpack__"):
        # Unlike numpy, PyTorch opens a capsule of any device and type.
        source = torch.from_dlpack(source) if torch else _Capsule(source)
    kind, index = source.__dlpack_device__()
    started_ns = monotonic_ns()
    if torch and isinstance(source, torch.Tensor):
        source = source.detach()
        is_bf16 = source.dtype == torch.bfloat16
        array = (source.view(torch.uint16) if is_bf16 else source).numpy(force=True)
        if is_bf16 and kind != _DLPACK_CUDA:
            return _Foreign(name, source, array)
    elif kind == _DLPACK_CUDA:
        array = np.from_dlpack(source, device="cpu")  # the producer copies; needs numpy 2.1
    else:
        array = np.from_dlpack(source)
    if kind != _DLPACK_CUDA:
        # numpy cannot tell that an unversioned capsule is writable, but Triton's tensors are.
        return Tensor(name, array if array.flags.writeable else array.copy())
    if batch := active_batch():
        facts = {"clearspan.device": f"cuda:{index}", "clearspan.tensor": name}
        copy = span_event("copy_out", started_ns, monotonic_ns(), facts, shared=len(batch.ids) > 1)
        _state.desk.note(copy, batch.ids)
    return _Foreign(name, source, array)


class _Capsule:
    """Offers a bare DLPack capsule through the protocol that numpy reads."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_options: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU


def _as_name(name: object) -> str:
    if not (name and isinstance(name, (str, bytes))):
        raise TritonModelException(f"a tensor's name must be a non-empty string, not {name!r}")
    return as_text(name)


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
