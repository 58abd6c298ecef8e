"""Header blocks (HPACK, RFC 7541)."""

import hpack
from hpack.hpack import encode_integer
from msgspec import Struct

from .frames import PeerError, Reason

_OVERHEAD_BYTES = 32  # of each field, as the protocol counts it
_MAX_REMEMBERED_BLOCKS = 16
_MAX_REMEMBERED_BLOCK_BYTES = 512


class Head(Struct, frozen=True, gc=False):
    """Several streams may share one, so its fields are never changed."""

    fields: dict[bytes, bytes]
    size: int


class HeadReader:
    """A client mostly repeats one block, which means the same until the shared table changes."""

    def __init__(self, max_bytes: int) -> None:
        self._decoder = hpack.Decoder(max_bytes)
        self._remembered: dict[bytes, Head] = {}

    def read(self, block: bytes) -> Head:
        """Raises PeerError."""
        if head := self._remembered.get(block):
            return head
        table = self._decoder.header_table
        entries = table.dynamic_entries
        capacity, count, newest = table.maxsize, len(entries), entries[0] if entries else None
        try:
            pairs = [(bytes(name), bytes(value)) for name, value in self._decode(block)]
        except hpack.OversizedHeaderListError:
            raise far_too_large() from None
        except hpack.HPACKError:  # its message may quote a secret
            raise PeerError("a header block cannot be decoded", Reason.COMPRESSION_ERROR) from None
        size = sum([len(name) + len(value) + _OVERHEAD_BYTES for name, value in pairs])
        head = Head(dict(pairs), size)
        if (capacity, count) != (table.maxsize, len(entries)) or (
            entries and entries[0] is not newest
        ):
            self._remembered.clear()
        elif len(block) <= _MAX_REMEMBERED_BLOCK_BYTES:
            if len(self._remembered) >= _MAX_REMEMBERED_BLOCKS:
                self._remembered.clear()
            self._remembered[block] = head
        return head

    def _decode(self, block: bytes) -> list[tuple[bytes, bytes]]:
        return self._decoder.decode(block, raw=True)  # type: ignore[return-value]


def far_too_large() -> PeerError:
    problem = "the metadata is far larger than --max-header-bytes"
    return PeerError(problem, Reason.ENHANCE_YOUR_CALM)


def field(name: bytes, value: bytes) -> bytes:
    """A literal that uses no table, so blocks can be joined, reused and sent in any order."""
    return b"".join(
        (b"\0", encode_integer(len(name), 7), name, encode_integer(len(value), 7), value)
    )
