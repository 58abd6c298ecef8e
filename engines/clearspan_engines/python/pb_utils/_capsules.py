"""Bare DLPack capsules. numpy has no BF16, so a capsule's type is changed on its way in and out."""

import ctypes
from typing import Any

DLPACK_CPU = (1, 0)
DLPACK_CUDA = 2
UINT16, BF16 = b"\x01\x10", b"\x04\x10"  # Each is DLPack's code for the type, then its bits.

# In a DLTensor, the type follows the fields data, device and ndim.
_TYPE_OFFSET = ctypes.sizeof(ctypes.c_void_p) + 12
_get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def relabel(capsule: Any, old: bytes, new: bytes) -> bool:
    """Change a capsule's type from `old` to `new`, and return whether it had the old type."""
    try:
        address = _get_pointer(capsule, b"dltensor") + _TYPE_OFFSET
    except ValueError:  # It is used up, versioned or not a capsule. numpy will judge that.
        return False
    if ctypes.string_at(address, len(old)) != old:
        return False
    ctypes.memmove(address, new, len(new))
    return True


class Capsule:
    """Wraps a bare capsule in the `__dlpack__` protocol, which is all that numpy reads."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_options: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CPU
