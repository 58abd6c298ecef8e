"""Frames to bytes and back."""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec import DecodeError, msgpack

from .frames import PACKET_LENGTH, Frame

_encode = msgpack.Encoder().encode


def pack(frames: Sequence[Frame]) -> bytes:
    body = _encode(frames)
    return PACKET_LENGTH.pack(len(body)) + body


class Unpacker:
    """Takes a byte stream in pieces of any size, and gives the frames that are whole."""

    def __init__(self, frame_type: Any, open_block: Callable[[int, memoryview], Any]) -> None:
        self._decode = msgpack.Decoder(list[frame_type], ext_hook=open_block).decode
        self._partial = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        """Raises msgspec.DecodeError if a packet is not a list of the expected frames."""
        partial = self._partial
        if partial:
            partial += data
        frames: list[Any] = []
        with memoryview(partial or data) as view:
            offset, size = 0, len(view)
            while (start := offset + PACKET_LENGTH.size) <= size:
                stop = start + PACKET_LENGTH.unpack_from(view, offset)[0]
                if stop > size:
                    break
                try:
                    frames += self._decode(view[start:stop])
                except (RecursionError, UnicodeError) as error:  # the second in older msgspec
                    raise DecodeError(str(error)) from None
                offset = stop
        if partial:
            del partial[:offset]
        elif offset < size:
            partial += data[offset:]
        return frames
