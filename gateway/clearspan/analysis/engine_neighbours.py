"""Finds the calls that shared a step's instance, for a model that runs many calls at once.

An ordinary instance runs one batch at a time (neighbours.py). A model with its own queue runs
several calls side by side, and a language model's engine advances all of them in each of its steps.
So another call can delay this one by holding a slot, and also by filling the engine's steps with a
long prompt, even after this one has begun.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple

from ..tracing import token_times, waits
from ..tracing.records import Record, Step
from ..tracing.schema import Document
from .critical_path import DECODE, MODEL_QUEUE, PREFILL

# A shorter prompt costs about as much as a few steps of decoding, so it is never called long.
MIN_LONG_PROMPT_TOKENS = 256
_MAX_PROMPTS = 16

Interval = tuple[int, int]


class Neighbour(NamedTuple):
    """Another call on the same instance, and when the model was working on it."""

    record: Record
    step: Step
    active: Interval


def active_neighbours(
    step: Step, calls: Sequence[tuple[Record, Step]], now_ns: int
) -> list[Neighbour]:
    """Keep those of `calls` that the step's instance had begun."""
    return [
        Neighbour(record, other, _active_interval(other, now_ns))
        for record, other in calls
        if other.begun_ns and other.instance == step.instance
    ]


def model_queue_intervals(step: Step, now_ns: int) -> list[Interval]:
    return [(start, end or now_ns) for start, end in waits.model_queue_waits(step)]


def overlap_ns(intervals: Sequence[Interval], other: Interval) -> int:
    return sum(max(0, min(end, other[1]) - max(start, other[0])) for start, end in intervals)


def engine_document(step: Step, neighbours: Sequence[Neighbour], now_ns: int) -> Document | None:
    """Describe what else a language model's engine did during a step."""
    if (usage := step.tokens) is None:
        return None
    phases = {MODEL_QUEUE: model_queue_intervals(step, now_ns), PREFILL: [], DECODE: []}
    if usage.scheduled_ns and usage.first_token_ns:
        phases[PREFILL] = [(usage.scheduled_ns, usage.first_token_ns)]
        phases[DECODE] = [(usage.first_token_ns, _active_interval(step, now_ns)[1])]
    beside = [(each, ns) for each in neighbours if (ns := overlap_ns(phases[DECODE], each.active))]
    decode_ns = sum(end - start for start, end in phases[DECODE])
    paces = [
        token_times.time_per_output_token_ns(each.step.tokens)
        for each, _ in beside
        if each.step.tokens and not each.step.tokens.preemptions
    ]
    prompts = sorted(_prompts(neighbours, phases), key=lambda p: -sum(p["overlap_ns"].values()))
    return {
        "full_ns": _full_ns(phases[MODEL_QUEUE], neighbours, usage.slots),
        "sequences_beside": sum(_sequences(e.step) * ns for e, ns in beside) / max(1, decode_ns),
        "per_output_token_ns": median_low(filter(None, paces)) if any(paces) else None,
        "prompts": prompts[:_MAX_PROMPTS],
    }


def caller_document(record: Record, step: Step) -> Document:
    """Say whose call a step was, and how large."""
    usage = step.tokens
    return {
        "span_id": record.span_id,
        "request_id": record.request_id,
        "client": record.client,
        "input_tokens": usage and usage.input_tokens,
        "output_tokens": usage and usage.output_tokens,
    }


def _active_interval(step: Step, now_ns: int) -> Interval:
    usage, end_ns = step.tokens, step.end_ns or now_ns
    if usage is None or not usage.scheduled_ns:
        return step.begun_ns, end_ns
    # A finished call may outlast its last token, while a slow client reads it.
    if step.end_ns and not step.error:
        end_ns = max(usage.first_token_ns, usage.last_token_ns) or end_ns
    return usage.scheduled_ns, end_ns


def _sequences(step: Step) -> int:
    return step.tokens.sequences if step.tokens else 1


def _full_ns(waited: list[Interval], neighbours: Sequence[Neighbour], slots: int) -> int:
    """Return for how much of a wait the neighbours held every slot."""
    changes: Counter[int] = Counter()
    for each in neighbours:
        changes[each.active[0]] += _sequences(each.step)
        changes[each.active[1]] -= _sequences(each.step)
    held = full_ns = 0
    for interval in pairwise(sorted(changes)):
        held += changes[interval[0]]
        if 0 < slots <= held:
            full_ns += overlap_ns(waited, interval)
    return full_ns


def _prompts(
    neighbours: Sequence[Neighbour], phases: dict[str, list[Interval]]
) -> Iterator[Document]:
    """Yield the prompts that may be long, and whose prefill overlapped one of `phases`."""
    for record, step, _ in neighbours:
        usage = step.tokens
        if usage is None or not token_times.prefill_ns(usage):
            continue
        prefill = (usage.scheduled_ns, usage.first_token_ns)
        overlaps = {phase: overlap_ns(times, prefill) for phase, times in phases.items()}
        uncached = token_times.uncached_tokens(usage)
        if uncached >= MIN_LONG_PROMPT_TOKENS and any(overlaps.values()):
            yield caller_document(record, step) | {
                "uncached_tokens": uncached,
                "start_ns": usage.scheduled_ns + record.wall_ns - record.start_ns,
                "prefill_ns": prefill[1] - prefill[0],
                "overlap_ns": overlaps,
            }
