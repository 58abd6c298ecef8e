"""Builds /debug/selection: how the requests in a region of the heat map differ from the rest."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from ...storage.history.source import HistorySource
from ...storage.history.summaries import Summary
from ...storage.queries import TraceFilter
from ...tracing.schema import SCHEMA, Document
from .breakdown import time_breakdown
from .call_contrasts import contrasts
from .history_queries import direct_summaries
from .sampled_calls import SampledCall, calls_among, sampled_calls
from .traffic import traffic_from
from .window import Window

# These bound the work, whatever the rate and the length of the window.
_SEARCHED_SAMPLES = 12_000
_COMPARED_SAMPLES = 1500
# With fewer samples than this in the region, stored traces are searched too.
_ENOUGH_SAMPLES = 30
_MAX_TRACES = 200
_MAX_LISTED = 10


class Region(NamedTuple):
    """The requests that ended in an interval and took a range of times. Upper ends are open."""

    from_ns: int | None = None
    to_ns: int | None = None
    min_duration_ns: int | None = None
    max_duration_ns: int | None = None
    failed: bool = False  # If this is set, the region has only failures.

    def holds(self, call: SampledCall) -> bool:
        return (
            _is_between(call.end_ns, self.from_ns, self.to_ns)
            and _is_between(call.duration_ns, self.min_duration_ns, self.max_duration_ns)
            and (call.has_failed or not self.failed)
        )

    def overlaps(self, summary: Summary) -> bool:
        return _is_between(summary.last_ns, self.from_ns, None) and _is_between(
            summary.first_ns, None, self.to_ns
        )


def _is_between(value: int, low: int | None, high: int | None) -> bool:
    return (low is None or low <= value) and (high is None or value < high)


def selection_document(
    history: HistorySource, model: str, window: Window, region: Region
) -> Document:
    """Compare a region with the rest of the window. Raises Fault for an unknown model."""
    summaries = direct_summaries(history, model, window)
    during = sampled_calls(model, list(filter(region.overlaps, summaries)), _SEARCHED_SAMPLES)
    outside = [summary for summary in summaries if not region.overlaps(summary)]
    selected = list(filter(region.holds, during))
    others = [call for call in during if not region.holds(call)]
    others += sampled_calls(model, outside, _COMPARED_SAMPLES)
    is_exact = all(call.weight == 1 for call in during)
    count = _count(selected)
    if not is_exact and len(selected) < _ENOUGH_SAMPLES:
        selected = _with_traces(history, model, window, region, selected)
        count = max(count, _count(selected))
    ours, theirs = _compared(selected), _compared(others)
    slowest = sorted(selected, key=lambda call: -call.duration_ns)
    return {
        "schema": SCHEMA,
        "model": model,
        **window._asdict(),
        "exact": is_exact,
        "as_step": any(call.steps[0].parent for call in ours),
        "selected": _group_document(model, ours, count),
        "others": _group_document(model, theirs, _count(others)),
        "shared": contrasts(ours, theirs),
        "requests": list(map(_call_document, _spread(slowest))),
        "incomplete": history.gaps,
    }


def _with_traces(
    history: HistorySource, model: str, window: Window, region: Region, known: list[SampledCall]
) -> list[SampledCall]:
    """Add stored traces. A uniform sample misses rare outliers, which the trace store favours."""
    wanted = TraceFilter(
        model,
        "error" if region.failed else None,
        min_duration_ns=region.min_duration_ns or 0,
        since_wall_ns=max(window.since_ns, region.from_ns or 0),
        until_wall_ns=min(window.until_ns, region.to_ns or window.until_ns),
    )
    samples = ((server, 1.0, sample) for server, sample in history.traced_samples(wanted))
    traced = islice(filter(region.holds, calls_among(model, samples)), _MAX_TRACES)
    by_id = {call.sample.span_id: call._replace(weight=1) for call in (*known, *traced)}
    return list(by_id.values())


def _count(calls: Sequence[SampledCall]) -> int:
    return round(sum(call.weight * call.repeats for call in calls))


def _compared(calls: list[SampledCall]) -> list[SampledCall]:
    """Thin the calls to every nth, so that their weights keep their proportions."""
    return calls[:: 1 + len(calls) // _COMPARED_SAMPLES]


def _spread(calls: list[SampledCall]) -> list[SampledCall]:
    """Choose calls from the whole of a sorted list, so that they stand for all of it."""
    rows = np.linspace(0, len(calls) - 1, min(len(calls), _MAX_LISTED))
    return [calls[round(row)] for row in rows]


def _group_document(model: str, calls: list[SampledCall], count: int) -> Document:
    ordered = sorted(calls, key=lambda call: call.duration_ns)
    running = np.cumsum([call.weight for call in ordered])
    median = ordered[np.searchsorted(running, running[-1] / 2)] if calls else None
    traffic = traffic_from(model, [(call.server, call.weight, call.sample) for call in calls])
    return {
        "count": count,
        "samples": len(calls),
        "p50_ns": median and median.duration_ns,
        "time": time_breakdown(traffic),
    }


def _call_document(call: SampledCall) -> Document:
    sample = call.sample
    return {
        "span_id": sample.span_id,
        "start_ns": sample.wall_ns,
        "duration_ns": call.duration_ns,
        "code": sample.code or None,
        "client": sample.client,
        "server": call.server,
        "input_bytes": call.steps[0].input_bytes,
    }
