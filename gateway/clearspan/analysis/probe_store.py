"""Reads a bounded sample of a model's stored requests, which has both sides of each deploy.

Listing blocks is cheap, and decoding them is not. So of each tier, this decodes only:

- the blocks around the request;
- blocks at doubling distances before it, and the oldest;
- the block before each load of one of its models, which finds a deploy that was soon undone;
- between two of those that ran different code, those that a bisection needs to find the change.

The bisection needs no record of a load, so it also finds a deploy on a remote server.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, pairwise

from ..storage.blocks import END_OF_TIME_NS, BlockFilter, Hit, Store, Tier
from ..storage.packing import label
from ..tracing.records import Record
from .observations import Builds, Observation, conflict, observe_record

# These bound the work for each tier, which a server does beside its requests.
_MAX_EARLIER_BLOCKS = 100_000
_MAX_LATER_BLOCKS = 4096
_MAX_DECODED_BLOCKS = 64
_MAX_DECODED_STEPS = 50_000
_MAX_NEARBY_BLOCKS = 8  # This many are decoded on each side, unless fewer have enough requests.
_NEARBY_REQUESTS = 200
_MAX_LOAD_BLOCKS = 4  # This many are decoded for each model.
_MAX_LOADED_MODELS = 8
_MAX_LOADS = 8


def probe_store(store: Store, record: Record) -> list[Observation]:
    """Sample the successful requests that are comparable with a record, the oldest first."""
    loads_wall_ns = _load_times(store, record)
    healthy, notable = (_TierProbe(store, record, tier) for tier in (Tier.HEALTHY, Tier.NOTABLE))
    healthy.read(loads_wall_ns)
    notable.read(loads_wall_ns)
    found = {each.span_id: each for each in healthy.observations()}
    # Latency outliers are stored apart and kept longer. Without the ordinary requests of the same
    # time, they would pass for the usual.
    covered = healthy.covered_times()
    for each in notable.observations():
        end_ns = each.wall_ns + each.duration_ns
        has_findings = isinstance(each.source, Record) and each.source.findings
        if has_findings or any(since <= end_ns <= until for since, until in covered):
            found[each.span_id] = each
    found.pop(record.span_id, None)
    return sorted(found.values(), key=lambda each: each.wall_ns)


def ran_remotely(record: Record) -> bool:
    """Whether a request was passed on to a remote server.

    A remote model often has the same name in both servers, and their times are not comparable.
    """
    batch = record.steps[0].batch
    return batch is not None and batch.reason == "remote"


class _TierProbe:
    """The blocks of one tier that mention a record's model, of which a few get decoded."""

    def __init__(self, store: Store, record: Record, tier: Tier) -> None:
        self._record = record
        wanted = BlockFilter([tier], labels=[label("", record.model)])
        earlier = store.scan(replace(wanted, until_wall_ns=record.wall_ns))
        later = store.scan(replace(wanted, since_wall_ns=record.wall_ns))
        hits = list(islice(earlier, _MAX_EARLIER_BLOCKS))
        # A block that spans the request's start comes from both scans.
        listed = {(hit.copy, hit.last_wall_ns) for hit in hits[:_MAX_LATER_BLOCKS]}
        hits += [
            h for h in islice(later, _MAX_LATER_BLOCKS) if (h.copy, h.last_wall_ns) not in listed
        ]
        self._hits: list[Hit] = sorted(hits, key=lambda hit: hit.last_wall_ns)
        self._decoded: dict[int, list[Observation]] = {}
        self._steps = 0

    def read(self, loads_wall_ns: list[int]) -> None:
        """Decode blocks, the most useful first, until the budget is spent."""
        own = self._index_at(self._record.wall_ns)
        self._read_nearby(range(own, -1, -1))
        self._decode(0)
        self._read_nearby(range(own + 1, len(self._hits)))
        for power in range(own.bit_length()):
            self._decode(own - (1 << power))
        for wall_ns in loads_wall_ns:
            self._decode(self._index_at(wall_ns) - 1)
        while self._bisect_changes():
            pass

    def observations(self) -> Iterator[Observation]:
        for block in self._decoded.values():
            yield from block

    def covered_times(self) -> list[tuple[int, int]]:
        """List the intervals in which a request that ended would be in a decoded block."""
        covered = []
        for index, block in self._decoded.items():
            starts = [each.wall_ns for each in block]
            if index:
                starts.append(self._hits[index - 1].last_wall_ns)
            is_last = index == len(self._hits) - 1
            until_ns = END_OF_TIME_NS if is_last else self._hits[index].last_wall_ns
            covered.append((min(starts, default=until_ns), until_ns))
        return covered

    def _index_at(self, wall_ns: int) -> int:
        return bisect_left(self._hits, wall_ns, key=lambda hit: hit.last_wall_ns)

    def _read_nearby(self, indexes: range) -> None:
        count = 0
        for index in indexes[:_MAX_NEARBY_BLOCKS]:
            # Very long traces must leave most of the budget for the search for changes.
            if count >= _NEARBY_REQUESTS or (count and self._steps > _MAX_DECODED_STEPS // 4):
                return
            self._decode(index)
            count += len(self._decoded.get(index, ()))

    def _bisect_changes(self) -> bool:
        """Bisect once towards each change of code. Returns whether that decoded any block."""
        before = len(self._decoded)
        filled = sorted((i for i, block in self._decoded.items() if block), reverse=True)
        for later, earlier in pairwise(filled):
            if conflict(self._builds(earlier, latest=True), self._builds(later, latest=False)):
                between = range(earlier + 1, later)
                middle = (earlier + later) // 2
                # The middle block may have been decoded, and have held no comparable request.
                untried = (index for index in between if index not in self._decoded)
                self._decode(min(untried, key=lambda index: abs(index - middle), default=later))
        for index in filled:
            # A block with a change in it may have very few requests on one side of it.
            if conflict(self._builds(index, latest=False), self._builds(index, latest=True)):
                self._decode(index - 1)
                self._decode(index + 1)
        return len(self._decoded) > before

    def _builds(self, index: int, *, latest: bool) -> Builds:
        """Return each model's build at the end of a block, or at its start."""
        builds: Builds = {}
        for each in self._decoded[index][:: 1 if latest else -1]:
            builds |= each.builds
        return builds

    def _decode(self, index: int) -> None:
        if index in self._decoded or not 0 <= index < len(self._hits):
            return
        if len(self._decoded) < _MAX_DECODED_BLOCKS and self._steps < _MAX_DECODED_STEPS:
            records = list(filter(self._is_comparable, self._hits[index].read()))
            self._steps += sum(1 for record in records for _ in record.walk())
            self._decoded[index] = sorted(map(observe_record, records), key=lambda o: o.wall_ns)

    def _is_comparable(self, other: Record) -> bool:
        """Accept a request with a warning too, since a model may give every request one."""
        return (
            other.model == self._record.model
            and other.kind != "load"
            and other.outcome in ("ok", "flagged")
            and bool(other.steps)
            and ran_remotely(other) == ran_remotely(self._record)
        )


def _load_times(store: Store, record: Record) -> list[int]:
    """List when the record's models were last loaded before it, the latest first."""
    times = set()
    for model in islice(dict.fromkeys(step.model for step in record.walk()), _MAX_LOADED_MODELS):
        loads = BlockFilter([Tier.NOTABLE], (), [label("kind=load", model)], 0, 0, record.wall_ns)
        for hit in islice(store.scan(loads), _MAX_LOAD_BLOCKS):
            times |= {r.end_wall_ns for r in hit.read() if r.kind == "load" and r.model == model}
    return sorted((ns for ns in times if ns <= record.wall_ns), reverse=True)[:_MAX_LOADS]
