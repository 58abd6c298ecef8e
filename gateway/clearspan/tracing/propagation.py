"""The W3C headers `tracestate` and `baggage`, which a gateway passes on to remote models.

Both are lists of members, separated by commas. A member that is invalid or does not fit is left
out, because gRPC fails a whole call for metadata that is not printable ASCII or is too large.

OpenTelemetry's propagators are not used here, because they log each invalid header that they see,
and so would let any client fill the log.
"""

import re
from collections.abc import Iterable, Iterator
from urllib.parse import unquote_to_bytes

_MAX_READ_BYTES = 8192
_MAX_TRACESTATE_BYTES = 512
_MAX_TRACESTATE_MEMBERS = 32
# gRPC servers accept 8 KiB of metadata by default, and the rest of it needs room too.
_MAX_BAGGAGE_BYTES = 4096
_TRACESTATE_MEMBER = re.compile(
    rb"([a-z][-a-z0-9_*/]{0,255}|[a-z0-9][-a-z0-9_*/]{0,240}@[a-z][-a-z0-9_*/]{0,13})"
    rb"=[ -+\--<>-~]{1,256}"
)
_BAGGAGE_MEMBER = re.compile(rb"[-\w!#$%&'*+.^`|~]+ *=[ -~]*")


def read_tracestate(header: bytes) -> str:
    """Return the members of a `tracestate` that can be passed on. Of equal keys, the first wins."""
    by_key: dict[bytes, bytes] = {}
    for member in _members(header):
        if match := _TRACESTATE_MEMBER.fullmatch(member):
            by_key.setdefault(match[1], member)
    return _join_within(list(by_key.values())[:_MAX_TRACESTATE_MEMBERS], _MAX_TRACESTATE_BYTES)


def read_baggage(header: bytes) -> str:
    """Return the members of a `baggage` header that can be passed on."""
    return _join_within(filter(_BAGGAGE_MEMBER.fullmatch, _members(header)), _MAX_BAGGAGE_BYTES)


def baggage_value(header: bytes, key: bytes) -> bytes:
    """Return the decoded value of a key, without its properties, or nothing if it is absent."""
    for member in _members(header):
        name, _, value = member.partition(b";")[0].partition(b"=")
        if name.rstrip() == key:
            return unquote_to_bytes(value.strip())
    return b""


def _members(header: bytes) -> Iterator[bytes]:
    if len(header) > _MAX_READ_BYTES:
        header = header[: _MAX_READ_BYTES + 1].rpartition(b",")[0]
    return map(bytes.strip, header.split(b","))


def _join_within(members: Iterable[bytes], max_bytes: int) -> str:
    kept, room = [], max_bytes + len(b",")
    for member in members:
        if (size := len(member) + len(b",")) <= room:
            kept.append(member)
            room -= size
    return b",".join(kept).decode("ascii")
