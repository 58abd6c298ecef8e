"""Measures a language model's calls in tokens, and the load that they put on its engine.

An engine generates one token of every running sequence in each of its steps, so tokens are slower
when more sequences run. While it reads a long prompt, all the other sequences wait.
"""

from typing import Any

import numpy as np

from .traffic import Calls, idle_gaps_ns, instance_count, mean, pause_threshold_ns, pick

_SECOND_NS = 10**9
# An engine counts as full if this share of its slots is in use on average.
FULL_SHARE = 0.75
# A KV cache counts as too small if this share of the calls is preempted.
MIN_PREEMPTED_SHARE = 0.05
# Once its slots are full, an engine's tokens may be this much slower although it makes no more.
_FULL_FACTOR = 2


def has_tokens(calls: Calls) -> bool:
    """Say whether these are calls to a language model."""
    return bool(2 * np.count_nonzero(calls.input_tokens) > len(calls))


def timed(calls: Calls) -> Calls:
    """Leave out the calls whose tokens and their times are not known, as after a cancellation."""
    return pick(calls, calls.is_timed)


def lead_ns(calls: Calls) -> Any:
    """Return how long each call ran before its first token, which is mostly its prefill."""
    return (calls.work_ns - calls.decode_ns).clip(0)


def first_token_ns(calls: Calls) -> Any:
    """Return each call's time to its first token, with its queue."""
    return calls.queue_ns / np.maximum(1, calls.calls) + lead_ns(calls)


def per_token_ns(calls: Calls) -> Any:
    """Return each call's time for each token after its first, or 0 if it had no more."""
    return calls.decode_ns / np.maximum(1, calls.decode_steps)


def usual_per_token_ns(calls: Calls) -> float:
    """Return the median time for each token, or 0 if no call generated more than one."""
    times_ns = per_token_ns(pick(calls, calls.is_timed & (calls.decode_steps > 0)))
    return float(np.median(times_ns)) if len(times_ns) else 0.0


def slot_count(calls: Calls) -> int:
    """Return how many sequences an instance may run at once, or 0 if its engine does not say."""
    return next((step.tokens.slots for step in calls.step[::-1] if step.tokens), 0)


def sequences_running(calls: Calls) -> float:
    """Return how many sequences ran at once in the mean instance, by Little's law."""
    return share_of_time(calls, calls.work_ns * np.maximum(1, calls.sequences))


def share_of_time(calls: Calls, times_ns: Any) -> float:
    """Divide the sum of a time that each call has by the time that the instances had."""
    return float(calls.weight @ (times_ns * calls.calls) / _instance_ns(calls))


def token_rate(calls: Calls) -> float:
    """Return the output tokens a second of the mean instance."""
    return _SECOND_NS * share_of_time(calls, calls.output_tokens)


def _is_full(calls: Calls) -> bool:
    slots = slot_count(calls)
    return bool(slots) and sequences_running(calls) >= FULL_SHARE * slots


def crowding_factor(before: Calls, after: Calls) -> float:
    """Return the factor by which more load alone may have slowed an engine's tokens.

    More sequences run at once whether the engine is slower or has more to do, so they alone excuse
    nothing. Only more load also makes it generate more tokens, unless it has no slot left.
    """
    running = max(1, sequences_running(after)) / max(1, sequences_running(before))
    generated = token_rate(after) / max(1e-9, token_rate(before))
    return max(1, min(running, max(generated**2, _FULL_FACTOR if _is_full(after) else 1)))


def preempted_share(calls: Calls) -> float:
    return mean(calls, calls.preemptions > 0)


def _instance_ns(calls: Calls) -> float:
    """Return the time from the first arrival to the last end, less pauses, for all instances."""
    gaps, whole_ns = idle_gaps_ns(calls)
    longest = pause_threshold_ns(calls) if len(gaps) else 0
    return float(max(1, whole_ns - gaps[gaps > longest].sum()) * instance_count(calls))
