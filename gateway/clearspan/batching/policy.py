"""Decides whether a batch leaves now, and how many of the waiting requests are in it."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

from msgspec import Struct

from ..calls import Call
from ..tracing.records import TensorFact

# These engines concatenate a batch's requests into one tensor for each input. Requests of different
# shapes therefore run separately, unless the input is padded or flattened.
JOINING_ENGINES = ("onnx", "torch")
# The reason goes on the batch's span, so these words are part of what traces promise.
DispatchReason = Literal[
    "unbatched",
    "warmup",
    "full",
    "preferred_size",
    "past_preferred_size",
    "delay_elapsed",
    "instance_free",
    "next_has_other_shape",
    "next_would_overflow",
    "padding_limit",
]


@dataclass(frozen=True)
class BatchPolicy:
    """A model's `max_batch_size`, `preferred_batch_size` and maximum queue delay."""

    max_rows: int
    preferred_rows: frozenset[int] = frozenset()
    max_delay_ns: int = 0


class Waiting(Struct, gc=False):
    """A queued call, with what `plan_batch` needs to know about it."""

    call: Call
    rows: int
    arrived_ns: int
    layout: Hashable  # Requests share a batch only if their layouts are equal.


class Take(NamedTuple):
    """The decision to send these calls now, as one batch."""

    calls: list[Call]
    reason: DispatchReason


class WaitUntil(NamedTuple):
    """The decision to wait for more requests, until `due_ns` at the latest."""

    due_ns: int


def plan_batch(waiting: Iterable[Waiting], now_ns: int, policy: BatchPolicy) -> Take | WaitUntil:
    """Choose the next batch from the front of a queue. An empty queue gives one of no calls."""
    calls: list[Call] = []
    rows = preferred_count = 0
    oldest_ns = now_ns
    layout = None
    blocked: DispatchReason | None = None
    # Skipping ahead to a request that fits would fill the batch, but could starve another.
    for request in waiting:
        if calls and request.layout != layout:
            blocked = "next_has_other_shape"
        elif rows + request.rows > policy.max_rows:
            blocked = "next_would_overflow"
        if blocked:
            break
        calls.append(request.call)
        layout = request.layout
        rows += request.rows
        if request.arrived_ns < oldest_ns:
            oldest_ns = request.arrived_ns
        if rows == policy.max_rows:
            break
        if rows in policy.preferred_rows:
            preferred_count = len(calls)
    if not calls:
        return Take(calls, "instance_free")
    if rows == policy.max_rows and (rows in policy.preferred_rows or not preferred_count):
        return Take(calls, "full")
    due_ns = oldest_ns + policy.max_delay_ns
    if policy.max_delay_ns and now_ns >= due_ns:
        return Take(calls, "delay_elapsed")
    if preferred_count:
        return Take(calls[:preferred_count], "preferred_size")
    if blocked:
        return Take(calls, blocked)
    if rows > max(policy.preferred_rows, default=policy.max_rows):
        return Take(calls, "past_preferred_size")
    return WaitUntil(due_ns) if policy.max_delay_ns else Take(calls, "instance_free")


@lru_cache(maxsize=4096)
def layout_of(inputs: tuple[TensorFact, ...], may_differ: frozenset[str]) -> Hashable:
    """Return what must be equal within a batch: the inputs' names, and their shapes.

    `may_differ` names the ragged and padded inputs, whose shapes are left out.
    """
    return frozenset(
        (name, None if name in may_differ else shape[1:]) for name, _, shape, _ in inputs
    )
