"""Finds calls that wait in a queue that the model keeps itself, as vLLM does for its slots.

Such a model's `execute` returns at once, so how busy its instances are says nothing.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from .... import wording
from .. import token_load
from ..shifts import MIN_GROUP
from ..traffic import Calls, idle_gaps_ns, instance_count, mean, pick, rate, span_ns, that_ran
from . import evidence
from .base import (
    MILLISECOND_NS,
    Cause,
    Inquiry,
    is_draining,
    is_sustained,
    latest_run,
    slowest_half,
    waited_on_path_ns,
)

_MIN_WAIT_SHARE = 0.35
_MIN_WAIT_NS = 2 * MILLISECOND_NS
# Random arrivals make short queues, and for longer if some answers are long. So a queue needs this
# many calls if it was there from the start, and this many if it followed calm traffic.
_MIN_CALLS = (40, 150)
# A language model may end only a few calls a minute, so fewer will do if the queue is deep.
_MIN_CALLS_IF_DEEP = (16, 24)
_DEEP_FACTOR = 2
_MAX_IDLE_SHARE = 0.1
# Between sampled calls, a gap must be this many times the usual one to show that none was running.
_SAMPLED_GAP_FACTOR = 10
_LONG_PROMPT_FACTOR = 3
KV_CACHE_ADVICE = (
    "give its KV cache more memory (`gpu_memory_utilization` or `kv_cache_memory_bytes`)"
)


def find_full_model_queues(inquiry: Inquiry) -> Iterator[Cause]:
    for model, every_call in reversed(inquiry.traffic.succeeded.items()):
        calls = that_ran(every_call)
        if inquiry.is_explained_below(model) or not (runs := standing_queues(inquiry, calls)):
            continue
        if any(_has_led_to_it(inquiry, cause, model, calls) for cause in inquiry.causes):
            continue
        run = max(runs, key=lambda run: mean(run, run.model_queue_ns))
        own = pick(calls, calls.server == run.server[0])
        cause = _cause(model, run, own)
        cause.evidence[:0] = evidence.overloaded_servers(calls, run, len(runs))
        yield cause


def standing_queues(inquiry: Inquiry, calls: Calls) -> list[Calls]:
    """Return, for each server at which the model's queue stays full, the calls since it formed."""
    calls = inquiry.traffic.in_window(calls)
    if not calls.model_queue_ns.any():
        return []
    runs = []
    for server in dict.fromkeys(calls.server[len(calls) * 3 // 4 :]):
        own = pick(calls, calls.server == server)
        if len(own) >= MIN_GROUP:
            # A call waits for others, so its own length is no measure of its wait.
            run = latest_run(own, own.model_queue_ns > np.median(own.work_ns * own.calls) / 4)
            runs += [run] if len(run) and _is_standing(run, own) else []
    return runs


def _is_standing(run: Calls, everything: Calls) -> bool:
    wait_ns = np.median(run.model_queue_ns)
    is_deep = wait_ns >= _DEEP_FACTOR * mean(run, run.work_ns * run.calls)
    followed_calm = len(everything) - len(run) > max(MIN_GROUP, len(everything) / 10)
    least_ns = max(_MIN_WAIT_NS, _MIN_WAIT_SHARE * mean(run, run.request_ns))
    return bool(
        len(run) >= (_MIN_CALLS_IF_DEEP if is_deep else _MIN_CALLS)[followed_calm]
        and is_sustained(run)
        # The calls of a burst arrive in far less time than they wait.
        and span_ns(run) >= wait_ns / 2
        and waited_on_path_ns(run, run.model_queue_ns) >= least_ns
        and _idle_share(run) <= _MAX_IDLE_SHARE
        and not is_draining(run)
    )


def _idle_share(run: Calls) -> float:
    """Return the share of the time in which the model had no call, as it has between bursts."""
    gaps, whole_ns = idle_gaps_ns(run)
    weights = np.maximum(run.weight[1:], run.weight[:-1])
    usual_gap_ns = np.median(np.diff(run.wall_ns) / weights)
    least = _SAMPLED_GAP_FACTOR * usual_gap_ns * weights * (weights > 1)
    return float(gaps[gaps > least].sum() / whole_ns)


def _has_led_to_it(inquiry: Inquiry, cause: Cause, model: str, calls: Calls) -> bool:
    """Say whether a known cause explains the queue. One that came after the queue does not."""
    if model not in (cause.model, *cause.also_explains):
        return False
    if cause.kind == "saturation" or not cause.has_onset:
        return cause.kind == "saturation"
    earlier = pick(calls, calls.wall_ns < cause.during.wall_ns[0])
    return not standing_queues(
        replace(inquiry, traffic=replace(inquiry.traffic, since_ns=0)), earlier
    )


def _running_meanwhile(run: Calls, calls: Calls) -> float:
    """Return how many sequences the mean instance was running while the calls of `run` waited."""
    waited = pick(run, run.model_queue_ns >= np.median(run.model_queue_ns))
    origin_ns = calls.wall_ns[0]
    moments = waited.wall_ns - origin_ns + waited.queue_ns - waited.model_queue_ns / 2
    begins = calls.wall_ns - origin_ns + calls.queue_ns
    sequences = calls.weight * np.maximum(1, calls.sequences)

    def passed(times_ns: Any) -> Any:
        order = times_ns.argsort()
        return np.append(0, sequences[order].cumsum())[np.searchsorted(times_ns[order], moments)]

    running = passed(begins) - passed(begins + calls.work_ns * calls.calls)
    return mean(waited, running) / instance_count(run)


def _cause(model: str, run: Calls, calls: Calls) -> Cause:
    earlier, running = pick(calls, calls.wall_ns < run.wall_ns[0]), _running_meanwhile(run, calls)
    started = pick(run, run.work_ns > 0)
    waits = f"calls wait {wording.duration(np.median(run.model_queue_ns))} in its own queue"
    if len(started):
        waits += f" to run for {wording.duration(np.median(started.work_ns))}"
    limit, state, hint = _limit(model, run, running)
    message = f"`{model}` limits throughput: {waits}{state}"
    examples = slowest_half(run, run.model_queue_ns)
    cause = Cause("saturation", model, message, hint, run, examples)
    cause.size_ns = waited_on_path_ns(run, run.model_queue_ns)
    cause.has_onset = len(earlier) >= MIN_GROUP
    waiting = token_load.share_of_time(run, run.model_queue_ns / np.maximum(1, run.calls))
    each = "" if instance_count(run) == 1 else " in each instance"
    cause.evidence += [
        f"on average, {waiting:.1f} calls are waiting and {running:.1f} are running{each}",
        evidence.served_rate(run, earlier),
        *_longest_prompts(run),
    ]
    cause.context = {
        "limit": limit,
        "wait_ns": round(np.median(run.model_queue_ns)),
        "waiting": waiting,
        "running": running,
        "slots": token_load.slot_count(run) or None,
        "rate": rate(run),
    }
    return cause


def _limit(model: str, run: Calls, running: float) -> tuple[str, str, str]:
    """Return the name of what limits the model, a clause that describes it, and the advice."""
    slots = token_load.slot_count(run)
    if not slots:
        hint = f"let `{model}` work on more calls at once, add replicas, or make it faster"
        return "model_queue", "", hint
    where = f"in the model.json of `{model}`"
    if (preempted := token_load.preempted_share(run)) >= token_load.MIN_PREEMPTED_SHARE:
        state = f", because its KV cache is full: {wording.percent(preempted)} are preempted"
        return "kv_cache", state, f"{where}, {KV_CACHE_ADVICE}; or add replicas"
    if running >= token_load.FULL_SHARE * slots:
        state = ", because " + ("its one slot is" if slots == 1 else f"its {slots:,} slots are")
        hint = f"raise `max_num_seqs` {where} if its KV cache has room, or add replicas"
        return "model_queue", f"{state} taken", hint
    hint = (
        f"`max_num_seqs` is not the limit: {where}, {KV_CACHE_ADVICE}, or raise "
        "`max_num_batched_tokens` if prompts are long; or add replicas"
    )
    return "model_queue", f", although some of its {slots:,} slots are free", hint


def _longest_prompts(run: Calls) -> Iterator[str]:
    """Name a client whose prompts stand out, even if they cost too little to be a cause."""
    medians = {c: np.median(run.input_tokens[run.client == c]) for c in dict.fromkeys(run.client)}
    client = max(medians, key=medians.__getitem__)
    others = run.input_tokens[run.client != client]
    if client and len(others) and medians[client] >= _LONG_PROMPT_FACTOR * np.median(others) > 0:
        yield (
            f"client `{client}` sends prompts of {medians[client]:,.0f} tokens, "
            f"where others send {np.median(others):,.0f}"
        )
