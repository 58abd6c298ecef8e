"""Trace and span ids, and the W3C `traceparent` header."""

import os
import re
from collections.abc import Iterator
from hashlib import blake2b
from itertools import chain
from typing import NamedTuple

_IDS_AT_A_TIME = 128
_TRACEPARENT = re.compile(r"(?!ff)([0-9a-f]{2})-([0-9a-f]{32})-([0-9a-f]{16})-([0-9a-f]{2})(-.*)?")


class Parent(NamedTuple):
    """The caller's span, as a `traceparent` header gives it."""

    trace_id: str
    span_id: str
    sampled: bool


def new_ids() -> Iterator[tuple[str, str]]:
    """Yield pairs of a span ID and a trace ID. They are made in bulk, which is cheaper."""

    def some(size: int) -> list[str]:
        return os.urandom(size * _IDS_AT_A_TIME).hex(" ", size).split()

    return chain.from_iterable(iter(lambda: zip(some(8), some(16), strict=True), None))


def parse_traceparent(header: str) -> Parent | None:
    """Parse the header. An invalid one gives None, and the standard then says to start a trace."""
    match = _TRACEPARENT.fullmatch(header.strip())
    if match is None:
        return None
    version, trace_id, span_id, flags, rest = match.groups()
    if (version == "00" and rest) or not trace_id.strip("0") or not span_id.strip("0"):
        return None
    return Parent(trace_id, span_id, bool(int(flags, 16) & 1))


def format_traceparent(parent: Parent) -> str:
    return f"00-{parent.trace_id}-{parent.span_id}-{parent.sampled:02x}"


def inner_span_id(root_span_id: str, step_number: int, role: str = "model") -> str:
    """Derive the ID of a span below the root. Doing so on demand keeps it off the hot path."""
    return blake2b(f"{root_span_id}/{step_number}/{role}".encode(), digest_size=8).hexdigest()
