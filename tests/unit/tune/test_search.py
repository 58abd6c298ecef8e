import itertools
import random

import pytest

from clearspan.tune.knobs import KnobEdit, Knobs


def best_rate(rig):
    """In the formula, each stage can be tuned by itself."""
    rates = []
    for stage in rig.stages.values():
        sizes = [size for size in (1, 2, 4, 8, 16, 32) if stage.knobs.max_batch_size or size == 1]
        grid = itertools.product((1, 2, 4, 8), sizes)
        rates.append(max(stage.capacity(Knobs(count, size > 1, size)) for count, size in grid))
    return min(rates)


def random_stage(stage, rng):
    size = rng.choice([0, 1, 2, 8, 64])
    batches = bool(size) and rng.random() < 0.5
    delay_us = rng.choice([0, 50_000]) if batches else 0
    knobs = Knobs(rng.choice([1, 1, 2, 4]), batches, size, queue_delay_us=delay_us)
    fixed_ms, row_ms = rng.choice([0, 2, 10, 30]), rng.choice([0.1, 1, 5])
    return stage(fixed_ms, row_ms, knobs, rng.choice([1, 2, 99]), rng.random() < 0.3)


def test_random_pipelines_come_close_to_the_best_of_a_grid(rig_of, stage):
    shares = []
    for seed in range(200):
        rng = random.Random(seed)
        rig = rig_of(**{name: random_stage(stage, rng) for name in "abc"[: rng.randint(1, 3)]})
        best = rig.search().best
        shares.append(rig.rate(best) / best_rate(rig))
        for plan, (name, present) in itertools.product(rig.measured, rig.original.entries):
            assert plan[name].max_batch_size >= present.max_batch_size
            assert bool(plan[name].max_batch_size) == bool(present.max_batch_size)
        assert best == rig.original or best in rig.checked

    assert min(shares) >= 0.9


def test_two_equal_bottlenecks_are_both_relieved(rig_of, stage):
    rig = rig_of(a=stage(10, 0.1, parallel=1), b=stage(0, 10, Knobs()))

    best = rig.search().best

    assert (best["a"].dynamic_batching, best["a"].instances) == (True, 1)
    assert best["b"] == Knobs(instances=8)


def test_a_model_with_capacity_to_spare_is_left_alone(rig_of, stage):
    rig = rig_of(slow=stage(0, 10), fast=stage(0.1, 0.1))

    best = rig.search().best

    assert list(best.edits_from(rig.original)) == [KnobEdit("slow", "instances")]


def test_instances_that_add_nothing_are_taken_back(rig_of, stage):
    assert rig_of(a=stage(0, 10, parallel=2)).search().best["a"].instances == 2


def test_a_model_that_computes_gets_no_more_instances_than_cores(rig_of, stage):
    rig = rig_of(a=stage(0, 10, computes=True))

    assert rig.search().best["a"].instances == rig.space.cores
    assert max(plan["a"].instances for plan in rig.measured) == rig.space.cores


def test_a_delay_that_only_wastes_time_is_removed(rig_of, stage):
    rig = rig_of(a=stage(1, 0.01, Knobs(1, True, 64, queue_delay_us=100_000), parallel=1))

    assert rig.search().best["a"] == Knobs(1, True, 64)


def test_a_well_configured_pipeline_is_left_alone(rig_of, stage):
    rig = rig_of(a=stage(10, 0.1, Knobs(1, True, 32), parallel=1))

    search = rig.search()

    assert (search.best, search.is_complete) == (rig.original, True)


@pytest.mark.parametrize("fault", ["is_wrong", "fails", "refuses"])
def test_a_model_that_cannot_batch_gets_instances_instead(rig_of, stage, fault):
    rig = rig_of(a=stage(10, 0.1))
    setattr(rig, fault, lambda plan: plan["a"].dynamic_batching)

    search = rig.search()

    assert search.best["a"] == Knobs(instances=8, max_batch_size=8)
    assert (KnobEdit("a", "dynamic_batching") in search.banned) == (fault == "is_wrong")


def test_a_model_that_is_wrong_with_several_instances_gets_batches_instead(rig_of, stage):
    rig = rig_of(a=stage(10, 5))
    rig.is_wrong = lambda plan: plan["a"].instances > 1

    search = rig.search()

    assert (search.best["a"].instances, search.best["a"].dynamic_batching) == (1, True)
    assert search.banned == {KnobEdit("a", "instances"): "`Y` differs"}


def test_a_model_that_fails_on_large_batches_gets_small_ones(rig_of, stage):
    rig = rig_of(a=stage(10, 0.1, parallel=1))
    rig.fails = lambda plan: plan["a"].max_batch_size > 8

    assert rig.search().best["a"] == Knobs(1, True, 8)


def test_an_earlier_batcher_is_blamed_once_a_later_change_lets_it_go_wrong(rig_of, stage):
    rig = rig_of(a=stage(20, 0.1), b=stage(0, 4, Knobs()))
    rig.is_wrong = lambda plan: plan["a"].dynamic_batching and plan["b"].instances > 1

    search = rig.search()

    assert list(search.banned) == [KnobEdit("a", "dynamic_batching")]
    assert search.best["a"] == Knobs(8, max_batch_size=8)
    assert search.best["b"].instances > 1


def test_the_memory_limit_bounds_the_instances(rig_of, stage):
    rig = rig_of(a=stage(0, 10, Knobs()))

    assert rig.search(memory_bytes=450).best["a"].instances == 4


def test_a_p99_limit_that_is_broken_at_first_does_not_stop_the_climb(rig_of, stage):
    rig = rig_of(a=stage(10, 0.1, parallel=1), b=stage(0, 3, Knobs()))

    search = rig.search(p99_ns=20_000_000)

    assert search.measurement_of(search.best).p99_ns <= 20_000_000


@pytest.mark.parametrize("deadline", range(4, 16, 3))
def test_no_trial_begins_that_would_end_after_the_deadline(rig_of, stage, deadline):
    rig = rig_of(a=stage(10, 0.1), b=stage(5, 3), c=stage(0, 9))

    search = rig.search(deadline)

    assert rig.time <= deadline + 2  # A doubtful gain is measured once more.
    assert rig.rate(search.best) >= rig.rate(rig.original)
    assert not search.is_complete


def test_a_measurement_that_is_cut_short_keeps_what_was_found(rig_of, stage):
    rig = rig_of(a=stage(10, 0.1))
    rig.deadline = 5

    search = rig.search()

    assert search.best["a"].dynamic_batching
    assert not search.is_complete
