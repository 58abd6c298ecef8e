"""Triton's dynamic batcher: priorities, queue policies and time-outs in front of `plan_batch`.

Each priority level has a queue and a `QueuePolicy`, which may limit the queue's size and how long a
call waits. A call that times out is refused or, under `timeout_action: DELAY`, moved behind the
other calls of its level.

`take` shows the queues to `plan_batch` as one line, the most urgent level first. If the answer is
to wait for more requests, the end of that wait becomes the next deadline.

Time-outs are kept in a heap. A call that leaves the queue is not searched for there: its entry is
skipped when it comes due, and the heap is rebuilt when most of its entries are stale.
"""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from clearspan_engines.findings.catalogue.requests import QUEUE_FULL, QUEUE_TIMEOUT
from clearspan_engines.findings.finding import Fault, Finding
from clearspan_engines.protocol.signature import Signature

from ..calls import Call
from ..tracing.records import TensorFact
from ..tracing.waits import SHAPE_SPLIT_EVENT, begin_wait
from .policy import BatchPolicy, Take, Waiting, layout_of, plan_batch
from .scheduler import Dispatch, Refusals, Scheduler


@dataclass(frozen=True)
class QueuePolicy:
    """The limits of one priority level. Zero means no limit, and `name` is the config's field."""

    name: str = "default_queue_policy"
    max_size: int = 0
    timeout_us: int = 0
    allows_override: bool = False
    delays_late_requests: bool = False

    @classmethod
    def from_config(cls, name: str, policy: Any) -> "QueuePolicy":
        return cls(
            name,
            policy.max_queue_size,
            policy.default_timeout_microseconds,
            policy.allow_timeout_override,
            policy.timeout_action == policy.DELAY,
        )

    def timeout_for(self, call: Call) -> int:
        """Return a call's time-out in microseconds. A request cannot lengthen the default."""
        own_us = call.options.timeout_us if self.allows_override else 0
        return min(filter(None, (own_us, self.timeout_us)), default=0)


@dataclass
class _PriorityLevel:
    """The queues of one priority. `late` has the calls that timed out under the DELAY action."""

    policy: QueuePolicy
    on_time: OrderedDict[Call, Waiting] = field(default_factory=OrderedDict)
    late: OrderedDict[Call, Waiting] = field(default_factory=OrderedDict)


class DynamicBatcher(Scheduler):
    """Gathers independent requests into batches. `settings` is the config's `dynamic_batching`."""

    gathers = has_deadlines = True

    def __init__(self, signature: Signature, settings: Any) -> None:
        self._signature = signature
        ragged = (spec.name for spec in signature.inputs.values() if spec.ragged)
        self._may_differ = frozenset((*ragged, *signature.pad_values))
        self._policy = BatchPolicy(
            max(1, signature.max_batch_size),
            frozenset(settings.preferred_batch_size),
            settings.max_queue_delay_microseconds * 1000,
        )
        self._priority_levels: int = settings.priority_levels
        self._default_priority: int = settings.default_priority_level
        self._fallback = QueuePolicy.from_config(QueuePolicy.name, settings.default_queue_policy)
        self._queue_policies = {
            level: QueuePolicy.from_config(f"priority_queue_policy {level}", policy)
            for level, policy in settings.priority_queue_policy.items()
        }
        self.sends_ahead = not self._priority_levels and self._fallback == QueuePolicy()
        self._levels: dict[int, _PriorityLevel] = {}  # The most urgent level comes first.
        self.size = 0
        self._timeouts: list[tuple[int, int, Call]] = []
        self._tie_breakers = itertools.count()
        self._due_ns: int | None = None

    def add(self, call: Call, now_ns: int) -> None:
        level = self._levels.get(self._priority_of(call)) or self._level_of(call)
        policy = level.policy
        if policy.max_size and len(level.on_time) + len(level.late) >= policy.max_size:
            raise Fault(self._queue_full(policy))
        self._enqueue(level, call)
        if self._priority_levels:
            call.note("priority", now_ns, level=self._priority_of(call))
        if policy.timeout_us or policy.allows_override:
            self._set_timeout(call, policy, now_ns)

    def remove(self, call: Call) -> Refusals:
        priority = self._priority_of(call)
        level = self._levels.get(priority)
        if level and (level.on_time.pop(call, None) or level.late.pop(call, None)):
            self.size -= 1
            if self._priority_levels and not level.on_time and not level.late:
                del self._levels[priority]
            if not self.size:  # A leftover entry would keep its call, and so its model, alive.
                self._timeouts.clear()
        return []

    def take(self, instance: int, now_ns: int, *, ahead: bool = False) -> Dispatch | None:
        if not self.size:
            return None
        plan = plan_batch(self._startable(now_ns), now_ns, self._policy)
        if not isinstance(plan, Take):
            self._due_ns = plan.due_ns
            return None
        if not plan.calls or (ahead and plan.reason != "full"):
            return None
        for call in plan.calls:
            self.remove(call)
        if not self.size or plan.reason not in ("delay_elapsed", "next_has_other_shape"):
            return Dispatch(*plan)
        left_out = self._left_out_for_shape(plan.calls)
        # The reason `delay_elapsed` hides that shapes cut the batch short, so an event records it.
        if left_out is not None and plan.reason == "delay_elapsed":
            plan.calls[0].note(SHAPE_SPLIT_EVENT, now_ns)
        return Dispatch(*plan, left_out=left_out)

    def put_back(self, calls: Sequence[Call]) -> Refusals:
        for call in reversed(calls):
            level = self._level_of(call)
            self._enqueue(level, call)
            level.on_time.move_to_end(call, last=False)
            # The call's entry in `_timeouts` may have been dropped while it was away.
            self._set_timeout(call, level.policy, call.arrived_ns)
        return []

    def waiting(self) -> list[Call]:
        return [request.call for request in self._in_order()]

    def expire(self, now_ns: int) -> Refusals:
        refusals = []
        while self._timeouts and self._timeouts[0][0] <= now_ns:
            *_, call = heapq.heappop(self._timeouts)
            if not self._is_on_time(call):
                continue
            level = self._level_of(call)
            if level.policy.delays_late_requests:
                level.late[call] = level.on_time.pop(call)
                call.note("delayed", now_ns, timeout_us=level.policy.timeout_for(call))
            else:
                self.remove(call)
                refusals.append((call, self._timed_out(call, level.policy, now_ns)))
        return refusals

    def next_deadline_ns(self, now_ns: int) -> int | None:
        if not self.size:
            return None
        deadlines = [self._timeouts[0][0]] if self._timeouts else []
        if self._due_ns is not None and self._due_ns > now_ns:
            deadlines.append(self._due_ns)
        return min(deadlines, default=None)

    def _startable(self, now_ns: int) -> Iterator[Waiting]:
        """Yield the queued calls that backpressure does not hold, in order."""
        resume = self.resume
        for entry in self._in_order():
            if entry.call.must_wait(resume):
                begin_wait(entry.call.step, "backpressure", now_ns)
            else:
                yield entry

    def _left_out_for_shape(self, batch: list[Call]) -> tuple[TensorFact, ...] | None:
        """Return the inputs of the next queued call, if only its shapes kept it out of a batch."""
        first, following = batch[0], next(self._in_order())
        has_room = sum(call.rows for call in batch) + following.rows <= self._policy.max_rows
        if has_room and following.layout != layout_of(first.input_facts, self._may_differ):
            return following.call.input_facts
        return None

    def _enqueue(self, level: _PriorityLevel, call: Call) -> None:
        layout = layout_of(call.input_facts, self._may_differ)
        level.on_time[call] = Waiting(call, call.rows, call.arrived_ns, layout)
        self.size += 1

    def _set_timeout(self, call: Call, policy: QueuePolicy, since_ns: int) -> None:
        if timeout_us := policy.timeout_for(call):
            if len(self._timeouts) > 2 * self.size + 64:
                self._timeouts = [entry for entry in self._timeouts if self._is_on_time(entry[2])]
                heapq.heapify(self._timeouts)
            due_ns = since_ns + timeout_us * 1000
            heapq.heappush(self._timeouts, (due_ns, next(self._tie_breakers), call))

    def _priority_of(self, call: Call) -> int:
        priority = call.options.priority
        return priority if 0 < priority <= self._priority_levels else self._default_priority

    def _level_of(self, call: Call) -> _PriorityLevel:
        """Find the level of a call's priority, and make it if it is not in use."""
        priority = self._priority_of(call)
        if priority not in self._levels:
            policy = self._queue_policies.get(priority, self._fallback)
            self._levels[priority] = _PriorityLevel(policy)
            self._levels = dict(sorted(self._levels.items()))
        return self._levels[priority]

    def _is_on_time(self, call: Call) -> bool:
        level = self._levels.get(self._priority_of(call))
        return level is not None and call in level.on_time

    def _in_order(self) -> Iterator[Waiting]:
        levels = self._levels.values()
        queues = (queue.values() for level in levels for queue in (level.on_time, level.late))
        return itertools.chain.from_iterable(queues)

    def _queue_full(self, policy: QueuePolicy) -> Finding:
        model = self._signature.model
        return QUEUE_FULL(
            f"the queue of model `{model}` is full: {policy.name} has max_queue_size "
            f"{policy.max_size}",
            "try again later, add instances, or raise `max_queue_size`",
            model=model,
            version=self._signature.version,
            setting=f"{policy.name}.max_queue_size",
            limit=policy.max_size,
        )

    def _timed_out(self, call: Call, policy: QueuePolicy, now_ns: int) -> Finding:
        model, limit_us = self._signature.model, policy.timeout_for(call)
        is_own = limit_us != policy.timeout_us
        setting = "timeout" if is_own else f"{policy.name}.default_timeout_microseconds"
        return QUEUE_TIMEOUT(
            f"the request waited {(now_ns - call.arrived_ns) / 1e6:.1f} ms for model `{model}`, "
            f"but {'its own ' if is_own else ''}{setting} is {limit_us} ({limit_us / 1000:g} ms)",
            "the setting counts microseconds; raise it, or add instances",
            model=model,
            version=self._signature.version,
            setting=setting,
            limit=limit_us,
        )
