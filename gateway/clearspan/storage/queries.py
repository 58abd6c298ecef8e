"""Finds records by ID or by filter, among those stored and those still running."""

import heapq
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from time import time_ns
from typing import NamedTuple

from clearspan_engines.findings.catalogue.requests import UNKNOWN_TRACE
from clearspan_engines.findings.catalogue.telemetry import SEARCH_INCOMPLETE
from clearspan_engines.findings.finding import Finding

from ..tracing.records import Kind, Outcome, Record
from .blocks import END_OF_TIME_NS, BlockFilter, Hit, Store, Tier
from .distributed_trace import distributed_trace, latest_copies
from .packing import client_label, duration_fact, key_text, label

_HEX_ID = re.compile(r"[0-9a-f]{4,32}")
_HEX = re.compile(r"[0-9a-fA-F]+")
_SPAN_ID = re.compile(r"[0-9a-fA-F]{16}")
# A span ID names one request, and most lookups are for a recent one, so these ages are tried first.
_RECENT_NS = (60 * 10**9, 15 * 60 * 10**9)
# A record that starts later than now was written before the clock stepped back, so it is older than
# its time says. This much is put down to the clocks of other servers instead.
_CLOCK_TOLERANCE_NS = 5 * 10**9
# Beyond this many matches, a record that was stored twice may be counted twice.
_MAX_COUNTED_EXACTLY = 10_000
_TIERS: dict[Outcome, list[Tier]] = {
    "ok": [Tier.HEALTHY, Tier.NOTABLE],
    "flagged": [Tier.NOTABLE],
    "cancelled": [Tier.NOTABLE],
    "error": [Tier.FAILED],
    "running": [],
}


class Match(NamedTuple):
    """The request that an ID names."""

    record: Record
    more: int  # The ID names this many other requests too.
    # If the request crossed processes, this is its distributed trace, callers before callees.
    tree: Sequence[Record] = ()


@dataclass(frozen=True)
class TraceFilter:
    """Which records a search should return."""

    model: str = ""  # This matches the model that was asked for, or any step below it.
    outcome: Outcome | None = None
    code: str = ""
    kind: Kind | None = None
    min_duration_ns: int = 0
    since_wall_ns: int = 0  # The request ended at or after this time.
    until_wall_ns: int = END_OF_TIME_NS  # The request started at or before this time.
    limit: int = 20
    client: str = ""

    def admits(self, record: Record, now_ns: int = 0) -> bool:
        return (
            self.outcome in (None, record.outcome)
            and self.kind in (None, record.kind)
            and self.client in ("", record.client)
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
        """Make the filter for blocks that may hold a matching record."""
        wanted = {"outcome": self.outcome, "code": self.code, "kind": self.kind}
        facts = [f"{name}={value}" for name, value in wanted.items() if value]
        facts.append(duration_fact(self.min_duration_ns))
        labels = [label(fact, self.model) for fact in facts]
        return BlockFilter(
            tiers=_TIERS[self.outcome] if self.outcome else tuple(Tier),
            labels=[*labels, client_label(self.client)] if self.client else labels,
            min_duration_ns=self.min_duration_ns,
            since_wall_ns=self.since_wall_ns,
            until_wall_ns=self.until_wall_ns,
        )


def search(store: Store, wanted: TraceFilter) -> list[Record]:
    """Return matching stored records, the last to end first. Any dated in the future come last."""
    present_ns = time_ns() + _CLOCK_TOLERANCE_NS
    if wanted.until_wall_ns <= present_ns:
        return _search(store, wanted)
    found = _search(store, replace(wanted, until_wall_ns=present_ns))
    if len(found) < wanted.limit:
        since_ns = max(wanted.since_wall_ns, present_ns)
        later = _search(store, replace(wanted, since_wall_ns=since_ns))
        found += [record for record in later if record.wall_ns > present_ns]
    return found[: wanted.limit]


def _search(store: Store, wanted: TraceFilter) -> list[Record]:
    found: dict[str, Record] = {}
    revisions: dict[str, int] = {}  # This has only the records that were stored more than once.
    for hit in store.scan(wanted.for_blocks()):
        later = (record.end_wall_ns > hit.last_wall_ns for record in found.values())
        if len(found) >= wanted.limit and sum(later) >= wanted.limit:
            break
        for record in hit.read():
            if record.revision < revisions.get(record.span_id, 0):
                continue
            if record.revision > 1:
                revisions[record.span_id] = record.revision
                found.pop(record.span_id, None)
            if wanted.admits(record):
                found[record.span_id] = record
    return heapq.nlargest(wanted.limit, found.values(), key=lambda record: record.end_wall_ns)


def find(
    store: Store, id: str, running: Sequence[Record] = (), start_wall_ns: int = 0
) -> Match | None:
    """Find the request that an ID names. Of several, a failed one wins, and then the newest.

    If the time at which it started is known, most of the store need not be searched.
    """
    if start_wall_ns:
        return _find(store, id, running, start_wall_ns, start_wall_ns)
    edges_ns = [END_OF_TIME_NS, *(time_ns() - age_ns for age_ns in _RECENT_NS), 0]
    for until_ns, since_ns in pairwise(edges_ns) if _SPAN_ID.fullmatch(id) else ():
        match = _find(store, id, running, since_ns, until_ns)
        if match and id.lower() in (record.span_id for record in (match.record, *match.tree)):
            return match
    return _find(store, id, running, 0, END_OF_TIME_NS)


def _find(
    store: Store, id: str, running: Sequence[Record], since_ns: int, until_ns: int
) -> Match | None:
    # Prefixes count only if nothing matches whole: a request id such as "1234" is also hex.
    interpretations = [_IdMatches(id, whole=True)]
    needles = interpretations[0].needles
    if _HEX_ID.fullmatch(id.lower()):
        interpretations.append(_IdMatches(id, whole=False))
        needles = list({id.encode(), id.lower().encode()})
    wanted = BlockFilter(any_key=needles, since_wall_ns=since_ns, until_wall_ns=until_ns)
    for hit in store.scan(wanted) if id else ():
        for matches in interpretations:
            matches.add(hit)
    for matches in interpretations:
        if record := matches.best(running):
            tree = distributed_trace(store, record, running)
            # An ID that names several parts of one tree names one request: the outermost.
            named = [member for member in tree if matches.names(member)]
            failed = [member for member in named if member.outcome == "error"]
            more = max(0, matches.count() - len(named))
            return Match((failed or named)[0], more, tree if len(tree) > 1 else ())
    return None


def unknown_id(id: str) -> Finding:
    return UNKNOWN_TRACE(
        f"no recorded request has the ID `{id[:200]}`",
        "list recent ones with `clearspan traces`; a prefix needs at least 4 characters"
        if not id or _HEX.fullmatch(id)
        else "list recent ones with `clearspan traces`, or give a model's name with `why --model`",
    )


def search_incomplete(id: str, gaps: Sequence[str]) -> Finding:
    return SEARCH_INCOMPLETE(
        f"the search for the ID `{id[:200]}` was cut short, because {' and '.join(gaps)}",
        "the request may still be recorded; try again, and see `clearspan findings`",
    )


class _IdMatches:
    """The records that an ID names, either whole or as a prefix."""

    def __init__(self, id: str, *, whole: bool) -> None:
        self._whole = whole
        self._present_ns = time_ns() + _CLOCK_TOLERANCE_NS
        self._request_id, self._hex = key_text(id), key_text(id.lower())
        request_id, hex = self._request_id.encode(), self._hex.encode()
        if whole:
            self.needles = list({b"\t%s\t" % request_id, b"\t%s\t" % hex})
            if len(hex) == 16:
                self.needles.append(b"\n%s\t" % hex)
            test = rb"%s\t|.{17}%s\t|.{50}%s\t" % tuple(map(re.escape, (hex, hex, request_id)))
        else:
            self.needles = [b"\n" + hex, b"\t" + hex]
            test = rb"%s|.{17}%s" % (hex, hex)
        self._pattern = re.compile(rb"\n(?=%s)(.{16})" % test)
        self._hits: list[Hit] = []
        self._span_ids: set[bytes] = set()
        self._lines: Counter[str] = Counter()  # This counts matching lines in each store.

    def add(self, hit: Hit) -> None:
        lines = sum(map(hit.keys.count, self.needles))
        if not lines or not self._pattern.search(hit.keys):
            return
        self._hits.append(hit._replace(keys=b""))
        self._lines[hit.copy] += lines
        if len(self._span_ids) < _MAX_COUNTED_EXACTLY:
            self._span_ids.update(self._pattern.findall(hit.keys))

    def count(self) -> int:
        exact = len(self._span_ids)
        return exact if exact < _MAX_COUNTED_EXACTLY else max([exact, *self._lines.values()])

    def best(self, running: Sequence[Record]) -> Record | None:
        running = list(filter(self.names, running))
        self._span_ids.update(record.span_id.encode() for record in running)
        stored = self._newest(failed=True) or self._newest(failed=False)
        return max(
            latest_copies([*stored, *running]),
            key=lambda record: (
                record.outcome == "error",
                record.wall_ns <= self._present_ns,
                record.wall_ns,
            ),
            default=None,
        )

    def names(self, record: Record) -> bool:
        if self._whole:
            return self._hex in (record.span_id, record.trace_id) or any(
                given and key_text(given) == self._request_id
                for given in (record.request_id, record.header_id)
            )
        return record.span_id.startswith(self._hex) or record.trace_id.startswith(self._hex)

    def _newest(self, *, failed: bool) -> list[Record]:
        """Return some of the matches, among them every copy of the one that started last."""
        found: list[Record] = []
        latest_ns = 0  # This leaves out the records that are dated in the future.
        for hit in self._hits:
            if latest_ns > hit.last_wall_ns:
                break
            if (hit.tier is Tier.FAILED) == failed:
                matches = list(filter(self.names, hit.read()))
                found += matches
                starts = (r.wall_ns for r in matches if r.wall_ns <= self._present_ns)
                latest_ns = max([latest_ns, *starts])
        return found
