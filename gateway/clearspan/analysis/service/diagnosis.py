"""Builds /debug/diagnosis: what is wrong with a service, the largest cause first.

A cause is something that is still so at the end of the window. Its baseline may be up to a week
older than the window, so a regression does not become the norm by lasting.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ...storage.history.source import HistorySource
from ...storage.history.summaries import Summary
from ...tracing.changes import Change
from ...tracing.finding_counts import FindingCount
from ...tracing.schema import SCHEMA, Document
from .breakdown import time_breakdown
from .causes import FINDERS
from .causes.base import Cause, Inquiry
from .causes.failed_loads import FailedLoad, failed_load_cause
from .change_points import regimes
from .changes import change_documents
from .history_queries import changes_in, direct_summaries
from .stats import totals_document
from .traffic import Traffic, is_remote, traffic_of
from .value_ranges import ValueHistory
from .warnings import standing_warnings
from .window import Window

LOOKBACK_NS = 7 * 24 * 3600 * 10**9
# With fewer requests than this, finding no cause says little.
MIN_REQUESTS = 30
_MAX_CAUSES = 5
_MAX_ENDED_CODES = 2
_MAX_REMOTE_MODELS = 4
# A past stretch is examined if its requests took this many times as long as they do now.
_EPISODE_FACTOR = 1.3


def diagnosis_document(
    history: HistorySource,
    model: str,
    window: Window,
    live_causes: Sequence[Document] = (),
    findings: Sequence[FindingCount] = (),
    failed_loads: Sequence[FailedLoad] = (),
    *,
    private: bool,
) -> Document:
    """Diagnose a model's requests. `private` adds the diffs of configs and lines of source.

    The history has only requests that have ended, so a server passes in its stalls, outages and
    failed loads. The caller passes in `findings` too, because the history lacks their messages.
    """
    reach = Window(max(0, window.since_ns - LOOKBACK_NS), window.until_ns)
    summaries = direct_summaries(history, model, reach)
    changes = history.changes(until_ns=window.until_ns)
    traffic = traffic_of(model, summaries, window.since_ns).until(window.until_ns)
    causes = find_causes(traffic, changes, private=private)
    for step, remote in _remote_traffic(history, traffic, reach).items():
        # The other server's samples tell more than the one time that a caller sees.
        if theirs := find_causes(remote, changes, private=private):
            causes = [c for c in causes if c.model != step or c.kind == "errors"]
            causes += [cause for cause in theirs if cause.kind != "errors"]
    causes.sort(key=lambda cause: -cause.rank)
    totals = totals_document([s for s in summaries if s.last_ns >= window.since_ns], model)
    # A failed load comes first if it leaves nothing serving, and otherwise it harms no request.
    absent, outdated = (
        [failed_load_cause(load, changes) for load in failed_loads if bool(load.serving) == serves]
        for serves in (False, True)
    )
    measured = (cause.document() for cause in causes)
    found = [*absent, *live_causes, *measured, *outdated][:_MAX_CAUSES]
    otherwise = "healthy" if totals["count"] >= MIN_REQUESTS else "too_few"
    models = {*traffic.succeeded, *traffic.failed}
    values = ValueHistory(summaries)
    # A step's inputs can change when an earlier step is deployed, so its ensembles' models count.
    related = {name for summary in summaries for name in summary.models}
    related_changes = [change for change in changes if change.model in related]
    deploys = change_documents(related_changes, private=False)
    return {
        "schema": SCHEMA,
        "model": model,
        **window._asdict(),
        "verdict": "problem" if found else otherwise,
        "causes": found,
        "ended": [] if found else _ended(traffic, changes, private),
        "requests": totals,
        "slowest": _slowest(traffic),
        "time": time_breakdown(traffic),
        "changes": changes_in(history, window, models, private),
        "warnings": standing_warnings(findings, {model, *models}, changes, window),
        "values": values.latest(models, window.since_ns),
        "value_jumps": values.jumps(d for d in deploys if d["time_ns"] >= window.since_ns),
        "last_request_ns": max((summary.last_ns for summary in summaries), default=None),
        "private": private,
        "incomplete": history.gaps,
    }


def find_causes(traffic: Traffic, changes: Sequence[Change], *, private: bool) -> list[Cause]:
    """Run every finder, and return what they found, the largest first."""
    inquiry = Inquiry(traffic, changes, private)
    for finder in FINDERS:
        for cause in finder(inquiry):
            inquiry.causes.append(cause)
    return sorted(inquiry.causes, key=lambda cause: -cause.rank)


def _slowest(traffic: Traffic) -> Document | None:
    requests = traffic.in_window(traffic.requests)
    if not len(requests):
        return None
    row = requests.request_ns.argmax()
    return {"span_id": requests.sample[row].span_id, "duration_ns": int(requests.request_ns[row])}


def _remote_traffic(history: HistorySource, traffic: Traffic, reach: Window) -> dict[str, Traffic]:
    """Return, for each remote step, the traffic that its servers have recorded in this history."""
    found = {}
    remotes = [(step, calls) for step, calls in traffic.succeeded.items() if is_remote(calls)]
    for step, calls in remotes[:_MAX_REMOTE_MODELS]:
        name = calls.step[-1].served_by[0][0] if calls.step[-1].served_by else step
        callers = set(calls.server) - {""}
        summaries: list[Summary] = [
            summary
            for summary in history.summaries(name, *reach)
            if summary.series.caller in callers
        ]
        found[step] = traffic_of(name, summaries, traffic.since_ns).until(reach.until_ns)
    return found


def _ended(traffic: Traffic, changes: Sequence[Change], private: bool) -> list[Document]:
    """Diagnose the window as it was at the end of its slowest stretch, and of its failures."""
    requests = traffic.in_window(traffic.requests)
    failures = traffic.in_window(traffic.failed[traffic.model])
    times_ns: dict[str, list[int]] = defaultdict(list)
    for sample in failures.sample:
        times_ns[sample.code].append(sample.wall_ns)
    # A stray failure may come long after the rest, so the last few are passed over.
    commonest = sorted(times_ns.values(), key=len)[-_MAX_ENDED_CODES:]
    ends_ns = [of_code[len(of_code) * 19 // 20] for of_code in commonest]
    if len(requests):
        *earlier, present = regimes(requests.request_ns)
        worst = max(earlier, key=lambda rows: np.mean(requests.request_ns[rows]), default=present)
        if (
            requests.request_ns[worst].mean()
            > _EPISODE_FACTOR * requests.request_ns[present].mean()
        ):
            ends_ns.append(requests.wall_ns[worst.stop - 1])
    found = {
        (cause.kind, cause.model, cause.context.get("code")): cause.document()
        | {"until_ns": int(end_ns)}
        for end_ns in ends_ns
        for cause in find_causes(traffic.until(end_ns), changes, private=private)
    }
    return list(found.values())[:_MAX_CAUSES]
