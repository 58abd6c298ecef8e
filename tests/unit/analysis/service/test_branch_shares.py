"""What `why --model` says when an ensemble's requests move from one branch to another."""

import random

import pytest

from harness.simulated_service import SimulatedHistory, Stage, arrivals, simulate


def causes(shares, large_secs=0.06, small_secs=0.002, fails=lambda request: False):
    """Diagnose an ensemble that sends each share in turn to `large`, for 100 s each."""
    rng = random.Random(0)
    requests = arrivals(rng, 0, 100 * len(shares), 5)
    hard = {r.at for r in requests if rng.random() < shares[int(r.at // 100)]}
    stages = (
        Stage("router", lambda *_: 0.002),
        Stage("large", lambda *_: large_secs, 4, runs=lambda r: r.at in hard, fails=fails),
        Stage("small", lambda *_: small_secs, 4, runs=lambda r: r.at not in hard),
    )
    records = simulate(rng, requests, *stages, model="score")
    return SimulatedHistory(records, period_secs=10).diagnose("score")["causes"]


@pytest.mark.parametrize(("was", "now"), [(0, 1), (0.05, 0.8), (0.05, 0.3)])
def test_a_costly_branch_that_more_requests_take_is_named(was, now):
    (cause,) = causes([was, now])

    assert (cause["kind"], cause["model"]) == ("fanout", "large")
    assert cause["message"].startswith("`score` runs its step `large` for ")
    expected = {"caller": "score", "before_calls": was, "after_calls": now}
    assert cause["context"] == pytest.approx(expected, abs=0.06)


@pytest.mark.parametrize("shares", [[0.8, 0.05], [0.05, 0.8, 0.05], [0.3, 0.35]])
def test_a_share_that_fell_or_came_back_or_barely_moved_is_no_cause(shares):
    assert causes(shares) == []


def test_a_move_between_branches_of_equal_cost_is_no_cause():
    assert causes([0.05, 0.8], small_secs=0.06) == []


@pytest.mark.parametrize("share", [0.2, 0.4])
def test_a_branch_that_has_stopped_failing_has_not_become_busier(share):
    assert causes([share, share], fails=lambda r: r.at < 100 and r.at % 1 < 0.8) == []
