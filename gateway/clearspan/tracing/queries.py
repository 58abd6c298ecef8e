"""Finds records by ID or by filter, among those stored and those still running."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from clearspan_engines.contract.catalogue.requests import UNKNOWN_TRACE
from clearspan_engines.contract.findings import Finding

from .blocks import BlockFilter, Store, Tier, key_text, label
from .records import Kind, Outcome, Record

_HEX_ID = re.compile(r"[0-9a-f]{4,32}")
# Blocks that were stored together overlap in time, so the newest match is in one of the first few.
_BLOCKS_TO_COMPARE = 3
_TIERS: dict[Outcome, list[Tier]] = {
    "ok": [Tier.HEALTHY, Tier.NOTABLE],
    "flagged": [Tier.NOTABLE],
    "cancelled": [Tier.NOTABLE],
    "error": [Tier.FAILED],
    "running": [],
}


class Match(NamedTuple):
    record: Record
    more: int  # how many other requests the ID names
    # If it crossed processes: all the records of its tree, itself too, callers before callees.
    tree: Sequence[Record] = ()


@dataclass(frozen=True)
class TraceFilter:
    model: str = ""  # the one that was asked for, or any step below it
    outcome: Outcome | None = None
    code: str = ""
    kind: Kind | None = None
    min_duration_ns: int = 0
    since_wall_ns: int = 0  # it ended at or after this
    until_wall_ns: int = 2**63 - 1  # it started at or before this
    limit: int = 20

    def admits(self, record: Record, now_ns: int = 0) -> bool:
        return (
            self.outcome in (None, record.outcome)
            and self.kind in (None, record.kind)
            and (record.end_ns or now_ns) - record.start_ns >= self.min_duration_ns
            and (not record.end_ns or record.end_wall_ns >= self.since_wall_ns)
            and record.wall_ns <= self.until_wall_ns
            and (not self.code or any(f.code == self.code for f in record.findings or ()))
            and (
                self.model in ("", record.model)
                or any(step.model == self.model for step in record.walk())
            )
        )

    def for_blocks(self) -> BlockFilter:
        wanted = {
            "model": self.model,
            "outcome": self.outcome,
            "code": self.code,
            "kind": self.kind,
        }
        return BlockFilter(
            tiers=_TIERS[self.outcome] if self.outcome else tuple(Tier),
            labels=[label(kind, value) for kind, value in wanted.items() if value],
            min_duration_ns=self.min_duration_ns,
            since_wall_ns=self.since_wall_ns,
            until_wall_ns=self.until_wall_ns,
        )


def search(store: Store, wanted: TraceFilter) -> list[Record]:
    """Stored records, the last to end first."""
    found: list[Record] = []
    seen: set[str] = set()
    too_old = 0
    for hit in store.scan(wanted.for_blocks()):
        if len(found) == wanted.limit and hit.last_wall_ns < found[-1].end_wall_ns:
            too_old += 1
            if too_old >= _BLOCKS_TO_COMPARE:
                break
            continue
        too_old = 0
        found += (record for record in _unseen(store.read(hit.id), seen) if wanted.admits(record))
        found.sort(key=lambda record: record.end_wall_ns, reverse=True)
        del found[wanted.limit :]
    return found


def find(store: Store, id: str, running: Sequence[Record] = ()) -> Match | None:
    """The request that an ID names. Of several, failed comes first, then newest."""
    is_hex = _HEX_ID.fullmatch(id.lower())
    text = id.lower() if is_hex else key_text(id)
    # Prefixes count only if nothing matches whole: a request id such as "1234" is also hex.
    whole, prefixed = _Matches(id, whole=True), _Matches(id, whole=False)
    needles = [text.encode(), key_text(id).encode()] if text != key_text(id) else [text.encode()]
    for hit in store.scan(BlockFilter(any_key=needles)):
        whole.add_block(hit.id, hit.tier, hit.keys)
        if is_hex and not whole.span_ids:
            prefixed.add_block(hit.id, hit.tier, hit.keys)
    return whole.best(store, running) or (prefixed.best(store, running) if is_hex else None)


def unknown_id(id: str) -> Finding:
    return UNKNOWN_TRACE(
        f"no recorded request has the ID `{id[:200]}`",
        "list recent ones with `clearspan traces`; a prefix needs at least 4 characters",
    )


class _Matches:
    def __init__(self, id: str, *, whole: bool) -> None:
        self._id, self._whole = id, whole
        self._hex = id.lower()
        hex, request_id = (re.escape(key_text(text).encode()) for text in (self._hex, id))
        if whole:
            test = rb"%s\t|.{17}%s\t|.{50}%s\t" % (hex, hex, request_id)
        else:
            test = rb"%s|.{17}%s" % (hex, hex)
        self._pattern = re.compile(rb"\n(?=%s)(.{16})" % test)
        self._blocks: dict[bool, list[int]] = {True: [], False: []}  # by whether they failed
        self.span_ids: set[bytes] = set()

    def add_block(self, block_id: int, tier: Tier, keys: bytes) -> None:
        if span_ids := self._pattern.findall(keys):
            self.span_ids.update(span_ids)
            blocks = self._blocks[tier is Tier.FAILED]
            if len(blocks) < _BLOCKS_TO_COMPARE:
                blocks.append(block_id)

    def best(self, store: Store, running: Sequence[Record]) -> Match | None:
        seen: set[str] = set()
        blocks = self._blocks[True] or self._blocks[False]
        records = [record for block in blocks for record in _unseen(store.read(block), seen)]
        records = [record for record in (*records, *_unseen(running, seen)) if self._names(record)]
        if not records:
            return None
        count = len(self.span_ids.union(record.span_id.encode() for record in records))
        best = max(records, key=lambda record: (record.outcome == "error", record.wall_ns))
        return Match(best, count - 1)

    def _names(self, record: Record) -> bool:
        if self._whole:
            return self._hex in (record.span_id, record.trace_id) or (
                bool(record.request_id) and key_text(record.request_id) == key_text(self._id)
            )
        return record.span_id.startswith(self._hex) or record.trace_id.startswith(self._hex)


def _unseen(records: Sequence[Record], seen: set[str]) -> Iterator[Record]:
    """A record that changed after it was stored is stored again, and the later copy counts."""
    for record in reversed(records):
        if record.span_id not in seen:
            seen.add(record.span_id)
            yield record
