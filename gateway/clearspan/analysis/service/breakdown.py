"""Sums the critical paths of many requests, to show where a service's time goes."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ...storage.history.source import HistorySource
from ...storage.history.summaries import Summary
from ...tracing.schema import Document
from .. import critical_path as stages
from .relays import split_relayed
from .traffic import Traffic, is_remote, traffic_of
from .window import Window

# Without a model, shares are of the services that take the most time.
_MAX_SERVICES = 10


def time_breakdown(traffic: Traffic) -> list[Document]:
    """Divide the mean request among its models' stages, largest first. Failures are left out."""
    requests = traffic.in_window(traffic.requests)
    if not len(requests):
        return []
    count, total_ns = requests.weight.sum(), max(1.0, requests.weight @ requests.request_ns)
    sums: dict[tuple[str | None, str], float] = {}
    for model, calls in traffic.succeeded.items():
        calls = traffic.in_window(calls)
        times = {
            stages.BUSY: calls.queue_ns,
            stages.BATCHING: calls.batching_ns,
            stages.REMOTE if is_remote(calls) else stages.EXECUTE: calls.work_ns * calls.calls,
        }
        if calls.model_queue_ns.any():
            times[stages.MODEL_QUEUE] = np.minimum(calls.model_queue_ns, calls.queue_ns)
            times[stages.BUSY] = calls.queue_ns - times[stages.MODEL_QUEUE]
        if calls.is_timed.any() and not is_remote(calls):
            decode_ns = np.minimum(calls.decode_ns, calls.work_ns)
            prefill_ns = np.minimum(calls.prefill_ns, calls.work_ns - decode_ns)
            times[stages.PREFILL] = prefill_ns * calls.calls
            times[stages.DECODE] = decode_ns * calls.calls
            times[stages.EXECUTE] = (calls.work_ns - prefill_ns - decode_ns) * calls.calls
        for reason in {step.held_for for step in calls.step} - {""}:
            times[reason] = np.array([s.held_ns * (s.held_for == reason) for s in calls.step])
        on_path = calls.path_ns / np.maximum(1, np.maximum(calls.own_ns, sum(times.values())))
        sums |= {(model, stage): calls.weight @ (ns * on_path) for stage, ns in times.items()}
    # The wait for the client's own model comes before its call, so no step has it.
    cold_ns = [
        0 if step.parent else sample.cold_start_ns
        for step, sample in zip(requests.step, requests.sample, strict=True)
    ]
    key = (traffic.model, stages.COLD_START)
    sums[key] = sums.get(key, 0) + requests.weight @ cold_ns
    sums[None, stages.GATEWAY] = total_ns - sum(sums.values())
    return [
        {"model": model, "stage": stage, "ns": round(ns / count), "share": float(ns / total_ns)}
        for (model, stage), ns in sorted(sums.items(), key=lambda item: -item[1])
        if ns >= count
    ]


def path_shares(
    history: HistorySource, summaries: Sequence[Summary], model: str, window: Window
) -> dict[str, float]:
    """Return each model's share of the critical paths of a service's requests, or of everyone's."""
    spent: Counter[str] = Counter()
    for summary in split_relayed(summaries)[0]:
        spent[model or summary.series.model] += summary.counts.requests[""][""].total_ns
    sums: Counter[str] = Counter()
    total_ns = 0
    for service, _ in spent.most_common(_MAX_SERVICES):
        sampled = split_relayed(history.summaries(service, *window))[0] if service else []
        own = [summary for summary in sampled if model or summary.series.model == service]
        traffic = traffic_of(service, own, 0)
        total_ns += int(traffic.requests.weight @ traffic.requests.request_ns)
        for name, calls in traffic.succeeded.items():
            sums[name] += int(calls.weight @ calls.path_ns)
    return {name: min(1.0, ns / max(1, total_ns)) for name, ns in sums.items()}
