"""The tokens of a group of requests or calls: exact counts, and sketches of their times."""

import struct
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from ...tracing.records import TokenTotals
from .sketch import Integers, Sketch, bins_of, merge_sketches, sketch_of

_COLUMNS = 5
_pack = struct.Struct(f"{_COLUMNS}q").pack


class TokenTally(Struct, array_like=True, gc=False):
    """A sketch is None if no member got far enough to have that time, as with embeddings."""

    input_tokens: int
    output_tokens: int
    cached_tokens: int
    first_token: Sketch | None
    per_token: Sketch | None


def pack_tokens(totals: TokenTotals, arrived_ns: int | None) -> bytes:
    """Make a call's row for `tally_tokens`. With no time of arrival, its first token is untimed."""
    is_timed = arrived_ns is not None and totals.first_token_ns
    return _pack(
        totals.input_tokens,
        totals.output_tokens,
        totals.cached_tokens,
        max(1, totals.first_token_ns - (arrived_ns or 0)) if is_timed else 0,
        totals.decode_ns // totals.decode_steps if totals.decode_steps else 0,
    )


def tally_tokens(rows: bytes) -> TokenTally | None:
    """Tally the rows that `pack_tokens` made."""
    if not rows:
        return None
    inputs, outputs, cached, first_ns, each_ns = (
        np.frombuffer(rows, np.int64).reshape(-1, _COLUMNS).T
    )
    counts = (int(inputs.sum()), int(outputs.sum()), int(cached.sum()))
    return TokenTally(*counts, _sketch_of_known(first_ns), _sketch_of_known(each_ns))


def add_token_tallies(tallies: Sequence[TokenTally | None]) -> TokenTally | None:
    known = [tally for tally in tallies if tally is not None]
    if not known:
        return None
    return TokenTally(
        sum([tally.input_tokens for tally in known]),
        sum([tally.output_tokens for tally in known]),
        sum([tally.cached_tokens for tally in known]),
        _merge_known([tally.first_token for tally in known]),
        _merge_known([tally.per_token for tally in known]),
    )


def _sketch_of_known(durations_ns: Integers) -> Sketch | None:
    known = durations_ns[durations_ns > 0]
    return sketch_of(bins_of(known), np.ones_like(known)) if len(known) else None


def _merge_known(sketches: Sequence[Sketch | None]) -> Sketch | None:
    known = [sketch for sketch in sketches if sketch is not None]
    return merge_sketches(known) if known else None
