"""Samples a model's requests from the history, for the time whose traces have been dropped."""

from collections.abc import Sequence
from itertools import pairwise

from ..storage.history.source import HistorySource
from ..storage.history.summaries import Reservoir
from ..tracing.records import Record
from .observations import Observation, observe_sample
from .probe_store import ran_remotely

_HOUR_NS = 3600 * 10**9
# The history is read backwards in these stretches, until it has given `_ENOUGH_SUMMARIES`.
_AGES_NS = tuple(hours * _HOUR_NS for hours in (0, 1, 8, 48, 24 * 7, 24 * 30))
_ENOUGH_SUMMARIES = 1000
_MAX_SAMPLES = 8000


def probe_history(
    history: HistorySource, record: Record, traced: Sequence[Observation]
) -> list[Observation]:
    """Return comparable requests from before those that are `traced`, the oldest first."""
    # A request with a finding is kept longer, so it does not show how far back the traces go.
    plain = [e for e in traced if isinstance(e.source, Record) and not e.source.findings]
    until_ns = min((each.wall_ns for each in plain or traced), default=record.end_wall_ns)
    periods: list[Reservoir] = []
    for newer_ns, older_ns in pairwise(_AGES_NS):
        if len(periods) < _ENOUGH_SUMMARIES and newer_ns < until_ns:
            found = history.summaries(
                record.model, max(0, until_ns - older_ns), until_ns - newer_ns
            )
            periods += [s.samples.succeeded for s in found if s.series.model == record.model]
    each_period = max(1, _MAX_SAMPLES // max(1, len(periods)))
    known = {record.span_id, *(each.span_id for each in traced)}
    samples = {
        sample.span_id: sample
        for period in periods
        for sample in period.samples(each_period)
        if sample.wall_ns < until_ns
        and sample.span_id not in known
        and sample.steps
        and (sample.steps[0].dispatch == "remote") == ran_remotely(record)
    }
    return sorted(map(observe_sample, samples.values()), key=lambda each: each.wall_ns)
