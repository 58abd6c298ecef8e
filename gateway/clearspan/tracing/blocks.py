"""Records are stored in blocks, since a row for each would cost more than its request."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

from msgspec import Struct, msgpack

from .records import Record, Step

_encode = msgpack.Encoder().encode
decode_records = msgpack.Decoder(list[Record]).decode
MAX_REQUEST_ID_CHARS = 256


class Tier(IntEnum):
    """A full store drops HEALTHY blocks first."""

    HEALTHY = 0
    NOTABLE = 1  # flagged, cancelled or slow, or a load
    FAILED = 2


class Block(Struct):
    """Records, and enough about them to pass over the block without decoding it."""

    tier: Tier
    count: int
    first_wall_ns: int  # the earliest start
    last_wall_ns: int  # the latest end
    longest_ns: int
    keys: bytes  # a line for each record: "\nSPAN_ID\tTRACE_ID\tREQUEST_ID\t"
    labels: bytes  # "\nmodel=NAME\n" and the like, for all that any of its records has
    records: bytes


@dataclass(frozen=True)
class BlockFilter:
    tiers: Sequence[Tier] = tuple(Tier)
    any_key: Sequence[bytes] = ()  # substrings of `keys`, of which one must be there
    labels: Sequence[bytes] = ()  # substrings of `labels`, which must all be there
    min_duration_ns: int = 0
    since_wall_ns: int = 0
    until_wall_ns: int = 2**63 - 1


class Hit(Struct):
    id: int
    tier: Tier
    last_wall_ns: int
    keys: bytes  # only if the filter looked at them


class Store(Protocol):
    """All calls come from one thread at a time. They raise StoreError."""

    def append(self, blocks: Sequence[Block]) -> int:
        """Returns how many older records were dropped to make room."""

    def scan(self, wanted: BlockFilter) -> Iterator[Hit]:
        """The last stored first."""

    def read(self, block_id: int) -> list[Record]: ...

    def close(self) -> None: ...


class StoreError(Exception):
    pass


def label(kind: str, value: str) -> bytes:
    return f"\n{kind}={value}\n".encode()


def key_text(request_id: str) -> str:
    return request_id[:MAX_REQUEST_ID_CHARS].replace("\n", " ").replace("\t", " ")


def make_block(tier: Tier, records: Sequence[Record]) -> Block:
    models = {record.model for record in records}
    for record in records:
        if record.step_count > 1:
            _add_models(record.steps, models)
    labels = {("model", model) for model in models}
    labels.update(("kind", kind) for kind in {record.kind for record in records})
    if tier is Tier.HEALTHY:
        labels.add(("outcome", "ok"))
    else:
        labels.update(("outcome", record.outcome) for record in records)
        labels.update(("code", f.code) for record in records for f in record.findings or ())
    keys = [
        f"\n{r.span_id}\t{r.trace_id}\t{r.request_id and key_text(r.request_id)}\t" for r in records
    ]
    return Block(
        tier,
        len(records),
        min([record.wall_ns for record in records]),
        max([record.wall_ns + record.end_ns - record.start_ns for record in records]),
        max([record.end_ns - record.start_ns for record in records]),
        "".join(keys).encode(),
        b"".join(label(*pair) for pair in labels),
        _encode(records),
    )


def _add_models(steps: list[Step], models: set[str]) -> None:
    for step in steps:
        models.add(step.model)
        if step.children:
            _add_models(step.children, models)
