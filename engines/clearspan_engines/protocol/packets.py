"""Encodes frames as packets of bytes, and decodes them again."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import DecodeError, EncodeError, msgpack

from ..findings.catalogue.workers import VALUE_UNENCODABLE
from ..findings.finding import Finding
from .frames import PACKET_LENGTH, Execute, Frame, Invoke, Load, Noted, Response

# These come from a type that msgpack lacks, an integer over 64 bits, a lone surrogate, a value
# that contains itself, or a packet of 4 GiB or more.
ENCODING_ERRORS = (
    EncodeError,
    TypeError,
    OverflowError,
    UnicodeError,
    RecursionError,
    struct.error,
)
_SUBJECTS: dict[type, str] = {
    Execute: "a request",
    Response: "a response",
    Invoke: "a call to another model",
    Noted: "a trace event",
    Load: "the path or config",
}

_encode = msgpack.Encoder().encode
_LENGTH_BYTES, _read_length = PACKET_LENGTH.size, PACKET_LENGTH.unpack_from


def pack(frames: Sequence[Frame]) -> bytes:
    """Encode frames as one packet, or raise one of ENCODING_ERRORS."""
    body = _encode(frames)
    return PACKET_LENGTH.pack(len(body)) + body


def explain_unencodable(frame: Frame, error: Exception, load: Load) -> Finding:
    subject = _SUBJECTS.get(type(frame), "a message")
    return VALUE_UNENCODABLE(
        f"{subject} of model `{load.model}` cannot pass between the server and its worker: {error}",
        "use valid Unicode, integers of up to 64 bits, plain Python types, and less than 4 GiB",
        model=load.model,
        version=load.version,
    )


class Unpacker:
    """Takes a byte stream in pieces of any size, and gives the frames that are whole."""

    def __init__(self, frame_type: Any, open_block: Callable[[int, memoryview], Any]) -> None:
        self._decode = msgpack.Decoder(list[frame_type], ext_hook=open_block).decode
        self._partial = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        """Return the frames that these bytes complete. Raise DecodeError for a malformed packet."""
        try:
            size = len(data) - _LENGTH_BYTES
            if size > 0 and not self._partial and _read_length(data)[0] == size:
                only: list[Any] = self._decode(data[_LENGTH_BYTES:])
                return only
            return self._split(data)
        except (RecursionError, UnicodeError) as error:  # Older msgspec raises UnicodeError.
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
