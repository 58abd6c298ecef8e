"""The dynamic batcher of a model with CLEARSPAN_PAD, which puts requests of like sizes together.

The request at the front of the queue is in every batch, so none starves: one with N requests ahead
of it leaves within N + 1 batches, unless more urgent ones arrive. The others join it in the order
of how near their sizes are to its own, for as long as the padding pays and stays within its bound.

A request never overtakes one of a more urgent priority. Under `preserve_ordering` it overtakes
none, so a batch is then the front of the queue.

This only chooses the batch. The worker does the padding, in `clearspan_engines/worker/padding.py`.
"""

import itertools
from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from clearspan_engines.protocol.signature import Signature
from clearspan_engines.protocol.tensors import Shape

from ..calls import Call
from ..tracing.records import PaddingFact, TensorFact
from ..tracing.waits import SHAPE_SPLIT_EVENT
from .dynamic import DynamicBatcher
from .padding_cost import PaddingCost
from .policy import DispatchReason, Take, Waiting, WaitUntil, plan_batch
from .scheduler import Dispatch

# Padding may always add this share to a batch's own elements, whatever it is measured to cost.
_ALLOWED_SHARE = 0.15
# Splitting a batch of evenly spread sizes costs one more batch and removes about half of its
# padding. So a split is cheaper once the padding costs more than two batches.
_BREAK_EVEN_BATCHES = 2
# However cheap padding is, it adds at most this multiple of a batch's own elements, or else this
# many elements. That bounds the memory that one long request can cause.
_MAX_ADDED_FACTOR = 2
_MAX_ADDED_ELEMENTS = 1 << 14
# The batcher looks only this far into the queue, so that a long queue does not slow it down.
_WINDOW_BATCHES = 4
_MIN_WINDOW_REQUESTS = 64


class PaddedExtent(NamedTuple):
    """The padded inputs of a request or a batch.

    `shapes` has the shape of one row of each, in the order of their names. `elements` counts those
    that clients sent.
    """

    rows: int
    shapes: tuple[Shape, ...]
    elements: int

    def joined(self, other: "PaddedExtent") -> "PaddedExtent":
        pairs = zip(self.shapes, other.shapes, strict=True)
        shapes = tuple([tuple(map(max, one, another)) for one, another in pairs])
        return PaddedExtent(self.rows + other.rows, shapes, self.elements + other.elements)

    def added(self) -> int:
        """Return how many elements of the padded inputs are padding."""
        return self.rows * sum(map(prod, self.shapes)) - self.elements

    def row_size(self) -> int:
        # An empty dimension counts as 1, so that it cannot hide a huge one beside it.
        return sum([prod(filter(None, shape)) for shape in self.shapes])

    def distance(self, other: "PaddedExtent") -> float:
        """Return the factor by which the smaller of the two would grow if they were joined."""
        return self.joined(other).row_size() / max(1, min(self.row_size(), other.row_size()))


class PaddingBatcher(DynamicBatcher):
    """Gathers requests whose padded inputs may differ in size."""

    def __init__(self, signature: Signature, settings: Any) -> None:
        super().__init__(signature, settings)
        self._padded = frozenset(signature.pad_values)
        self._keeps_order: bool = settings.preserve_ordering
        self._window = max(_MIN_WINDOW_REQUESTS, _WINDOW_BATCHES * self._policy.max_rows)
        self._cost = PaddingCost()
        # Searching the queue is slow. So after a search finds no full batch to send ahead to a busy
        # instance, there is no other such search until a batch has left.
        self._has_searched_ahead = False

    def take(self, instance: int, now_ns: int, *, ahead: bool = False) -> Dispatch | None:
        if not self.size or (ahead and self._has_searched_ahead):
            return None
        waiting = list(itertools.islice(self._startable(now_ns), self._window))
        if not waiting:
            return None
        policy, rows = self._policy, sum(request.rows for request in waiting)
        due_ns = min(request.arrived_ns for request in waiting) + policy.max_delay_ns
        # Once a whole batch's worth is queued, a free instance does not wait for better matches.
        may_wait = policy.max_delay_ns > 0 and now_ns < due_ns and rows < policy.max_rows
        if may_wait and rows < min(policy.preferred_rows, default=policy.max_rows):
            self._due_ns = due_ns
            return None
        if ahead and rows < policy.max_rows:
            return None
        self._has_searched_ahead = ahead
        group, obstacle, left_out = self._choose(waiting)
        plan = plan_batch(group, now_ns, policy)
        if isinstance(plan, WaitUntil):
            # If some requests could not join this batch, it leaves now. They cannot leave before
            # it, and they may already be enough for a batch of a preferred size.
            if may_wait and not obstacle:
                self._due_ns = due_ns
                return None
            plan = Take([request.call for request in group], obstacle or "delay_elapsed")
        elif obstacle and plan.reason == "instance_free":
            plan = Take(plan.calls, obstacle)
        if ahead and plan.reason != "full":
            return None
        self._has_searched_ahead = False
        chosen = set(plan.calls)
        calls = [request.call for request in waiting if request.call in chosen]
        for call in calls:
            self.remove(call)
        if plan.reason in ("full", "preferred_size"):
            left_out = None
        elif left_out is not None and plan.reason == "delay_elapsed":
            calls[0].note(SHAPE_SPLIT_EVENT, now_ns)
        return Dispatch(calls, plan.reason, left_out=left_out, padding=self._describe(calls))

    def measure(self, padding: PaddingFact, took_ns: int) -> None:
        self._cost.add(padding.elements + padding.added, took_ns)

    def _choose(
        self, waiting: Sequence[Waiting]
    ) -> tuple[list[Waiting], DispatchReason | None, tuple[TensorFact, ...] | None]:
        """Return the first request and those that may join it, the best match first.

        If others must stay, this also returns why, and the inputs of one that padding cannot help.
        """
        first = waiting[0]
        group, batch = [first], self._extent(first.call)
        obstacle: DispatchReason | None = None
        left_out = None
        for _, requests in itertools.groupby(waiting[1:], self._rank):
            if obstacle:  # A more urgent request has to stay, so these may not go before it.
                break
            for request in self._best_first(requests, first):
                if batch.rows == self._policy.max_rows:
                    return group, obstacle, left_out
                if batch.rows + request.rows > self._policy.max_rows:
                    obstacle = obstacle or "next_would_overflow"
                elif request.layout != first.layout:
                    obstacle, left_out = "next_has_other_shape", request.call.input_facts
                elif self._pays(joined := batch.joined(self._extent(request.call)), len(group)):
                    group.append(request)
                    batch = joined
                else:
                    obstacle = obstacle or "padding_limit"
                if obstacle and self._keeps_order:
                    break
        return group, obstacle, left_out

    def _best_first(self, requests: Iterable[Waiting], first: Waiting) -> Iterable[Waiting]:
        if self._keeps_order:
            return requests
        extent = self._extent(first.call)

        def distance(request: Waiting) -> float:
            is_alike = request.layout == first.layout
            return extent.distance(self._extent(request.call)) if is_alike else float("inf")

        return sorted(requests, key=distance)

    def _pays(self, batch: PaddedExtent, requests_joined: int) -> bool:
        """Return whether the padding is worth its time, and within the bound on memory.

        `requests_joined` counts the batch's requests other than the first.
        """
        batches_saved = min(requests_joined, _BREAK_EVEN_BATCHES)
        worth = _ALLOWED_SHARE * batch.elements + batches_saved * self._cost.free_elements
        bound = max(_MAX_ADDED_FACTOR * batch.elements, _MAX_ADDED_ELEMENTS)
        return batch.added() <= worth and batch.rows * batch.row_size() - batch.elements <= bound

    def _rank(self, request: Waiting) -> tuple[int, bool]:
        """Return a request's priority, and whether a time-out has moved it behind the others."""
        return self._priority_of(request.call), not self._is_on_time(request.call)

    def _extent(self, call: Call) -> PaddedExtent:
        return _extent_of(call.input_facts, self._padded, call.rows)

    def _describe(self, calls: Sequence[Call]) -> PaddingFact:
        batch = self._extent(calls[0])
        for call in calls[1:]:
            batch = batch.joined(self._extent(call))
        names = sorted(fact[0] for fact in calls[0].input_facts if fact[0] in self._padded)
        shapes = dict(zip(names, batch.shapes, strict=True))
        return PaddingFact(shapes, batch.elements, batch.added())


@lru_cache(maxsize=4096)
def _extent_of(inputs: tuple[TensorFact, ...], padded: frozenset[str], rows: int) -> PaddedExtent:
    shapes = tuple(shape[1:] for name, _, shape, _ in sorted(inputs) if name in padded)
    return PaddedExtent(rows, shapes, rows * sum(map(prod, shapes)))
