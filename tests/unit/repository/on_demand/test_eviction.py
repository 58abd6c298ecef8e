"""Which models go, for idleness and to make room."""

from hypothesis import given, settings
from hypothesis import strategies as st

from clearspan.repository.on_demand.eviction import (
    Resident,
    bytes_in_use,
    idle_models,
    models_to_evict,
    total_bytes,
)


def test_the_least_recently_used_go_until_the_rest_fit():
    models = [Resident("new", 3, 10), Resident("old", 1, 10), Resident("middle", 2, 10)]

    assert models_to_evict(models, 30) == []
    assert models_to_evict(models, 29) == ["old"]
    assert models_to_evict(models, 10) == ["old", "middle"]


def test_a_step_goes_only_after_every_ensemble_over_it():
    models = [
        Resident("step", 1, 10),
        Resident("inner", 2, steps=("step",)),
        Resident("outer", 5, steps=("inner",)),
    ]

    assert idle_models(models, 5) == []
    assert idle_models(models, 6) == ["outer", "inner", "step"]


def test_a_step_that_is_called_directly_outlives_its_ensemble():
    models = [Resident("step", 9, 10), Resident("ensemble", 2, steps=("step",))]

    assert idle_models(models, 5) == ["ensemble"]


@st.composite
def residents(draw):
    models = []
    for index in range(draw(st.integers(1, 8))):
        steps = draw(st.sets(st.sampled_from([m.name for m in models]))) if models else ()
        size = 0 if steps else draw(st.integers(0, 100))
        is_in_use = draw(st.integers(0, 3)) == 0
        models.append(Resident(str(index), draw(st.integers(0, 20)), size, is_in_use, tuple(steps)))
    return draw(st.permutations(models))


@settings(derandomize=True, max_examples=200, deadline=None)
@given(residents(), st.integers(0, 400))
def test_eviction_reaches_the_limit_if_it_can_and_takes_nothing_that_is_needed(models, limit):
    names = models_to_evict(models, limit)

    staying = [model for model in models if model.name not in names]
    assert not any(model.is_in_use for model in models if model.name in names)
    assert not any(step in names for model in staying for step in model.steps)
    assert total_bytes(staying) <= max(limit, bytes_in_use(models))
    if names:  # The last eviction was still needed.
        assert total_bytes(model for model in models if model.name not in names[:-1]) > limit
