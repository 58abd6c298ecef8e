"""Builds /debug/heatmap: how many of a model's requests ended at each time, with each latency.

The counts come from the sketches, so a lone outlier among millions of requests has its cell.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...storage.history.sketch import durations_in
from ...storage.history.source import HistorySource
from ...storage.history.summaries import TOTAL, Summary, Tally
from ...tracing.schema import SCHEMA, Document
from .history_queries import changes_in, direct_summaries
from .sampled_calls import SampledCall, calls_among
from .stats import shown_rate, totals_document
from .window import Window

_SECOND_NS = 10**9
_COLUMN_SECS = (1, 2, 5, 10, 15, 30, *(60 * m for m in (1, 2, 5, 10, 15, 30, 60, 120, 360, 720)))
_DAY_SECS = 86_400
_MIN_COLUMNS, _MAX_COLUMNS = 30, 120
# These are the rows' edges within one decade, finest first: round numbers, evenly log-spaced.
_LADDERS = ((10, 12.5, 16, 20, 25, 32, 40, 50, 63, 80), (10, 15, 20, 30, 50, 70), (10, 20, 50))
_MIN_ROWS, _MAX_ROWS = 12, 32
_LOWEST_EDGE_NS, _DECADES = 10_000, 12


def heat_map_document(
    history: HistorySource, model: str, window: Window, *, private: bool, is_live: bool
) -> Document:
    """Count a model's requests in a grid. Raises Fault for a model that the history lacks."""
    summaries = direct_summaries(history, model, window)
    parents = {step: by for each in summaries for step, by in each.counts.parents.items()}
    below = _models_below(model, parents)
    totals = totals_document(summaries, model)
    requests = Window(totals["first_ns"] or 0, totals["last_ns"] or 0)
    totals["rate"] = shown_rate(totals["count"], requests, window, is_live=is_live)
    span = Window(requests.since_ns, window.shown_end_ns(requests.until_ns, is_live=is_live))
    return {
        "schema": SCHEMA,
        "model": model,
        **window._asdict(),
        "requests": totals,
        **_grid(model, summaries, span),
        "changes": changes_in(history, window, {model, *below}, private),
        "incomplete": history.gaps,
    }


def _models_below(model: str, parents: dict[str, str]) -> list[str]:
    found = [model]
    for caller in found:
        found += [step for step, by in parents.items() if by == caller and step not in found]
    return found[1:]


def _grid(model: str, summaries: Sequence[Summary], span: Window) -> Document:
    parts = [(summary, tally) for summary in summaries for tally in _tallies_of(model, summary)]
    if not parts:
        return {"time_edges_ns": [], "latency_edges_ns": [], "counts": [], "errors": []}
    durations = [durations_in(tally.sketch) for _, tally in parts]
    latencies = _latency_edges(min(d[0] for d, _ in durations), max(d[-1] for d, _ in durations))
    times = _time_edges(*span)
    counts, errors = np.zeros((len(times) - 1, len(latencies) - 1)), np.zeros(len(times) - 1)
    for (summary, tally), (durations_ns, of_each) in zip(parts, durations, strict=True):
        shares = _column_shares(summary, times)
        if np.count_nonzero(shares) > 1 and (calls := _every_call(model, summary, tally)):
            for call in calls:
                column = _cell_of(call.end_ns, times)
                counts[column, _cell_of(call.duration_ns, latencies)] += call.repeats
                errors[column] += call.has_failed
        else:
            by_row = np.bincount(_cell_of(durations_ns, latencies), of_each, counts.shape[1])
            counts += np.outer(shares, by_row)
            errors += shares * tally.errors
    return {
        "time_edges_ns": times,
        "latency_edges_ns": latencies,
        "counts": counts.round(3).tolist(),
        "errors": errors.round(3).tolist(),
    }


def _tallies_of(model: str, summary: Summary) -> list[Tally]:
    counts = summary.counts
    found = [counts.requests if summary.series.model == model else None, counts.calls.get(model)]
    return [tallies[TOTAL][""] for tallies in found if tallies]


def _every_call(model: str, summary: Summary, tally: Tally) -> list[SampledCall]:
    """Return a tally's calls, with their exact times, if all were sampled. Otherwise return []."""
    reservoirs = (summary.samples.succeeded, summary.samples.failed)
    if any(reservoir.population > len(reservoir.encoded) for reservoir in reservoirs):
        return []
    samples = (("", 1.0, sample) for reservoir in reservoirs for sample in reservoir.samples())
    calls = list(calls_among(model, samples))
    return calls if sum(call.repeats for call in calls) == tally.count else []


def _column_shares(summary: Summary, edges: list[int]) -> Any:
    """Spread a summary's period evenly over the columns that it overlaps."""
    length_ns = summary.last_ns + 1 - summary.first_ns
    return np.diff(np.subtract(edges, summary.first_ns).clip(0, length_ns)) / length_ns


def _cell_of(values: Any, edges: list[int]) -> Any:
    return np.searchsorted(edges[1:-1], values, side="right")


def _time_edges(first_ns: int, end_ns: int) -> list[int]:
    least_secs = (end_ns - first_ns) / _SECOND_NS / (_MAX_COLUMNS - 1)
    days = int(least_secs // _DAY_SECS) + 1
    step_ns = _SECOND_NS * next((s for s in _COLUMN_SECS if s >= least_secs), days * _DAY_SECS)
    last_edge = end_ns // step_ns + 1
    first_edge = min(first_ns // step_ns, last_edge - _MIN_COLUMNS)
    return [edge * step_ns for edge in range(first_edge, last_edge + 1)]


def _latency_edges(least_ns: float, most_ns: float) -> list[int]:
    for ladder in _LADDERS:
        tenths = (_LOWEST_EDGE_NS * 10**power // 10 for power in range(_DECADES))
        edges = [0, *(round(tenth * rung) for tenth in tenths for rung in ladder)]
        low, high = bisect_right(edges, least_ns) - 1, bisect_left(edges, most_ns + 1)
        if high - low <= _MAX_ROWS:
            break
    margin = max(1, (_MIN_ROWS - (high - low)) // 2)
    return edges[max(0, low - margin) : high + margin + 1]
