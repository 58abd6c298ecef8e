"""Unpacks what a client compressed, up to a limit."""

import zlib

from .errors import malformed, too_large

CODINGS = (b"gzip", b"x-gzip", b"deflate")
_EITHER_HEADER = zlib.MAX_WBITS | 32  # tells gzip from zlib by itself
_STEP_BYTES = 8 << 10  # unpacks to 8 MiB at most


def decompress(data: bytes | memoryview, subject: str, flag: str, limit: int) -> bytes:
    """Raises Fault."""
    unpacker = zlib.decompressobj(_EITHER_HEADER)
    parts, size, view = [], 0, memoryview(data)
    try:
        for start in range(0, len(data), _STEP_BYTES):
            parts.append(unpacker.decompress(view[start : start + _STEP_BYTES]))
            size += len(parts[-1])
            if size > limit:
                raise too_large(f"{subject} unpacks to more than {{}} bytes", flag, limit)
            if unpacker.unused_data:
                raise zlib.error("other bytes follow it")
        if not unpacker.eof:
            raise zlib.error("it ends early")
    except zlib.error as error:
        hint = "compress it, or do not say that it is compressed"
        raise malformed(f"{subject} is not whole gzip or deflate data: {error}", hint) from None
    return b"".join(parts)


def peek(start: bytes, size: int) -> bytes:
    """The first bytes of what is still arriving, as far as they can be unpacked."""
    try:
        return zlib.decompressobj(_EITHER_HEADER).decompress(start, size)
    except zlib.error:
        return b""
