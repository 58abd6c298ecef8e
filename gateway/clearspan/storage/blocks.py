"""Blocks of records, and the interface of every store that holds them.

A database row for each record would cost more than its request does, so records are stored up to a
hundred at a time. Each block has a head, by which a search skips it without decoding it, and a line
of IDs for each record. All the records in a block are of one tier.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol

from msgspec import Struct

from ..tracing.records import Record

FORMAT_VERSION = 1
# These are few enough to be encoded, and freed, while they are still in the processor's cache.
RECORDS_PER_BLOCK = 100
END_OF_TIME_NS = 2**63 - 1
BLOCKS_PER_PAGE = 256


class Tier(IntEnum):
    """How much a record is worth keeping. A full store drops HEALTHY blocks first."""

    HEALTHY = 0
    NOTABLE = 1  # The request was flagged, cancelled or slow, or the record is of a load.
    FAILED = 2


class Block(Struct):
    """Encoded records and an index of their IDs. The fields before those two are its head."""

    tier: Tier
    count: int
    first_wall_ns: int  # This is the earliest start of any of its records.
    last_wall_ns: int  # This is the latest end.
    longest_ns: int
    labels: bytes  # This has a `packing.label` for each fact that is true of any record.
    keys: bytes  # Each record has a line here: "\nSPAN_ID\tTRACE_ID\tREQUEST_ID\tPARENT_ID".
    records: bytes

    @property
    def size(self) -> int:
        return len(self.labels) + len(self.keys) + len(self.records)


class StoreError(Exception):
    """A store cannot be read or written. The message is fit to show to a user."""


class BusyError(StoreError):
    """Another process holds the store's lock. Nothing is wrong with the store or its disk."""


@dataclass(frozen=True)
class BlockFilter:
    """Which blocks a scan should return. Their records still have to be tested one by one."""

    tiers: Sequence[Tier] = tuple(Tier)
    any_key: Sequence[bytes] = ()  # A block's `keys` must contain one of these.
    labels: Sequence[bytes] = ()  # A block must have all of these.
    min_duration_ns: int = 0
    since_wall_ns: int = 0
    until_wall_ns: int = END_OF_TIME_NS

    def admits(self, block: Block) -> bool:
        return (
            block.longest_ns >= self.min_duration_ns
            and block.last_wall_ns >= self.since_wall_ns
            and block.first_wall_ns <= self.until_wall_ns
            and all(label in block.labels for label in self.labels)
            and (not self.any_key or any(key in block.keys for key in self.any_key))
        )


class Hit(NamedTuple):
    """A block that a filter let through."""

    tier: Tier
    last_wall_ns: int
    keys: bytes  # This may be empty, unless the filter had `any_key`.
    read: Callable[[], list[Record]]  # It returns no records if the block has since been dropped.
    copy: str = ""  # This names the store, for a reader that searches several with the same traces.


class Store(Protocol):
    """Something whose blocks can be searched, from any thread. It may raise StoreError."""

    def scan(self, wanted: BlockFilter) -> Iterator[Hit]:
        """Yield the blocks that the filter admits, the latest `last_wall_ns` first."""


class DurableStore(Store, Protocol):
    """A store that outlives the process, and stays under a size cap."""

    max_append_bytes: int

    def append(self, blocks: Sequence[Block]) -> int:
        """Write blocks, and return how many records were dropped to stay under the cap.

        A tier's blocks are dropped in the order that they were written, since the clock can step. A
        small block is joined to its tier's last, so that slow traffic fills blocks too.
        """

    def close(self) -> None: ...


def latest_first(scans: Iterable[Iterator[Hit]]) -> Iterator[Hit]:
    """Merge several scans into one, keeping their order."""
    return heapq.merge(*scans, key=lambda hit: hit.last_wall_ns, reverse=True)


def tier_floor(max_bytes: int) -> int:
    """Return the bytes that each tier may keep, so that failures never evict all the rest."""
    return max_bytes // 8


def tier_to_drop(sizes: Mapping[Tier, int], max_bytes: int) -> Tier | None:
    """Choose the tier that gives up a block: the least valuable one that is above its floor."""
    filled = [tier for tier in Tier if sizes[tier]]
    above_floor = [tier for tier in filled if sizes[tier] > tier_floor(max_bytes)]
    return min(above_floor or filled, default=None)


def max_joined_bytes(max_bytes: int) -> int:
    """Return the size up to which two small blocks are joined into one."""
    return min(64 << 10, max_bytes // 32)


def newer_format(version: int, readable: int = FORMAT_VERSION) -> StoreError:
    return StoreError(
        f"it has format version {version}, from a newer clearspan; this one reads {readable}"
    )
