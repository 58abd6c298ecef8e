"""Finds binary data that has lost its trailing zero bytes in one of numpy's `S` arrays."""

from ...findings.catalogue.tensors import BYTES_TRUNCATED
from ...findings.finding import Finding
from ...protocol.tensors import Array
from .base import OutputDetector, ProducedTensor

_MAX_LOST_BYTES = 16


class TruncatedBytesDetector(OutputDetector):
    """Warns when a fixed-width array seems to hold packed numbers, and not text."""

    datatypes = ("BYTES",)

    def inspect(self, output: ProducedTensor) -> Finding | None:
        array, width = output.array, output.array.itemsize
        if array.dtype.kind != "S" or (element := _stripped_element(array)) is None:
            return None
        return BYTES_TRUNCATED(
            f"{output.subject} is binary data in a fixed-width S{width} array, which strips "
            f"trailing zero bytes: {len(element)} of {width} are left",
            "build the array with `dtype=object`",
            expected_bytes=width,
            actual_bytes=len(element),
        )


def _stripped_element(array: Array) -> bytes | None:
    """Return an element that seems to have lost zero bytes. Padding after text is no loss."""
    elements: list[bytes] = array.ravel().tolist()
    longest = max(elements, key=len, default=b"")
    if len(longest) < array.itemsize:
        return longest if _looks_binary(longest) else None
    # Beside a whole element, a short one may be short by nature: a token, or an encoded image.
    # Packed numbers have zero bytes inside, are of one size, and end in no common marker.
    short = [item for item in elements if 0 < array.itemsize - len(item) <= _MAX_LOST_BYTES]
    is_packed = any(b"\0" in item for item in elements) and len({e[-1:] for e in elements}) > 1
    return next(filter(None, short), None) if is_packed else None


def _looks_binary(data: bytes) -> bool:
    try:
        text = data.decode()
    except UnicodeDecodeError:
        return True
    return any(character < " " and not character.isspace() for character in text)
