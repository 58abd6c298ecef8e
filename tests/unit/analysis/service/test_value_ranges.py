"""A range that jumps at a deploy is evidence. One that drifts, or varies as ever, is not."""

from types import SimpleNamespace

import numpy as np
import pytest

from clearspan.analysis.service.value_ranges import ValueHistory, is_jump
from clearspan.tracing.ranges import BuildRange, merge_ranges
from clearspan_engines.protocol.values import ValueRange
from clearspan_engines.worker.value_measures import measure, value_range


def stored(at, high, *, model="m", side="output", version="1", digest="a", calls=10):
    values = ValueRange(side, "T", calls, 0, high, high / 2, high / 100, 0)
    return BuildRange(model, version, digest, at, at + 1, values)


def deploy(at, *, model="m", version="1", digest="b", changed="code"):
    return {"model": model, "version": version, "hash": digest, "time_ns": at, "changed": [changed]}


def history(ranges, parents=None):
    counts = SimpleNamespace(ranges=ranges, parents=parents or {})
    return ValueHistory([SimpleNamespace(counts=counts)])


def jumps(ranges, *deploys, parents=None):
    found = history(ranges, parents).jumps(deploys)
    return [
        (j["deploy"]["time_ns"], round(j["before"]["high"]), round(j["after"]["high"]))
        for j in found
    ]


def test_a_bad_deploy_and_its_rollback_are_both_shown():
    ranges = [stored(0, 1), stored(20, 255, digest="b"), stored(40, 1)]

    assert jumps(ranges, deploy(10), deploy(30, digest="a")) == [(10, 1, 255), (30, 255, 1)]


def test_drift_before_a_harmless_deploy_is_not_blamed_on_it():
    drift = [stored(2 * n, 1.1**n) for n in range(60)]

    assert jumps([*drift, stored(210, 1.1**60, digest="b")], deploy(200)) == []


def test_new_code_is_compared_with_its_own_version_and_not_with_one_beside_it():
    ranges = [stored(0, 1), stored(5, 255, version="2", digest="z"), stored(20, 1, digest="b")]

    assert jumps(ranges, deploy(10)) == []


def test_an_ensembles_deploy_shows_in_its_steps_inputs_unless_another_came_between():
    ranges = [stored(0, 1, side="input"), stored(20, 255, side="input")]
    rewired, parents = deploy(10, model="pipeline", changed="config"), {"m": "pipeline"}

    assert jumps(ranges, rewired, parents=parents) == [(10, 1, 255)]
    assert jumps(ranges, rewired, deploy(15, model="earlier_step"), parents=parents) == []
    assert jumps(ranges, rewired) == []


def test_merging_weighs_ranges_by_their_calls_and_keeps_builds_apart():
    old, new = merge_ranges([stored(0, 1, calls=30), stored(5, 5), stored(9, 7, digest="b")])

    assert (old.first_ns, old.last_ns, old.values.calls, old.values.high) == (0, 6, 40, 2)
    assert [each["high"] for each in history([old, new]).latest({"m"}, 0)] == [7]


TRAFFIC = {
    "pixels": lambda rng: rng.random(256),
    "embeddings": lambda rng: rng.normal(size=256),
    "speech of any loudness": lambda rng: rng.normal(size=256) * rng.lognormal(),
    "heavy tails": lambda rng: rng.standard_t(2, size=256),
    "probabilities": lambda rng: rng.dirichlet(np.full(32, 0.1)),
}


def sampled(rng, kind, change=lambda array: array):
    return value_range(
        "output", "T", [measure(change(TRAFFIC[kind](rng)), "FP64") for _ in range(10)]
    )


@pytest.mark.parametrize("kind", TRAFFIC)
def test_the_same_traffic_never_jumps_and_a_lost_scale_always_does(kind):
    rng = np.random.default_rng(0)
    for _ in range(50):
        before = sampled(rng, kind)
        assert not is_jump(before, sampled(rng, kind))
        assert is_jump(before, sampled(rng, kind, lambda array: 255 * array))


@pytest.mark.parametrize(
    "change",
    [lambda x: 2 * x - 1, lambda x: 0 * x, lambda x: np.where(x > 0.9, np.inf, x)],
    ids=["centred", "zeroed", "overflowing"],
)
def test_smaller_changes_show_in_steady_traffic(change):
    rng = np.random.default_rng(0)

    assert is_jump(sampled(rng, "pixels"), sampled(rng, "pixels", change))
