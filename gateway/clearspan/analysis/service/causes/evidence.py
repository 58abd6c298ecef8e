"""Sentences that several kinds of cause give as their evidence."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from .... import wording
from ....storage.history.samples import StepSample
from .. import token_load
from ..shifts import MIN_GROUP, Shift
from ..traffic import Calls, mean, pick, rate, since
from .base import MILLISECOND_NS, Inquiry

_MIN_LINE_SHARE = 0.3
# A change may be this long before the first slow sample, and still be what began it.
_NEARBY_NS = 60 * 10**9
_CHANGE_WORDS = {
    "server_start": "server {change.server} started",
    "load": "`{change.model}` version {change.version} was loaded",
    "load_failed": "a load of `{change.model}` failed",
    "restart": "instance {change.detail} restarted",
}


def took(shift: Shift, earlier: str) -> str:
    """Say what a percentile is now, and was. `earlier` introduces the old value."""
    which = "" if shift.percentile == 0.5 else f" at p{100 * shift.percentile:.0f}"
    now, then = wording.duration(shift.after), wording.duration(shift.before)
    return f"{now}{which}, {wording.times(shift.factor)} the {then} {earlier}"


def tensor_of(step: StepSample, name: str) -> str:
    """Give an input's shape or, since the shape of text says little, its size."""
    for known, datatype, shape, size in step.inputs:
        if known == name:
            return wording.size(size) if datatype == "BYTES" else wording.shape(shape)
    return "absent"


def typical_step(calls: Calls) -> StepSample:
    """Return the call whose input is of the median size."""
    step: StepSample = calls.step[np.argsort(calls["size"])[len(calls) // 2]]
    return step


def most_grown_input(small: StepSample, large: StepSample) -> str:
    sizes = {fact[0]: fact[3] for fact in small.inputs}
    return max(large.inputs, key=lambda fact: fact[3] - sizes.get(fact[0], 0))[0]


def before_and_after(before: Calls, after: Calls) -> Iterator[str]:
    """Say what became of whole requests, and whether a queue has formed as well."""
    old, new = (np.quantile(calls.request_ns, [0.5, 0.99]) for calls in (before, after))
    p50, p99 = (" to ".join(map(wording.duration, pair)) for pair in zip(old, new, strict=True))
    yield f"requests went from {p50} at p50, and from {p99} at p99"
    yield from _token_changes(token_load.timed(before), token_load.timed(after))
    waited_ns, waits_ns = mean(before, before.queue_ns), mean(after, after.queue_ns)
    if waits_ns > max(2 * waited_ns, mean(after, after.work_ns) / 2, MILLISECOND_NS):
        waits = " to ".join(map(wording.duration, (waited_ns, waits_ns)))
        where = "in its own queue" if after.model_queue_ns.any() else "for an instance"
        yield f"as a result, the mean wait {where} went from {waits}"


def _token_changes(before: Calls, after: Calls) -> Iterator[str]:
    """Say what became of a language model's median call, in tokens and in their times."""
    if not (len(before) and len(after)):
        return

    def change(column: str, words: Callable[[float], str]) -> str:
        return " to ".join(words(np.median(calls[column])) for calls in (before, after))

    yield (
        f"prompts went from {change('input_tokens', '{:,.0f}'.format)} tokens, "
        f"and prefill from {change('prefill_ns', wording.duration)}"
    )
    if all(times_ns := [token_load.usual_per_token_ns(calls) for calls in (before, after)]):
        yield (
            f"answers went from {change('output_tokens', '{:,.0f}'.format)} tokens, and the time "
            f"for each token from {' to '.join(map(wording.duration, times_ns))}"
        )
    then, now = (token_load.preempted_share(calls) for calls in (before, after))
    if now > max(2 * then, token_load.MIN_PREEMPTED_SHARE):
        yield f"its KV cache is full: {wording.percent(now)} of the calls are now preempted"


def served_rate(run: Calls, earlier: Calls) -> str:
    """Give the rate of the calls in a queue, and of those before it if there were enough."""
    serves = f"it serves {wording.rate(rate(run))} requests a second"
    if len(earlier) < MIN_GROUP:
        return serves
    earlier = pick(earlier, slice(-len(run), None))
    return f"{serves}, against {wording.rate(rate(earlier))} before the queue formed"


def overloaded_servers(calls: Calls, run: Calls, overloaded: int) -> Iterator[str]:
    """Say whose queue `run` is, if several servers have the model."""
    if (servers := len(set(since(calls, run.wall_ns[0]).server))) > 1:
        which = f"{overloaded} of {servers} servers are overloaded"
        yield f"these figures are of {run.server[0]}; {which}"


def victims(clients: Sequence[str]) -> str:
    return "those who waited: " + ", ".join(
        f"`{each}`" if each else "(unnamed)" for each in clients
    )


def hottest_line(inquiry: Inquiry, calls: Calls) -> Iterator[str]:
    """Name the line on which the workers found these calls most often, if one stands out."""
    wall_ns: Counter[str] = Counter()
    cpu_ns: Counter[str] = Counter()
    for step in calls.step if inquiry.private else ():
        wall_ns[step.line] += step.line_ns
        cpu_ns[step.line] += step.line_cpu_ns
    for line, line_ns in wall_ns.most_common(1):
        share = min(1, line_ns / max(1, sum(step.profiled_ns for step in calls.step)))
        if line and line_ns >= _MIN_LINE_SHARE * calls.work_ns.sum():
            doing = "computing" if cpu_ns[line] > line_ns / 2 else "waiting"
            yield f"{wording.percent(share)} of the slow calls' stack samples are {doing} at {line}"


def changes_at_onset(inquiry: Inquiry, before: Calls, after: Calls) -> Iterator[str]:
    """Name what changed between the last call that was well and the first that was not."""
    onset_ns = after.wall_ns[min(len(after) - 1, 2)]
    earliest_ns = max(before.wall_ns[-min(len(before), 3)], onset_ns - _NEARBY_NS)
    nearby = (
        _CHANGE_WORDS[change.kind].format(change=change)
        for change in inquiry.changes
        if earliest_ns <= change.wall_ns <= onset_ns
        and change.model in ("", *inquiry.traffic.succeeded)
    )
    if words := list(dict.fromkeys(nearby)):
        yield f"it began when {', and '.join(words[:3])}"
