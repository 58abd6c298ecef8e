"""Cuts the bytes of a gRPC call into messages."""

import struct

from msgspec import Struct

from ..refusals import malformed, too_large

# Each message begins with a flag that says whether it is compressed, and with its length.
PREFIX = struct.Struct(">BI")
# A health check needs no key, so its message must be too small to count against any budget.
# Reflection has the same limit, because its requests hold only a name.
MAX_SMALL_BYTES = 4 << 10


class Message(Struct, gc=False):
    """One whole gRPC message, without its prefix."""

    data: bytes | memoryview
    is_compressed: bool


class Inbox:
    """Buffers the bytes of a call's request until they make up a message."""

    __slots__ = ("_buffer", "_max_bytes", "_to_skip", "missing_bytes", "small_call")

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self.small_call = ""  # If the call takes only small messages, this names it in the refusal.
        self._buffer: bytes | bytearray = b""
        self._to_skip = 0
        self.missing_bytes = 0  # The message that `take` found unfinished needs this many more.

    @property
    def held_bytes(self) -> int:
        return len(self._buffer)

    @property
    def is_between_messages(self) -> bool:
        return not self._buffer and not self._to_skip

    def add(self, data: bytes) -> None:
        if self._to_skip:
            data, self._to_skip = data[self._to_skip :], max(0, self._to_skip - len(data))
        if not self._buffer:
            self._buffer = data
            return
        if isinstance(self._buffer, bytes):
            self._buffer = bytearray(self._buffer)
        self._buffer += data

    def take(self) -> Message | None:
        """Remove and return the next message, or None if it has not all arrived.

        Raises Fault if its prefix is invalid or declares too many bytes.
        """
        buffer, self.missing_bytes = self._buffer, 0
        if len(buffer) < PREFIX.size:
            return None
        flag, length = PREFIX.unpack_from(buffer)
        if flag > 1:
            raise malformed("the call's data is not gRPC messages", "use a gRPC client")
        if length > self._max_bytes:
            problem = f"the message has {length} bytes, which is more than {{}}"
            raise too_large(problem, "--max-request-bytes", self._max_bytes)
        if self.small_call and length > MAX_SMALL_BYTES:
            problem = f"{self.small_call}'s message has {length} bytes, more than {MAX_SMALL_BYTES}"
            raise malformed(problem, "send a shorter one")
        stop = PREFIX.size + length
        if stop > len(buffer):
            self.missing_bytes = stop - len(buffer)
            return None
        # Whichever is shorter is copied: the message, or what follows it.
        if 2 * stop > len(buffer):
            self._buffer = buffer[stop:]
            return Message(memoryview(buffer)[PREFIX.size : stop], bool(flag))
        self._buffer = rest = buffer if isinstance(buffer, bytearray) else bytearray(buffer)
        data = bytes(rest[PREFIX.size : stop])
        del rest[:stop]
        return Message(data, bool(flag))

    def beginning(self, size: int) -> Message:
        """Return the first `size` bytes of the unfinished message."""
        return Message(bytes(self._buffer[PREFIX.size : PREFIX.size + size]), bool(self._buffer[0]))

    def drop(self) -> None:
        """Discard the unfinished message, and the rest of it as it arrives."""
        self._buffer, self._to_skip, self.missing_bytes = b"", self.missing_bytes, 0
