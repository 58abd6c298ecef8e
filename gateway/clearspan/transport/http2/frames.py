"""The layout of frames."""

import struct
from enum import IntEnum

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS = range(5)
PUSH_PROMISE, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = range(5, 10)
END_STREAM = ACK = 1
END_HEADERS, PADDED, HAS_PRIORITY = 4, 8, 32
HEADER_TABLE_SIZE, ENABLE_PUSH, MAX_CONCURRENT_STREAMS = 1, 2, 3
INITIAL_WINDOW_SIZE, MAX_FRAME_SIZE = 4, 5

LARGEST = 2**31 - 1  # of a window, and of a stream's id
DEFAULT_WINDOW_BYTES = 65_535
DEFAULT_FRAME_BYTES = 16_384
NUMBER = struct.Struct(">I")
SETTING = struct.Struct(">HI")
HEAD = struct.Struct(">IBI")  # the length and the type share the first number
PRIORITY_BYTES = 5


class Reason(IntEnum):
    NO_ERROR = 0
    PROTOCOL_ERROR = 1
    INTERNAL_ERROR = 2
    FLOW_CONTROL_ERROR = 3
    STREAM_CLOSED = 5
    FRAME_SIZE_ERROR = 6
    REFUSED_STREAM = 7
    CANCEL = 8
    COMPRESSION_ERROR = 9
    ENHANCE_YOUR_CALM = 11


_SETTING_RANGES = {
    ENABLE_PUSH: (0, 1, Reason.PROTOCOL_ERROR),
    INITIAL_WINDOW_SIZE: (0, LARGEST, Reason.FLOW_CONTROL_ERROR),
    MAX_FRAME_SIZE: (DEFAULT_FRAME_BYTES, 2**24 - 1, Reason.PROTOCOL_ERROR),
}


class PeerError(Exception):
    """The client broke the protocol or a limit, so the connection cannot go on."""

    def __init__(self, problem: str, reason: Reason = Reason.PROTOCOL_ERROR) -> None:
        super().__init__(problem)
        self.reason = reason


def frame_head(kind: int, flags: int, stream: int, size: int) -> bytes:
    return HEAD.pack(size << 8 | kind, flags, stream)


def frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return HEAD.pack(len(payload) << 8 | kind, flags, stream) + payload


def reset(stream: int, reason: Reason) -> bytes:
    return frame(RST_STREAM, 0, stream, NUMBER.pack(reason))


def window_update(stream: int, size: int) -> bytes:
    return frame(WINDOW_UPDATE, 0, stream, NUMBER.pack(size))


def goaway(last_stream: int, reason: Reason = Reason.NO_ERROR, problem: str = "") -> bytes:
    return frame(GOAWAY, 0, 0, NUMBER.pack(last_stream) + NUMBER.pack(reason) + problem.encode())


def content(kind: int, flags: int, payload: bytes) -> bytes:
    """A DATA or HEADERS frame without its padding and priority. Raises PeerError."""
    start, stop = 0, len(payload)
    if flags & PADDED:
        start, stop = 1, stop - int.from_bytes(payload[:1])
    if flags & HAS_PRIORITY and kind == HEADERS:
        start += PRIORITY_BYTES
    if start > stop:
        raise PeerError("a frame is shorter than its padding")
    return payload[start:stop]


def read_settings(payload: bytes) -> dict[int, int]:
    """Raises PeerError."""
    if len(payload) % SETTING.size:
        raise PeerError("a SETTINGS frame has the wrong length", Reason.FRAME_SIZE_ERROR)
    pairs = list(SETTING.iter_unpack(payload))
    for key, value in pairs:
        least, most, reason = _SETTING_RANGES.get(key, (value, value, Reason.NO_ERROR))
        if not least <= value <= most:
            raise PeerError(f"setting {key} cannot be {value}", reason)
    return dict(pairs)
