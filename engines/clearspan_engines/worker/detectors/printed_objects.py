"""Finds an object in a BYTES output, which leaves as its printed form and not as its contents."""

import re
from numbers import Number

import numpy as np

from ...findings.catalogue.tensors import OBJECT_AS_TEXT
from ...findings.finding import Finding, clip
from .base import OutputDetector, ProducedTensor

_TEXT_TYPES = frozenset((bytes, str))
_PRINTED_BYTES = re.compile(r"""b(['"])[ -~]*\1""")


class PrintedObjectsDetector(OutputDetector):
    """Warns of an element whose `str` is meant for debugging, such as a dict, an array or None.

    Numbers, and classes that define `__str__` as paths and dates do, are printed on purpose.
    """

    datatypes = ("BYTES",)

    def inspect(self, output: ProducedTensor) -> Finding | None:
        array = output.array
        if not array.size:
            return None
        types = set(map(type, array.flat)) - _TEXT_TYPES if array.dtype.hasobject else ()
        if kind := min(filter(_prints_for_debugging, types), key=str, default=None):
            name = clip(kind.__name__, 100)
            return OBJECT_AS_TEXT(
                f"{output.subject} holds an object of type `{name}`, so Python's printed form of "
                "it is sent in its place",
                _hint_for(kind),
                element_type=name,
            )
        # A model that calls `str` on bytes does so for every element, so the first is enough.
        if isinstance(first := array.flat[0], str) and _PRINTED_BYTES.fullmatch(first):
            return OBJECT_AS_TEXT(
                f"{output.subject} holds the printed form of bytes, with a b and quotes around it",
                "call `.decode()` on the bytes in place of `str()`, or send them as they are",
                element_type="bytes",
            )
        return None


def _prints_for_debugging(kind: type) -> bool:
    if issubclass(kind, (str, bytes, bytearray, Number, np.generic)):
        return False
    return hasattr(kind, "__array__") or not any("__str__" in vars(c) for c in kind.__mro__[:-1])


def _hint_for(kind: type) -> str:
    if kind is type(None):
        return "send an empty string for a missing value, and fill every element of `np.empty`"
    if hasattr(kind, "__array__") or kind is memoryview:
        return "send its `.tobytes()`, or give the numbers an output with a numeric type"
    return "encode it first, as with `json.dumps`"
