"""Makes summaries and samples of stored traces, where the history has none or too few."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

from ...tracing.records import CLIENT_KINDS, Record
from ..blocks import BlockFilter, Store
from ..distributed_trace import latest_copies
from ..packing import label
from ..queries import TraceFilter
from .collector import Collector
from .samples import Sample, sample_of
from .summaries import Summary

# This bounds the time that a query takes.
MAX_RECORDS = 50_000
_MAX_SAMPLED_RECORDS = 10_000
_MAX_PERIODS = 200
_SECOND_NS = 10**9


def sample_traces(store: Store, wanted: TraceFilter) -> Iterator[tuple[str, Sample]]:
    """Yield the server and the sample of each of the latest requests that pass a filter."""
    records = (record for hit in store.scan(wanted.for_blocks()) for record in hit.read())
    for record in islice(records, _MAX_SAMPLED_RECORDS):
        if record.kind in CLIENT_KINDS and wanted.admits(record):
            yield record.server, sample_of(record)


def summarize_traces(
    store: Store, model: str, since_ns: int, until_ns: int
) -> tuple[list[Summary], bool]:
    """Summarize the latest requests that ended in an interval, and say whether that was all."""
    found: list[Record] = []
    is_whole = True
    wanted = BlockFilter(labels=[label("", model)], since_wall_ns=since_ns, until_wall_ns=until_ns)
    for hit in store.scan(wanted):
        if len(found) >= MAX_RECORDS:
            # Blocks of failures reach further back than the rest, so all are cut at one time.
            since_ns, is_whole = hit.last_wall_ns + 1, False
            break
        found += hit.read()
    records = [r for r in latest_copies(found) if since_ns <= r.end_wall_ns <= until_ns]
    ends = [record.end_wall_ns for record in records]
    period_ns = max(_SECOND_NS, (max(ends, default=0) - min(ends, default=0)) // _MAX_PERIODS)
    periods: dict[tuple[str, int], list[Record]] = defaultdict(list)
    for record, end_ns in zip(records, ends, strict=True):
        periods[record.server, end_ns // period_ns].append(record)
    models = {step.model for record in records for step in record.steps}
    summaries = []
    for (server, _), members in periods.items():
        collector = Collector(server, models.__contains__)
        collector.add(members)
        summaries += collector.summaries()
    return [s for s in summaries if model in ("", s.series.model, *s.counts.calls)], is_whole
