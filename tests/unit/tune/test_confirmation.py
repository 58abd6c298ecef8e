import pytest

from clearspan.tune.confirmation import confirm
from clearspan.tune.knobs import Knobs


def confirmed(rig, instances):
    return confirm(rig, rig.original, rig.original.changed("a", instances=instances), 32)


@pytest.mark.parametrize("noise", [0.02, 0.05, 0.1])
def test_a_change_that_does_nothing_is_rarely_confirmed(rig_of, stage, noise):
    rigs = (rig_of(noise, seed, a=stage(0, 10, parallel=1)) for seed in range(300))

    assert sum(confirmed(rig, 2).is_faster for rig in rigs) <= 3


def test_a_real_gain_is_confirmed_through_noise(rig_of, stage):
    rigs = (rig_of(0.1, seed, a=stage(0, 10, Knobs(2))) for seed in range(100))

    assert sum(confirmed(rig, 3).is_faster for rig in rigs) >= 85


def test_a_gain_of_a_few_percent_is_not_worth_a_change(rig_of, stage):
    assert not confirmed(rig_of(a=stage(0, 10, Knobs(16))), 17).is_faster


def test_a_clear_gain_takes_two_pairs_and_two_switches(rig_of, stage):
    rig = rig_of(a=stage(0, 10))

    assert confirmed(rig, 4).speedup == pytest.approx(4)
    assert [plan["a"].instances for plan in rig.measured] == [4, 1, 1, 4]


@pytest.mark.parametrize(("deadline", "instances", "is_faster"), [(3, 8, 0), (5, 5, 0), (5, 8, 1)])
def test_with_no_time_left_only_an_obvious_gain_stands(
    rig_of, stage, deadline, instances, is_faster
):
    rig = rig_of(a=stage(0, 10, Knobs(4)))
    rig.deadline = deadline

    assert confirmed(rig, instances).is_faster == is_faster
