"""Decompresses what a client sent, up to a limit on its size."""

import io
import zlib

from ..transport.refusals import malformed, too_large
from .offload import INLINE_BYTES, charge, leave_loop

CODINGS = (b"gzip", b"x-gzip", b"deflate")
_EITHER_HEADER = zlib.MAX_WBITS | 32  # With this, zlib accepts both gzip's header and its own.
_STEP_BYTES = 8 << 10  # One step can unpack to 8 MiB at most.
_CHARGE_STEP_BYTES = 4 << 20


def decompress(data: bytes | memoryview, subject: str, flag: str, limit: int) -> bytes:
    """Unpack gzip or deflate data, and count the result against the budget as it grows.

    `subject` names the data in errors, and `flag` is the setting behind `limit`. Raises Fault, or
    TooHeavyError on the event loop.
    """
    if len(data) > INLINE_BYTES or not _unpacks_to_little(data):
        leave_loop()
    unpacker = zlib.decompressobj(_EITHER_HEADER)
    unpacked, charged, view = io.BytesIO(), 0, memoryview(data)
    try:
        for start in range(0, len(data), _STEP_BYTES):
            unpacked.write(unpacker.decompress(view[start : start + _STEP_BYTES]))
            size = unpacked.tell()
            if size > limit:
                raise too_large(f"{subject} unpacks to more than {{}} bytes", flag, limit)
            if size - charged > _CHARGE_STEP_BYTES:
                charge(size)
                charged = size
            if unpacker.unused_data:
                raise zlib.error("other bytes follow it")
        if not unpacker.eof:
            raise zlib.error("it ends early")
    except zlib.error as error:
        hint = "compress it, or do not say that it is compressed"
        raise malformed(f"{subject} is not whole gzip or deflate data: {error}", hint) from None
    charge(unpacked.tell())
    return unpacked.getvalue()


def _unpacks_to_little(data: bytes | memoryview) -> bool:
    try:
        return len(zlib.decompressobj(_EITHER_HEADER).decompress(data, INLINE_BYTES)) < INLINE_BYTES
    except zlib.error:
        return True  # It breaks within its first few bytes, and `decompress` will say how.


def peek(start: bytes, size: int) -> bytes:
    """Unpack up to `size` bytes from the start of a message that is still arriving."""
    try:
        return zlib.decompressobj(_EITHER_HEADER).decompress(start, size)
    except zlib.error:
        return b""
