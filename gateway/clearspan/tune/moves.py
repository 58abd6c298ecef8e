"""Reads a measurement, and proposes the changes that may relieve its bottleneck.

Every trial costs a reload, so the moves are bold, and the likeliest comes first. The search later
takes back what was too much. `max_batch_size` never goes below the config's, because a client that
was not captured may send that many rows. It is never raised from 0, which would change the shapes.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from typing import Any, NamedTuple

from .knobs import KnobPlan, Knobs, TunableModel
from .rig import Measurement, ModelActivity

_BUSY = 0.5  # Below this busy share, a model has capacity to spare.
_SATURATED = 0.8
# On a loaded machine, instances can idle between batches while most clients wait in their queue.
_BACKED_UP = 0.7
_MOSTLY = 0.5
_NOTABLE_TIME_SHARE = 0.1
_MAX_BATCH_GROWTH = 32
_ROW_COST_WORTH_BATCHING = 0.85
_DELAYS_US = (200, 500, 1000, 2000, 5000, 10_000, 20_000, 50_000)

KnobValues = dict[str, Any]


@dataclass(frozen=True)
class SearchSpace:
    """What may be tried: the models, and the facts that bound their knobs."""

    models: Mapping[str, TunableModel]
    concurrency: int
    cores: int
    max_instances: int

    @property
    def original(self) -> KnobPlan:
        return KnobPlan.of({name: model.knobs for name, model in self.models.items()})


class Move(NamedTuple):
    """New values for some knobs of one model."""

    model: str
    values: KnobValues


def bottleneck(measurement: Measurement) -> str:
    """Name the model that limits the rate, or return "" if none is busy or holds requests up."""
    models = measurement.models
    busy = [name for name, each in models.items() if each.busy_share >= _BUSY]
    # The queue of a model that mostly waits for a busy callee is that callee's doing.
    working = [name for name in busy if models[name].callee_share < _MOSTLY]
    holding = [name for name, each in models.items() if each.queue_share >= _MOSTLY]
    return max(working or busy or holding, key=lambda name: models[name].time_share, default="")


def batching_pays(model: str, history: Sequence[Measurement]) -> bool | None:
    """Whether a row costs a model less in a larger batch, or None if that has not been seen."""
    seen = [each.models[model] for each in history if model in each.models and not each.error]
    fewest_rows = min((each.batch_rows for each in seen), default=0)
    small = [e.execution_ns / e.batch_rows for e in seen if e.batch_rows < 1.3 * fewest_rows]
    large = [e.execution_ns / e.batch_rows for e in seen if e.batch_rows >= 1.8 * fewest_rows]
    return min(large) < _ROW_COST_WORTH_BATCHING * min(small) if large else None


def propose(
    space: SearchSpace,
    plan: KnobPlan,
    measurement: Measurement,
    history: Sequence[Measurement] = (),
) -> list[list[Move]]:
    """List what to try next, in order. Each item is a set of moves to make together."""
    activities = {name: each for name, each in measurement.models.items() if name in space.models}
    queued = sum(each.queue_share for each in measurement.models.values())
    ranked = [
        _ModelMoves(
            space,
            space.models[name],
            plan[name],
            activity,
            batching_pays(name, history),
            queued_elsewhere=min(1.0, queued - activity.queue_share),
        )
        for name, activity in sorted(activities.items(), key=lambda item: -item[1].time_share)
    ]
    likely = [[Move(each.model.name, values) for values in each.likely()] for each in ranked]
    others = [[Move(each.model.name, values) for values in each.long_shots()] for each in ranked]
    # Of two models that are both busy, relieving either one alone gains little. A longer delay is
    # too often harmful to be taken along.
    together = [own[0] for own in likely if own and not own[0].values.get("queue_delay_us")]
    # The models take turns, so that one model's third move comes after another's best.
    in_turns = [
        [m] for lists in (likely, others) for turn in zip_longest(*lists) for m in turn if m
    ]
    return [together] * (len(together) > 1) + in_turns


@dataclass(frozen=True)
class _ModelMoves:
    """The moves of one model, from its knobs and what it did with them."""

    space: SearchSpace
    model: TunableModel
    knobs: Knobs
    activity: ModelActivity
    batching_pays: bool | None
    queued_elsewhere: float  # This share of the clients waits in the queues of other models.

    def likely(self) -> Iterator[KnobValues]:
        if self._may_drop_delay() and self.activity.busy_share < _SATURATED:
            yield {"queue_delay_us": 0}
        if self._is_batcher_useless() and self.knobs.instances > 1:
            yield self._without_batcher()
        if not self._is_busy():
            return
        # Batches cost no memory, so they come first, unless the instances only wait for others.
        if self.batching_pays is not False and self.activity.callee_share < _MOSTLY:
            yield from islice(self._larger_batches(), 1)
        # More instances would make batches that are not full emptier yet.
        if not (self.batching_pays and self._has_room()):
            yield from islice(self._more_instances(), 1)
        yield from self._threads()
        yield from islice(self._longer_delays(), 1)
        yield from self._overlapping_batches()

    def long_shots(self) -> Iterator[KnobValues]:
        """Yield the remaining moves. They may repeat the likely ones."""
        knobs = self.knobs
        if self._may_drop_delay():
            yield {"queue_delay_us": 0}
        if not self._is_busy():
            if self._holds_requests() and knobs.instances > 1:  # One may take all the requests.
                yield from self._smaller_batches()
            return
        if knobs.instances > self.space.cores and self.activity.cpu_share >= _SATURATED:
            yield {"instances": self.space.cores}
        # A pool of threads suffers when the gateway or other models take some of its cores, and
        # that can hide what larger batches would gain.
        share = self.space.cores // knobs.instances
        if self.model.thread_parameter and knobs.threads != 1 and share > 1:
            yield {"threads": share // 2} | next(self._larger_batches(), {})
        yield from self._longer_delays()
        yield from self._more_instances()
        if self.batching_pays is not False:
            yield from self._larger_batches()
        yield from self._smaller_batches()
        if knobs.instances > 1 and knobs.dynamic_batching:
            # Instances that share one device do better as fewer, with fuller batches.
            larger = next(self._larger_batches(), {})
            yield from ({"instances": count} | larger for count in (knobs.instances // 2, 1))

    def _holds_requests(self) -> bool:
        return self.activity.time_share >= _NOTABLE_TIME_SHARE

    def _is_busy(self) -> bool:
        # A decoupled model works after `execute` returns, and sequences queue for idle instances.
        hides_its_work = self.model.is_decoupled or self.model.has_sequences
        is_limiting = self.activity.busy_share >= _BUSY or self.activity.queue_share >= _BACKED_UP
        return is_limiting or (hides_its_work and self._holds_requests())

    def _may_drop_delay(self) -> bool:
        """Whether the config's own delay is long enough to matter. The search's own ones help."""
        delay_us = self.knobs.queue_delay_us
        matters = self._holds_requests() and delay_us * 1000 > self.activity.execution_ns / 20
        return matters and delay_us == self.model.knobs.queue_delay_us

    @property
    def _load_rows(self) -> float:
        """The most rows that the load can have at this model at once."""
        activity = self.activity
        return self.space.concurrency * activity.call_rows * max(1, activity.calls_per_request)

    @property
    def _reachable_rows(self) -> float:
        """The most rows that waiting can gather. A caller's instances let only so many through."""
        return max(self.activity.batch_rows, self._load_rows * (1 - self.queued_elsewhere))

    def _has_room(self) -> bool:
        """Whether the model gathers batches, but far smaller ones than it could."""
        room_rows = min(self.knobs.max_batch_size, self._reachable_rows)
        return self.knobs.dynamic_batching and self.activity.batch_rows < 0.8 * room_rows

    def _is_batcher_useless(self) -> bool:
        can_go = self.knobs.dynamic_batching and not self.model.needs_batcher
        return can_go and self.batching_pays is False

    def _without_batcher(self) -> KnobValues:
        return {"dynamic_batching": False, "max_batch_size": self.model.knobs.max_batch_size}

    def _without_long_delay(self) -> KnobValues:
        """A long delay costs nothing while batches fill, which a move may put an end to."""
        is_long = self.knobs.queue_delay_us * 1000 > self.activity.execution_ns / 4
        is_own = self.knobs.queue_delay_us == self.model.knobs.queue_delay_us
        return {"queue_delay_us": 0} if is_long and is_own else {}

    def _larger_batches(self) -> Iterator[KnobValues]:
        knobs, activity, present = self.knobs, self.activity, self.knobs.max_batch_size
        if not present:
            return
        largest = min(_power_of_two(self._load_rows), present * _MAX_BATCH_GROWTH)
        sizes = [size for size in (largest, largest // 4) if size > present]
        is_full = activity.batch_rows + activity.call_rows > 0.75 * present
        if not (knobs.dynamic_batching or self.model.has_sequences):
            for size in (*sizes[:1], present):
                if size >= 2 * activity.call_rows:
                    yield {"dynamic_batching": True, "max_batch_size": size}
            return
        if is_full or self.model.has_sequences:  # Each row is a slot for a sequence.
            rest = {"preferred_batch_size": ()} | self._without_long_delay()
            yield from ({"max_batch_size": size} | rest for size in sizes)
        if 0 < max(knobs.preferred_batch_size, default=0) < present:
            yield {"preferred_batch_size": ()} | self._without_long_delay()

    def _more_instances(self) -> Iterator[KnobValues]:
        space, present, cpu_share = self.space, self.knobs.instances, self.activity.cpu_share
        # Instances that compute gain nothing once they have all the cores.
        fit = round(space.cores / cpu_share) if cpu_share else space.max_instances
        most = min(space.max_instances, math.ceil(self._load_rows), fit)
        for count in dict.fromkeys((most, min(most, 2 * present))):
            values = {"instances": count} | self._without_long_delay()
            if self.model.thread_parameter and cpu_share >= _MOSTLY:
                values["threads"] = self._threads_for(count)
            if self._is_batcher_useless():
                values |= self._without_batcher()
            if count > present:
                yield values

    def _threads(self) -> Iterator[KnobValues]:
        """Share the cores out between the instances: as they are, or as one or a few of them."""
        knobs, cores = self.knobs, self.space.cores
        if not self.model.thread_parameter:
            return
        for count in dict.fromkeys((knobs.instances, 1, math.isqrt(cores))):
            threads = self._threads_for(count)
            is_new = (count, threads) != (knobs.instances, knobs.threads)
            if is_new and count <= max(knobs.instances, self.space.max_instances):
                yield {"instances": count, "threads": threads}

    def _threads_for(self, instances: int) -> int:
        """Return an instance's share of the cores. That is the default, if the config has none."""
        return max(1, self.space.cores // instances) if self.model.knobs.threads else 0

    def _longer_delays(self) -> Iterator[KnobValues]:
        """Wait for fuller batches, but never longer than a batch takes to run."""
        if self._has_room() and self.batching_pays is not False:
            # A batch that can never fill would always wait out the whole delay.
            rows = _power_of_two(self._reachable_rows)
            is_too_large, fitted = rows < self.knobs.max_batch_size, self._batches_of(rows)
            for share in (0.5, 1.0):
                delays = [
                    us for us in _DELAYS_US if us * 1000 <= share * self.activity.execution_ns
                ]
                if delays and delays[-1] > self.knobs.queue_delay_us:
                    yield {"queue_delay_us": delays[-1]} | (fitted if is_too_large else {})

    def _overlapping_batches(self) -> Iterator[KnobValues]:
        """Split a batch that holds the whole load, so that two instances can overlap."""
        rows, count = self.activity.batch_rows, max(2, self.knobs.instances)
        holds_all = rows >= 0.75 * self._reachable_rows > self.activity.call_rows
        if self.knobs.dynamic_batching and holds_all and count <= self.space.max_instances:
            yield {"instances": count} | self._batches_of(_power_of_two(rows) // 2)

    def _smaller_batches(self) -> Iterator[KnobValues]:
        """A model that loops over its batch, or pads it, may do better with the work spread out."""
        rows, call_rows = self.activity.batch_rows, self.activity.call_rows
        if self.knobs.dynamic_batching and rows >= 1.5 * call_rows:
            if not (self.model.needs_batcher or self.batching_pays):
                yield self._without_batcher()
            if (half := _power_of_two(rows) // 2) >= 2 * call_rows:
                yield self._batches_of(half)

    def _batches_of(self, rows: int) -> KnobValues:
        allowed = max(rows, self.model.knobs.max_batch_size)
        return {"max_batch_size": allowed, "preferred_batch_size": (rows,) * (rows < allowed)}


def _power_of_two(about: float) -> int:
    """Round up, unless the number is only just above a power of two."""
    return 1 << max(0, math.ceil(math.log2(max(1.0, about)) - 0.2))
