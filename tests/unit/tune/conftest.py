"""A pipeline whose rate is a formula, with a clock that only its trials move."""

import random
from dataclasses import dataclass, field

import pytest

from clearspan.tune.knobs import Knobs, TunableModel
from clearspan.tune.moves import SearchSpace
from clearspan.tune.rig import Measurement, ModelActivity, OutOfTimeError, PlanRefusedError
from clearspan.tune.search import PlanSearch, TuneLimits

CLIENTS, CORES, INSTANCE_BYTES = 32, 4, 100


@dataclass
class Stage:
    """A batch takes `fixed_ms` plus `row_ms` for each row. So many instances can run at once."""

    fixed_ms: float
    row_ms: float
    knobs: Knobs = field(default_factory=lambda: Knobs(max_batch_size=8))
    parallel: int = 99
    computes: bool = False

    def rows(self, knobs):
        limit = max(knobs.preferred_batch_size, default=knobs.max_batch_size)
        return min(limit, CLIENTS / knobs.instances) if knobs.dynamic_batching else 1

    def execution_ms(self, knobs):
        sharing = max(1, knobs.instances / (CORES if self.computes else self.parallel))
        return (self.fixed_ms + self.row_ms * self.rows(knobs)) * sharing

    def cycle_ms(self, knobs):
        is_full = self.rows(knobs) == knobs.max_batch_size
        return self.execution_ms(knobs) + (0 if is_full else knobs.queue_delay_us / 1000)

    def capacity(self, knobs):
        return 1000 * knobs.instances * self.rows(knobs) / self.cycle_ms(knobs)


class FormulaRig:
    """`refuses`, `fails` and `is_wrong` each say of a plan whether it misbehaves in that way."""

    def __init__(self, noise=0.0, seed=0, **stages):
        self.stages, self.noise, self.random = stages, noise, random.Random(seed)
        self.refuses = self.fails = self.is_wrong = lambda plan: False
        self.time, self.deadline, self.measured, self.checked = 0.0, float("inf"), [], []
        models = {name: TunableModel(name, stage.knobs) for name, stage in stages.items()}
        self.space = SearchSpace(models, CLIENTS, CORES, max_instances=8)
        self.original = self.space.original

    def rate(self, plan):
        return min(stage.capacity(plan[name]) for name, stage in self.stages.items())

    def now(self):
        return self.time

    def measure(self, plan, concurrency):
        self.time += 2
        self.measured.append(plan)
        if self.time > self.deadline:
            raise OutOfTimeError
        if self.refuses(plan):
            raise PlanRefusedError("it does not load")
        rate, models = self.rate(plan), {}
        slowest = min(self.stages, key=lambda name: self.stages[name].capacity(plan[name]))
        for name, stage in self.stages.items():
            knobs = plan[name]
            working = stage.execution_ms(knobs) / stage.cycle_ms(knobs)
            models[name] = ModelActivity(
                time_share=0.9 if name == slowest else 0.05,
                busy_share=working * rate / stage.capacity(knobs),
                cpu_share=float(stage.computes),
                execution_ns=stage.execution_ms(knobs) * 1e6,
                batch_rows=stage.rows(knobs),
            )
        latency_ns = concurrency / rate * 1e9
        return Measurement(
            rate * self.random.lognormvariate(0, self.noise),
            latency_ns,
            latency_ns,
            *((0.5, "boom") if self.fails(plan) else (0.0, "")),
            INSTANCE_BYTES * sum(plan[name].instances for name in self.stages),
            models,
        )

    def check_answers(self, plan, concurrency):
        self.checked.append(plan)
        return "`Y` differs" if self.is_wrong(plan) else ""

    def search(self, deadline=float("inf"), **limits):
        baseline = self.measure(self.original, CLIENTS)
        search = PlanSearch(self, self.space, TuneLimits(**limits), baseline)
        search.run(lambda: deadline)
        return search


@pytest.fixture
def rig_of():
    return FormulaRig


@pytest.fixture
def stage():
    return Stage
