"""Merges old summaries into longer periods, so that weeks of them take little room."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from .rows import HistoryStore, Row, RowFilter, RowLevel, summary_in, summary_row
from .summaries import Series, merge_summaries

_MINUTE_NS = 60 * 10**9
_HOUR_NS = 60 * _MINUTE_NS
# A store is read this many rows at a time, which bounds the memory after a long pause.
_ROWS_PER_PASS = 2000


class Resolution(NamedTuple):
    """Rows older than `age_ns` are merged into one for each period."""

    level: RowLevel
    age_ns: int
    period_ns: int
    sample_sizes: tuple[int, int]  # These are for the successes and the failures.


RESOLUTIONS = (
    Resolution(RowLevel.MINUTE, 5 * _MINUTE_NS, _MINUTE_NS, (128, 64)),
    Resolution(RowLevel.TEN_MINUTES, 70 * _MINUTE_NS, 10 * _MINUTE_NS, (96, 32)),
    Resolution(RowLevel.HOUR, 8 * _HOUR_NS, _HOUR_NS, (64, 16)),
    Resolution(RowLevel.SIX_HOURS, 24 * _HOUR_NS, 6 * _HOUR_NS, (64, 16)),
)


def compact(store: HistoryStore, now_ns: int) -> Iterator[None]:
    """Merge the rows that are due, whichever server wrote them. Raises StoreError.

    It yields after each merge, so that the caller can write new rows or stop.
    """
    for resolution in RESOLUTIONS:
        # Only whole periods are merged, so that each gets one row.
        cutoff_ns = (now_ns - resolution.age_ns) // resolution.period_ns * resolution.period_ns
        finer = RowLevel(resolution.level - 1)
        due = RowFilter([finer], until_ns=cutoff_ns - 1, limit=_ROWS_PER_PASS)
        while rows := store.read(due):
            periods: dict[tuple[Series, int], list[Row]] = defaultdict(list)
            for row in rows:
                periods[row.head.series, row.head.first_ns // resolution.period_ns].append(row)
            for members in periods.values():
                store.write(_merged(members, resolution), [row.head for row in members])
                yield
            if len(rows) < _ROWS_PER_PASS:
                break


def _merged(rows: list[Row], resolution: Resolution) -> list[Row]:
    summaries = list(filter(None, map(summary_in, rows)))
    if not summaries:
        return []
    return [summary_row(merge_summaries(summaries, *resolution.sample_sizes), resolution.level)]
