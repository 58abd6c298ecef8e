"""Blocks of records, and what every store of them offers.

A row for each record would cost more than its request.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol

from msgspec import Struct

from ..tracing.records import Record

FORMAT_VERSION = 1
# Few enough to be encoded, and freed, while they are still in the processor's cache.
RECORDS_PER_BLOCK = 100
END_OF_TIME_NS = 2**63 - 1
BLOCKS_PER_PAGE = 256


class Tier(IntEnum):
    """A full store drops HEALTHY blocks first."""

    HEALTHY = 0
    NOTABLE = 1  # flagged, cancelled or slow, or a load
    FAILED = 2


class Head(Struct):
    """Enough about a block to pass over it without decoding it."""

    tier: Tier
    count: int
    first_wall_ns: int  # the earliest start
    last_wall_ns: int  # the latest end
    longest_ns: int
    labels: bytes  # see `packing.label`, for all that any of its records has


class Block(Head):
    keys: bytes  # a line for each record: "\nSPAN_ID\tTRACE_ID\tREQUEST_ID\tPARENT_ID"
    records: bytes

    @property
    def size(self) -> int:
        return len(self.labels) + len(self.keys) + len(self.records)


class StoreError(Exception):
    pass


class BusyError(StoreError):
    """Another process holds the store's lock. Nothing is wrong with the store or its disk."""


@dataclass(frozen=True)
class BlockFilter:
    tiers: Sequence[Tier] = tuple(Tier)
    any_key: Sequence[bytes] = ()  # substrings of `keys`, of which one must be there
    labels: Sequence[bytes] = ()  # which must all be there
    min_duration_ns: int = 0
    since_wall_ns: int = 0
    until_wall_ns: int = END_OF_TIME_NS

    def admits(self, head: Head) -> bool:
        return (
            head.longest_ns >= self.min_duration_ns
            and head.last_wall_ns >= self.since_wall_ns
            and head.first_wall_ns <= self.until_wall_ns
            and all(label in head.labels for label in self.labels)
        )


class Hit(NamedTuple):
    """A block that a filter let through."""

    tier: Tier
    last_wall_ns: int
    keys: bytes  # only if the filter looked at them
    read: Callable[[], list[Record]]  # nothing, if it has been dropped since
    copy: str = ""  # where a reader has several copies of the traces, which one this is from


class Store(Protocol):
    """Any thread may call it. It raises StoreError."""

    def scan(self, wanted: BlockFilter) -> Iterator[Hit]:
        """By `last_wall_ns`, the latest first."""


class LastingStore(Store, Protocol):
    max_append_bytes: int

    def append(self, blocks: Sequence[Block]) -> int:
        """Returns how many records were dropped to stay under the cap.

        A tier's blocks are dropped in the order that they were written, since the clock can step.
        A small block is joined to its tier's last, so that slow traffic fills blocks too.
        """

    def close(self) -> None: ...


def latest_first(scans: Iterable[Iterator[Hit]]) -> Iterator[Hit]:
    return heapq.merge(*scans, key=lambda hit: hit.last_wall_ns, reverse=True)


def tier_floor(max_bytes: int) -> int:
    """What a tier keeps in any case, or a flood of failures would leave nothing to compare with."""
    return max_bytes // 8


def tier_to_drop(sizes: Mapping[Tier, int], max_bytes: int) -> Tier | None:
    filled = [tier for tier in Tier if sizes[tier]]
    above_floor = [tier for tier in filled if sizes[tier] > tier_floor(max_bytes)]
    return min(above_floor or filled, default=None)


def max_joined_bytes(max_bytes: int) -> int:
    return min(64 << 10, max_bytes // 32)


def newer_format(version: int) -> StoreError:
    return StoreError(
        f"it has format version {version}, from a newer clearspan; this one reads {FORMAT_VERSION}"
    )
