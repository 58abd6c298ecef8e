"""Finds the structure of JSON text without building its values, which take far more memory."""

import re
from collections.abc import Iterator

import numpy as np

_MASK_STEP_BYTES = 128 << 10
_PIECE_BYTES = 32 << 10
_QUOTE, _FILLER = b'"_'
_OPENING = re.compile(rb"[\[ \t\r\n]*")
_B64_OBJECT = re.compile(rb'\{\s{0,200}"b64"')


def mask_strings(text: bytes) -> bytes | bytearray:
    """Overwrite the inside of each string, so that all the punctuation left is JSON's own."""
    if b'"' not in text:
        return text
    if b"\\" in text:
        text = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    masked = bytearray(text)
    codes = np.frombuffer(masked, np.uint8)
    starts_inside = False
    for start in range(0, len(codes), _MASK_STEP_BYTES):
        if starts_inside or masked.find(b'"', start, start + _MASK_STEP_BYTES) >= 0:
            step = codes[start : start + _MASK_STEP_BYTES]
            is_quote = step == _QUOTE
            is_inside = np.logical_xor.accumulate(is_quote) ^ starts_inside
            starts_inside = bool(is_inside[-1])
            np.putmask(step, is_inside & ~is_quote, _FILLER)
    return masked


def count_values(text: bytes) -> int:
    """Count the values at all depths. An empty array or object counts twice."""
    masked = mask_strings(text)
    return 1 + masked.count(b",") + masked.count(b"[") + masked.count(b"{")


def count_keys(text: bytes) -> int:
    """Count the members of objects at all depths."""
    return mask_strings(text).count(b":")


def array_pieces(text: bytes) -> Iterator[bytes]:
    """Cut a valid array, nested or flat, into short arrays with the same elements in order.

    No tensor holds an object, so the first one is given as `{}` and ends the last piece. Only a
    leading key `b64` is kept, because that mistake has a hint of its own.
    """
    masked = mask_strings(text)
    first_object = masked.find(b"{")
    end = len(text) if first_object < 0 else first_object
    start = depth = 0
    while True:
        comma = masked.find(b",", start + _PIECE_BYTES, end)
        stop = end if comma < 0 else comma
        opening = b"[" * depth
        depth += _depth_change(masked, start, stop)
        ending = b""
        if stop == first_object:
            ending = b'{"b64":""}' if _B64_OBJECT.match(text, stop) else b"{}"
        yield b"".join((opening, memoryview(text)[start:stop], ending, b"]" * depth))
        if comma < 0:
            return
        start = comma + 1


def _depth_change(masked: bytes | bytearray, start: int, stop: int) -> int:
    # numpy counts several times as fast as `bytes.count`.
    codes = np.frombuffer(masked, np.uint8, stop - start, start)
    return int(np.count_nonzero(codes == ord("[")) - np.count_nonzero(codes == ord("]")))


def leading_shape(text: bytes) -> tuple[int, ...]:
    """Return the length of a valid array, of its first element if that is an array, and so on."""
    masked = mask_strings(text)
    first = opening.end() if (opening := _OPENING.match(masked)) else 0
    rank = masked.count(b"[", 0, first)
    shape = [1] * rank
    if masked[first : first + 1] == b"]":
        shape[-1] = 0
    depth = lowest = rank
    for start in range(first, len(masked), _PIECE_BYTES):
        piece = masked[start : start + _PIECE_BYTES]
        codes = np.frombuffer(piece, np.uint8)
        if b"[" not in piece and b"]" not in piece:
            if 0 < depth == lowest:
                shape[depth - 1] += int(np.count_nonzero(codes == ord(",")))
            continue
        codes = codes[(codes == ord("[")) | (codes == ord("]")) | (codes == ord(","))]
        depths = depth + np.cumsum((codes == ord("[")).astype(np.int8) - (codes == ord("]")))
        # The first array at a level is open until the depth first falls below that level.
        lowests = np.minimum(np.minimum.accumulate(depths), lowest)
        commas = np.bincount(depths[(codes == ord(",")) & (depths == lowests)], minlength=rank + 1)
        shape = [size + int(more) for size, more in zip(shape, commas[1:], strict=True)]
        depth, lowest = int(depths[-1]), int(lowests[-1])
    return tuple(shape)
