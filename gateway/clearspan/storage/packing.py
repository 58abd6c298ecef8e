"""Turns records into blocks, and back."""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache

from isal import isal_zlib
from msgspec import DecodeError, EncodeError, Raw, msgpack

from ..tracing.records import Record, Step
from .blocks import Block, Tier

# This label marks a block that has a record whose parent is in another process.
HAS_PARENT = "parent"

_MAX_BLOCK_BYTES = 256 << 10
_MAX_KEY_CHARS = 256
_LEAST_TIMED_BITS = 21  # A duration of this many bits is about a millisecond.
_encode = msgpack.Encoder().encode
_decode_all = msgpack.Decoder(list[Record]).decode
_decode_one = msgpack.Decoder(Record).decode


@lru_cache(maxsize=4096)
def label(fact: str, model: str = "") -> bytes:
    """Make the label which says that a record has this fact and, if given, used this model."""
    return f"\n{key_text(model)}\t{key_text(fact)}\n".encode()


def client_label(client: str) -> bytes:
    """Make a client's label. It names no model, since a block may have a hundred clients."""
    return label(f"client={client}")


def duration_fact(duration_ns: int) -> str:
    """Name the power of two that a duration reaches, or return "" if it is too short to index."""
    bits = duration_ns.bit_length()
    return f"took={bits}" if bits >= _LEAST_TIMED_BITS else ""


def join_labels(first: bytes, second: bytes) -> bytes:
    return b"".join(b"\n%s\n" % line for line in set((first + second).split(b"\n")) if line)


def key_text(text: str) -> str:
    """Make text safe for a line of a block's index: short, with no tab or newline."""
    text = text[:_MAX_KEY_CHARS].replace("\n", " ").replace("\t", " ")
    return text if text.isascii() else text.encode(errors="replace").decode()


def make_blocks(tier: Tier, records: Sequence[Record]) -> Iterator[Block]:
    """Encode records into blocks of bounded size, leaving out any that cannot be encoded."""
    try:
        data = _encode(records)
        parts = min(len(records), 1 + len(data) // _MAX_BLOCK_BYTES)
    except (EncodeError, OverflowError, RecursionError, TypeError, ValueError):
        if len(records) == 1:
            return
        parts = len(records)
    if parts == 1:
        yield _block(tier, records, data)
        return
    length = len(records) // parts
    for start in range(0, len(records), length):
        yield from make_blocks(tier, records[start : start + length])


def decode_records(data: bytes) -> list[Record]:
    """Decode a block's records, leaving out any that this version cannot read."""
    try:
        return _decode_all(data)
    except DecodeError:
        records = []
        for raw in msgpack.decode(data, type=list[Raw]):
            with suppress(DecodeError):
                records.append(_decode_one(raw))
        return records


def pack(records: bytes) -> bytes:
    """Compress records, which also adds a checksum. Two packed blocks join by concatenation."""
    return isal_zlib.compress(records, 1)  # ISA-L writes zlib's format, but much faster.


def unpack(packed: bytes) -> list[Record]:
    """Decompress and decode a block. A damaged one gives no records, so that a search goes on."""
    records = []
    try:
        while packed:
            stream = zlib.decompressobj()
            data = stream.decompress(packed)
            if not stream.eof:
                return []
            records += decode_records(data)
            packed = stream.unused_data
    # A damaged SQLite row may hold a value of any type.
    except (zlib.error, DecodeError, TypeError, ValueError):
        return []
    return records


def _block(tier: Tier, records: Sequence[Record], data: bytes) -> Block:
    by_model = defaultdict(list)
    for record in records:
        by_model[record.model].append(record)
    labels = set()
    longest_ns = last_wall_ns = 0
    for model, group in by_model.items():
        models, took_ns = {"", model}, 0
        for record in group:
            if (duration_ns := record.end_ns - record.start_ns) > took_ns:
                took_ns = duration_ns
            if record.wall_ns + duration_ns > last_wall_ns:
                last_wall_ns = record.wall_ns + duration_ns
            if record.step_count > 1:
                _add_models(record.steps, models)
        longest_ns = max(longest_ns, took_ns)
        facts = _facts(tier, group, took_ns)
        labels.update([label(fact, name) for fact in facts for name in models])
    labels.update(map(client_label, {record.client for record in records} - {""}))
    keys = [
        f"\n{r.span_id}\t{r.trace_id}\t{r.request_id and key_text(r.request_id)}\t{r.parent_id}"
        for r in records
    ]
    keys += [_header_id_line(r) for r in records if r.header_id and r.header_id != r.request_id]
    if any([record.parent_id for record in records]):  # noqa: C419 (a generator is slower)
        labels.add(label(HAS_PARENT))
    return Block(
        tier,
        len(records),
        min([record.wall_ns for record in records]),
        last_wall_ns,
        longest_ns,
        b"".join(labels),
        "".join(keys).encode(),
        data,
    )


def _header_id_line(record: Record) -> str:
    """Make a second line of the index for a request that has two IDs of the client's choosing.

    It has the usual columns, so earlier releases read the block. The trace ID is blanked, so that a
    search for that counts the request once.
    """
    return f"\n{record.span_id}\t{'-' * len(record.trace_id)}\t{key_text(record.header_id)}\t"


def _facts(tier: Tier, records: Sequence[Record], longest_ns: int) -> set[str]:
    facts = {"", *(f"kind={kind}" for kind in {record.kind for record in records})}
    bits = range(_LEAST_TIMED_BITS - 1, longest_ns.bit_length())
    facts.update(duration_fact(1 << bit) for bit in bits)
    if tier is Tier.HEALTHY:
        return facts | {"outcome=ok"}
    for record in records:
        facts.add(f"outcome={record.outcome}")
        facts.update(f"code={finding.code}" for finding in record.findings or ())
        # A search must see this copy, to pass over an earlier, healthy one.
        if record.revision > 1:
            facts.add("outcome=ok")
    return facts


def _add_models(steps: list[Step], models: set[str]) -> None:
    for step in steps:
        models.add(step.model)
        if step.children:
            _add_models(step.children, models)
