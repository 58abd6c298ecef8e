"""Climbs from the present configs to faster ones, and then takes back what was not needed.

Each round measures the proposals of `moves.py` in order, and takes the first that is faster. It
also takes one that only passes the queue on to another model, since the next round relieves that.
No plan is taken before its answers under load have been checked. When they are wrong, the edit to
blame is found and banned, and the search goes on without it.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from .. import wording
from .knobs import KnobEdit, KnobPlan
from .moves import Move, SearchSpace, batching_pays, propose
from .rig import Measurement, OutOfTimeError, PlanRefusedError, Rig

_STEP_GAIN = 1.06  # A step must gain this much, and an edit must be worth this much to stay.
_DOUBTFUL_GAIN = 1.2  # A gain below this may be noise, so it is measured twice.
_SIDEWAYS_RATE = 0.9
_SHIFTED_TIME_SHARE = 0.25
_MAX_MISSES = 2  # A move that has gained nothing this often is not tried again.
_PRUNING_TIME_SHARE = 0.3


@dataclass(frozen=True)
class TuneLimits:
    """What a proposal may not exceed. None means no limit."""

    p99_ns: int | None = None
    memory_bytes: int | None = None

    def memory_problem(self, measurement: Measurement) -> str:
        if self.memory_bytes and measurement.memory_bytes > self.memory_bytes:
            return f"it takes {wording.size(measurement.memory_bytes)}, over --max-memory"
        return ""

    def latency_problem(self, measurement: Measurement) -> str:
        if self.p99_ns and measurement.p99_ns > self.p99_ns:
            return f"its p99 is {wording.duration(measurement.p99_ns)}, over --max-p99"
        return ""

    def problem(self, measurement: Measurement) -> str:
        return self.memory_problem(measurement) or self.latency_problem(measurement)


class PlanTrial(NamedTuple):
    """One plan that was tried. If it was rejected, `problem` says why."""

    plan: KnobPlan
    measurement: Measurement | None
    problem: str = ""


class PlanSearch:
    """One search at one concurrency. `best` is always a plan whose answers were found right."""

    def __init__(
        self,
        rig: Rig,
        space: SearchSpace,
        limits: TuneLimits,
        baseline: Measurement,
        on_trial: Callable[[KnobPlan], None] = lambda plan: None,
    ) -> None:
        self._rig, self._space, self._limits, self._on_trial = rig, space, limits, on_trial
        self._original = self.best = space.original
        self._baseline = baseline
        self.trials = {self.best: PlanTrial(self.best, baseline)}
        self.banned: dict[KnobEdit, str] = {}  # Each value says what went wrong with that edit.
        self.is_complete = True  # This becomes false when something is left untried for time.
        self._checked = {self.best}
        self._unsafe: set[KnobPlan] = set()
        self._taken = [self.best]
        self._proven: set[KnobEdit] = set()
        self._misses: Counter[str] = Counter()
        self._deadline = math.inf
        self._spent_secs: list[float] = []

    def run(self, deadline: Callable[[], float]) -> None:
        """Search until there is nothing left to try, or no time for a trial before `deadline`."""
        started = self._rig.now()
        with suppress(OutOfTimeError):
            while True:
                self._deadline = deadline()
                if self._has_unproven_edits():
                    self._deadline -= _PRUNING_TIME_SHARE * (self._deadline - started)
                if not self._step():
                    break
        self.best = self._fastest()
        self._deadline = deadline()
        with suppress(OutOfTimeError):
            self._prune()

    def measurement_of(self, plan: KnobPlan) -> Measurement:
        measurement = self.trials[plan].measurement
        assert measurement is not None
        return measurement

    def _step(self) -> bool:
        """Try the likeliest moves that are new, and return whether there were any."""
        start, present = self.best, self.measurement_of(self.best)
        proposals = propose(self._space, start, present, self._history())
        moves = min(filter(self._is_worth_trying, proposals), key=self._miss_count, default=None)
        if moves is None:
            return False
        plan = self._after(moves)
        measurement = self._try(plan, doubted_against=present)
        is_better = measurement is not None and measurement.rate >= present.rate * _STEP_GAIN
        if (is_better or self._shifts_queue(moves, measurement)) and self._answers_rightly(plan):
            if is_better and len(moves) == 1:
                self._proven.add(next(plan.edits_from(start)))
            self.best = plan
            self._taken.append(plan)
        else:
            self._misses[repr(moves)] += _MAX_MISSES if self.trials[plan].problem else 1
            if plan in self._unsafe:
                self._blame(plan)
        return True

    def _history(self) -> list[Measurement]:
        return [each.measurement for each in self.trials.values() if each.measurement]

    def _miss_count(self, moves: list[Move]) -> int:
        return self._misses[repr(moves)]

    def _is_worth_trying(self, moves: list[Move]) -> bool:
        plan = self._after(moves)
        is_spent = plan in self.trials or self._miss_count(moves) >= _MAX_MISSES
        return not (is_spent or self._is_banned(plan))

    def _shifts_queue(self, moves: list[Move], measurement: Measurement | None) -> bool:
        """Whether the changed models are relieved, and requests now wait for others instead."""
        present, changed = self.measurement_of(self.best), {move.model for move in moves}
        if measurement is None or measurement.rate < present.rate * _SIDEWAYS_RATE:
            return False
        # A useless batcher moves the queue too, by releasing its requests in bursts.
        batched = [move.model for move in moves if move.values.get("dynamic_batching")]
        if any(batching_pays(model, self._history()) is False for model in batched):
            return False
        before, after = (
            sum(model.time_share for name, model in each.models.items() if name not in changed)
            for each in (present, measurement)
        )
        return after >= before + _SHIFTED_TIME_SHARE

    def _after(self, moves: list[Move]) -> KnobPlan:
        plan = self.best
        for move in moves:
            plan = plan.changed(move.model, **move.values)
        return plan

    def _is_banned(self, plan: KnobPlan) -> bool:
        return any(edit in self.banned for edit in plan.edits_from(self._original))

    def _try(
        self, plan: KnobPlan, doubted_against: Measurement | None = None
    ) -> Measurement | None:
        """Measure a plan unless that was done, and return None if it is rejected."""
        if plan not in self.trials:
            typical_secs = sum(self._spent_secs) / max(1, len(self._spent_secs))
            started = self._rig.now()
            if started + typical_secs > self._deadline:
                self.is_complete = False
                raise OutOfTimeError
            self._on_trial(plan)
            try:
                self.trials[plan] = self._measure(plan, doubted_against)
            except PlanRefusedError as error:
                self.trials[plan] = PlanTrial(plan, None, str(error))
            except OutOfTimeError:
                self.is_complete = False
                raise
            self._spent_secs.append(self._rig.now() - started)
        trial = self.trials[plan]
        return None if trial.problem else trial.measurement

    def _measure(self, plan: KnobPlan, rival: Measurement | None) -> PlanTrial:
        measurement = self._rig.measure(plan, self._space.concurrency)
        if has_new_errors(measurement, self._baseline):
            self._unsafe.add(plan)
            return PlanTrial(plan, measurement, f"requests failed: {measurement.error}")
        if rival and _STEP_GAIN <= measurement.rate / rival.rate < _DOUBTFUL_GAIN:
            again = self._rig.measure(plan, self._space.concurrency)
            measurement = replace(measurement, rate=(measurement.rate + again.rate) / 2)
        # A plan may break a limit that `best` breaks too, as it can lead to one that keeps it.
        present, limits = self.measurement_of(self.best), self._limits
        problem = ""
        if not limits.memory_problem(present) or (
            measurement.memory_bytes > present.memory_bytes * _STEP_GAIN
        ):
            problem = limits.memory_problem(measurement)
        if not limits.latency_problem(present):
            problem = problem or limits.latency_problem(measurement)
        return PlanTrial(plan, measurement, problem)

    def _answers_rightly(self, plan: KnobPlan) -> bool:
        if plan not in self._checked:
            try:
                problem = self._rig.check_answers(plan, self._space.concurrency)
            except PlanRefusedError as error:
                self.trials[plan] = self.trials[plan]._replace(problem=str(error))
                return False
            self._checked.add(plan)
            if problem:
                self._unsafe.add(plan)
                self.trials[plan] = self.trials[plan]._replace(problem=problem)
        return not self.trials[plan].problem

    def _blame(self, plan: KnobPlan) -> None:
        """Ban the edit that makes a plan go wrong, and go back to the best plan without it.

        That may be an earlier edit. A batcher does no harm until another change lets batches form.
        """
        new = list(plan.edits_from(self.best))
        edits = sorted(plan.edits_from(self._original), key=lambda edit: edit not in new)
        batchers = [edit for edit in edits if edit.knob == "dynamic_batching"]
        for suspect in dict.fromkeys([*batchers, *(edit for edit in edits if edit in new)]):
            rest = plan.without(suspect, self._original)
            if not (self._try(rest) and self._answers_rightly(rest)):
                continue
            # A model that fails with large batches or many instances may still do with fewer.
            # One that gave a wrong answer without failing gets no second chance.
            if suspect in new and plan not in self._checked:
                return
            self.banned[suspect] = self.trials[plan].problem
            self._taken = [each for each in (*self._taken, rest) if not self._is_banned(each)]
            self.best = self._fastest()
            return

    def _fastest(self) -> KnobPlan:
        """Return the earliest plan taken that is about as fast as any, within the limits."""
        within = [p for p in self._taken if not self._limits.problem(self.measurement_of(p))]
        rates = {plan: self.measurement_of(plan).rate for plan in within or self._taken}
        return next(plan for plan, rate in rates.items() if rate * 1.02 >= max(rates.values()))

    def _has_unproven_edits(self) -> bool:
        return next(self._smaller_plans(), None) is not None

    def _prune(self) -> None:
        """Undo edits and halve instance counts, for as long as the rate holds."""
        floor = self.measurement_of(self.best).rate / _STEP_GAIN
        needed: set[KnobEdit] = set()
        while smaller := next((e for e in self._smaller_plans() if e[0] not in needed), None):
            edit, plan = smaller
            measurement = self._try(plan)
            if measurement and measurement.rate > floor and self._answers_rightly(plan):
                self.best = plan
                floor = max(floor, measurement.rate / _STEP_GAIN)
            else:
                needed.add(edit)

    def _smaller_plans(self) -> Iterator[tuple[KnobEdit, KnobPlan]]:
        """Yield ways to simplify `best`, the likeliest first, each with the edit it shrinks."""
        best, original = self.best, self._original
        activities = self.measurement_of(best).models
        edits = list(best.edits_from(original))
        is_alone = len(edits) == 1

        def priority(edit: KnobEdit) -> tuple[bool, float]:
            activity = activities.get(edit.model)
            return edit in self._proven, activity.busy_share if activity else 0.0

        for edit in sorted(edits, key=priority):
            count, first_count = best[edit.model].instances, original[edit.model].instances
            if edit.knob == "instances" and count // 2 > first_count:
                if edit not in self._proven and not is_alone:
                    yield edit._replace(knob="added_instances"), best.without(edit, original)
                yield edit, best.changed(edit.model, instances=count // 2)
            elif not is_alone:
                yield edit, best.without(edit, original)


def has_new_errors(measurement: Measurement, baseline: Measurement) -> bool:
    """Whether more requests fail than with the present configs, of which some may fail too."""
    return measurement.error_share > (baseline.error_share and 1.5 * baseline.error_share + 0.02)
