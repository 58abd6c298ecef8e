"""Frames to bytes and back."""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec import DecodeError, msgpack

from .frames import PACKET_LENGTH, Frame

_encode = msgpack.Encoder().encode
_LENGTH_BYTES, _read_length = PACKET_LENGTH.size, PACKET_LENGTH.unpack_from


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
        try:
            size = len(data) - _LENGTH_BYTES
            if size > 0 and not self._partial and _read_length(data)[0] == size:
                only: list[Any] = self._decode(data[_LENGTH_BYTES:])
                return only
            return self._split(data)
        except (RecursionError, UnicodeError) as error:  # the second in older msgspec
            raise DecodeError(str(error)) from None

    def _split(self, data: bytes) -> list[Any]:
        partial = self._partial
        if partial:
            partial += data
        frames: list[Any] = []
        with memoryview(partial or data) as view:
            offset, size = 0, len(view)
            while (start := offset + _LENGTH_BYTES) <= size:
                stop = start + _read_length(view, offset)[0]
                if stop > size:
                    break
                frames += self._decode(view[start:stop])
                offset = stop
        if partial:
            del partial[:offset]
        elif offset < size:
            partial += data[offset:]
        return frames
