"""Finds one client whose large or many requests keep other clients waiting."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from .... import wording
from ....tracing.schema import Document
from .. import token_load
from ..change_points import latest_rise_in_mean
from ..shifts import MIN_GROUP, find_outliers, find_shift
from ..traffic import SATURATED, Calls, mean, pick, rate, since, utilization
from . import evidence
from .base import (
    MILLISECOND_NS,
    Cause,
    Inquiry,
    is_material,
    is_sustained,
    newest_span_ids,
    slowest_half,
    waited_on_path_ns,
)
from .model_queue import standing_queues

_FACTOR = 1.5
_MIN_WAIT_NS = 2 * MILLISECOND_NS
_MIN_BUSY_SHARE = 0.4
_MIN_WAIT_SHARE = 0.3  # The others must lose this much of the time that their requests took.
# A client stands out if its requests cost, or number, this many times the others' or its old ones.
_HEAVY_FACTOR = 3
_GROWTH_FACTOR = 2
# With no better past to compare with, the others must wait this many times as long as they run.
_STANDING_WAIT_FACTOR = 2
_ONSET_FACTOR = 1.3
_MIN_RECENT = 100
_MAX_BASELINE = 1000
_VICTIMS_NAMED = 4


def find_heavy_clients(inquiry: Inquiry) -> Iterator[Cause]:
    for model, calls in inquiry.unexplained():
        if calls.model_queue_ns.any():
            # Such a model's calls hold no instance, so they cost the time for which they run.
            calls = calls.copy()
            calls.busy_ns = calls.work_ns * calls.calls
        if len(set(calls.client)) > 1 and (cause := _cause(inquiry, model, calls)):
            yield cause


def latest_calls(inquiry: Inquiry, calls: Calls) -> Calls:
    """Return enough of the window's latest calls to show which client is the heaviest now."""
    recent = inquiry.traffic.in_window(calls)
    return pick(recent, slice(-max(_MIN_RECENT, len(recent) // 10), None))


def victims_context(others: Calls, waits_ns: Any) -> Document:
    """Name the clients that waited the most, and their latest requests that waited long."""
    waits = sum_by_client(others, waits_ns)
    longest_waits = pick(others, waits_ns >= np.quantile(waits_ns, 0.9))
    return {
        "waiting_clients": sorted(waits, key=lambda name: -waits[name])[:_VICTIMS_NAMED],
        "waiting_ids": newest_span_ids(longest_waits),
    }


def _cause(inquiry: Inquiry, model: str, calls: Calls) -> Cause | None:
    recent = latest_calls(inquiry, calls)
    busy = sum_by_client(recent, recent.busy_ns)
    client = max(busy, key=busy.__getitem__)
    # Waits rise and fall in long runs even when nothing changes, so they cannot tell the onset.
    onset = latest_rise_in_mean(calls.busy_ns * (calls.client == client), _ONSET_FACTOR)
    before = pick(calls, slice(max(0, onset - _MAX_BASELINE), onset))
    during = pick(calls, slice(onset, None))
    present = inquiry.traffic.in_window(during)
    if present.model_queue_ns.any():
        # A few long answers in a row make others wait by chance, so only a standing queue counts.
        if not (runs := standing_queues(inquiry, calls)):
            return None
        present = since(present, min(run.wall_ns[0] for run in runs))
    if not client or not is_sustained(present):
        return None
    busy = sum_by_client(present, present.busy_ns)
    busy_share = busy.get(client, 0) / max(1, sum(busy.values()))
    theirs, others = (
        pick(present, present.client == client),
        pick(present, present.client != client),
    )
    if busy_share < _MIN_BUSY_SHARE or len(others) < MIN_GROUP:
        return None
    earlier_others = pick(before, before.client != client)
    size_ns = _harm_ns(earlier_others, others)
    how = _by_size(client, theirs, others, before) or _by_rate(client, present, before)
    if not size_ns or how is None:
        return None
    behaviour, hint = how
    if others.model_queue_ns.any():  # A request's priority does not order the model's own queue.
        hint = f"limit the rate of `{client}` or the size of its requests, or give it a replica"
    message = (
        f"client `{client}` {behaviour}, and takes {wording.percent(busy_share)} of the time of "
        f"`{model}`; other clients wait {wording.duration(mean(others, others.queue_ns))} behind it"
    )
    cause = Cause("client", model, message, hint, during, slowest_half(theirs, theirs.busy_ns))
    cause.size_ns, cause.has_onset = size_ns, bool(onset)
    victims = victims_context(others, others.queue_ns)
    request_share = theirs.weight.sum() / present.weight.sum()
    cause.evidence += [
        f"it sends {wording.percent(request_share)} of the requests",
        evidence.victims(victims["waiting_clients"]),
    ]
    if len(earlier_others) >= MIN_GROUP:
        cause.evidence.append(f"their {next(evidence.before_and_after(earlier_others, others))}")
    cause.context = {
        "client": client,
        "request_share": float(request_share),
        "busy_share": busy_share,
        **victims,
    }
    return cause


def _harm_ns(before: Calls, others: Calls) -> float:
    """Return the wait that the other clients have gained, or 0 if it is too small to matter."""
    waits_ns = waited_on_path_ns(others, others.queue_ns)
    if len(before) >= MIN_GROUP:
        gained_ns = waits_ns - waited_on_path_ns(before, before.queue_ns)
        # Too few of them may wait behind a rare request for a percentile to show it.
        is_worse = gained_ns > mean(before, before.own_ns) or find_shift(
            before.own_ns, others.own_ns, _FACTOR, _MIN_WAIT_NS
        )
        return gained_ns if is_worse and is_material(gained_ns, before, _MIN_WAIT_SHARE) else 0
    work_ns = mean(others, others.work_ns * others.calls)
    is_long = waits_ns > max(_STANDING_WAIT_FACTOR * work_ns, _MIN_WAIT_NS)
    return waits_ns if is_long and is_material(waits_ns, others, _MIN_WAIT_SHARE) else 0


def _by_size(client: str, theirs: Calls, others: Calls, before: Calls) -> tuple[str, str] | None:
    """Say how a client's requests are heavier than the others', and what to do, if they are."""
    cost_ns = mean(theirs, theirs.busy_ns)
    if cost_ns < _HEAVY_FACTOR * mean(others, others.busy_ns):
        return None
    costs = (others.busy_ns, theirs.busy_ns)
    shift = find_shift(*costs, _HEAVY_FACTOR, MILLISECOND_NS) or find_outliers(
        *costs, MILLISECOND_NS
    )
    if shift is None:
        return None
    if len(before) and _growth(theirs, pick(before, before.client == client)) < _GROWTH_FACTOR:
        return None  # It was as heavy when all was well.
    usual = evidence.typical_step(others)
    large = evidence.typical_step(pick(theirs, theirs.busy_ns > shift.line))
    hint = f"give `{client}` a lower priority or a copy of the model, or limit its requests' size"
    if token_load.has_tokens(others):
        long, short = (np.median(of.output_tokens) for of in (theirs, others))
        if long >= _GROWTH_FACTOR * max(1, short):
            return f"gets answers of {long:,.0f} tokens where others get {short:,.0f}", hint
    if large.input_bytes < _GROWTH_FACTOR * max(1, usual.input_bytes):
        return f"sends requests that take {evidence.took(shift, 'of the others')}", hint
    name = evidence.most_grown_input(usual, large)
    sizes = (evidence.tensor_of(step, name) for step in (large, usual))
    return "sends `{}` as {} where others send {}".format(name, *sizes), hint


def _by_rate(client: str, present: Calls, before: Calls) -> tuple[str, str] | None:
    """Say how a client's rate stands out, and what to do, if it does."""
    counts = sum_by_client(present, 1)
    now = rate(present) * counts[client] / sum(counts.values())
    hint = f"limit the rate of `{client}` or give it a lower priority, or add instances for it"
    sends = f"sends {wording.rate(now)} requests a second"
    if len(before):
        earlier = sum_by_client(before, 1)
        share, old_share = (of.get(client, 0) / sum(of.values()) for of in (counts, earlier))
        then = rate(before) * old_share
        # If everyone sends more, the cause is the load and not one client.
        odds_grew = share * (1 - old_share) >= _HEAVY_FACTOR * old_share * (1 - share)
        if odds_grew and now >= _GROWTH_FACTOR * then:
            return f"{sends}, up from {wording.rate(then) if then else 'none'}", hint
        return None
    runner_up = max(count for name, count in counts.items() if name != client)
    is_dominant = counts[client] >= _HEAVY_FACTOR * runner_up
    return (sends, hint) if is_dominant and utilization(present) >= SATURATED else None


def _growth(now: Calls, then: Calls) -> float:
    """Return the factor by which the instance time that a client uses each second has grown."""
    used, uses = (rate(calls) * mean(calls, calls.busy_ns) for calls in (then, now))
    return uses / used if len(then) >= MIN_GROUP and used else float("inf")


def sum_by_client(calls: Calls, values: object) -> dict[str, float]:
    sums: Counter[str] = Counter()
    for client, value in zip(calls.client, calls.weight * values, strict=True):
        sums[client] += value
    return {client: float(total) for client, total in sums.items()}
