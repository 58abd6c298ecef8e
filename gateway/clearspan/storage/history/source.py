"""Reads the history of a server, of its fleet or of a stopped server's folder."""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from ...tracing.changes import Change
from ..blocks import END_OF_TIME_NS, StoreError
from ..queries import TraceFilter
from ..sqlite_store import SqliteStore
from .from_traces import MAX_RECORDS, sample_traces, summarize_traces
from .rows import Row, RowFilter, RowLevel, change_in, summary_in
from .samples import Sample
from .sqlite_history import SqliteHistory
from .summaries import Summary

T = TypeVar("T")

_LOCAL, _REDIS, _TRACES = "the history", "Redis", "the trace store"


@dataclass
class HistorySource:
    """Where a history is. It can be pickled, so that another process does the reading.

    It goes on past a store that fails. `gaps` then has a sentence for each such store.
    """

    state_dir: Path
    redis_url: str = field(default="", repr=False)
    unwritten: Sequence[Row] = ()  # A running server has yet to store these.
    _gaps: dict[str, str] = field(default_factory=dict, init=False)

    @property
    def gaps(self) -> list[str]:
        return list(self._gaps.values())

    def summaries(
        self, model: str, since_ns: int, until_ns: int, *, only_fields: Container[str] | None = None
    ) -> list[Summary]:
        """Return the summaries in which a model took part, or all of them, the oldest first.

        With `only_fields`, they may lack their samples and the tallies of all other fields.
        """
        wanted = RowFilter(
            since_ns=since_ns, until_ns=until_ns, model=model, with_samples=only_fields is None
        )
        stored = (summary_in(row, only_fields) for row in self._rows(wanted))
        found = [*filter(None, stored), *self._from_traces(wanted)]
        return sorted(found, key=lambda summary: summary.first_ns)

    def changes(self, since_ns: int = 0, until_ns: int = END_OF_TIME_NS) -> list[Change]:
        """Return the changes of every model and server, the oldest first."""
        rows = self._rows(RowFilter([RowLevel.CHANGE], since_ns, until_ns))
        return sorted(filter(None, map(change_in, rows)), key=lambda change: change.wall_ns)

    def traced_samples(self, wanted: TraceFilter) -> Iterator[tuple[str, Sample]]:
        """Yield samples made from the latest traces in the state folder, each with its server."""
        store = SqliteStore(self.state_dir, None)
        try:
            yield from sample_traces(store, wanted) if store.exists() else ()
        except StoreError as error:
            self._note_gap(_TRACES, error)

    def _rows(self, wanted: RowFilter) -> list[Row]:
        local = SqliteHistory(self.state_dir, None)
        stored = self._attempt(_LOCAL, lambda: local.read(wanted)) if local.exists() else None
        unwritten = [row for row in self.unwritten if wanted.admits(row.head)]
        rows = list({row.head.id: row for row in (*(stored or ()), *unwritten)}.values())
        if self.redis_url:
            shared = self._attempt(_REDIS, lambda: self._read_redis(wanted))
            rows += _others_than(rows, shared or [])
        return rows

    def _read_redis(self, wanted: RowFilter) -> list[Row]:
        from .redis_history import RedisHistory  # The client is slow to import.

        with closing(RedisHistory(self.redis_url)) as shared:
            return shared.read(wanted)

    def _from_traces(self, wanted: RowFilter) -> list[Summary]:
        """Summarize the traces from before the history began."""
        store = SqliteStore(self.state_dir, None)
        if _LOCAL in self._gaps or not store.exists():
            return []
        local = SqliteHistory(self.state_dir, None)
        stored_ns = self._attempt(_LOCAL, local.earliest_ns) if local.exists() else None
        starts = [stored_ns, *(row.head.first_ns for row in self.unwritten)]
        began_ns = min(filter(None, starts), default=END_OF_TIME_NS)
        if began_ns <= wanted.since_ns:
            return []
        interval = (wanted.since_ns, min(wanted.until_ns, began_ns - 1))
        found = self._attempt(_TRACES, lambda: summarize_traces(store, wanted.model, *interval))
        summaries, is_whole = found or ([], True)
        if began_ns != END_OF_TIME_NS:
            # Only the first release's records lack a server's name. The others had summaries, which
            # the cap has dropped, and what is left of their traces is mostly failures.
            summaries = [summary for summary in summaries if not summary.series.server]
        if summaries and not is_whole:
            self._gaps[_TRACES] = (
                f"of the traces that have no history, only the latest {MAX_RECORDS:,} were read"
            )
        return summaries

    def _attempt(self, store: str, read: Callable[[], T]) -> T | None:
        # A store that has failed is not tried again, since each try may take its time-out.
        if store not in self._gaps:
            try:
                return read()
            except StoreError as error:
                self._note_gap(store, error)
        return None

    def _note_gap(self, store: str, error: StoreError) -> None:
        self._gaps[store] = f"{store} cannot be read: {str(error).rstrip('.')}"


def _others_than(local: list[Row], shared: list[Row]) -> list[Row]:
    """Return the shared rows that are not copies of local ones.

    Each store is compacted by itself, so a copy is known by its series and time, not by its ID.
    """
    spans: dict[object, tuple[int, int]] = {}
    for head in (row.head for row in local):
        first_ns, last_ns = spans.get(head.series, (head.first_ns, head.last_ns))
        spans[head.series] = (min(first_ns, head.first_ns), max(last_ns, head.last_ns))

    def is_copy(row: Row) -> bool:
        first_ns, last_ns = spans.get(row.head.series, (0, -1))
        return row.head.first_ns <= last_ns and row.head.last_ns >= first_ns

    return [row for row in shared if not is_copy(row)]
