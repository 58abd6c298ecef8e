"""When a worker that is silent on abandoned requests counts as hung."""

import pytest

from clearspan.workers.activity import Activity
from clearspan.workers.hangs import HangTimer, hang_limits

SECOND_NS = 10**9
LIMITS = hang_limits(10, 0, has_served=True)


def first_verdict(activity_at, sample_secs=1):
    """The verdict and its second, for a worker whose totals at each second are `activity_at`."""
    timer = HangTimer(LIMITS, 0, 0, activity_at(0))
    for second in range(sample_secs, 10_000, sample_secs):
        if verdict := timer.observe(activity_at(second), second * SECOND_NS):
            return verdict, second
    return None


@pytest.mark.parametrize(
    "activity_at",
    [lambda _: Activity(), lambda second: Activity(0.01 * second, 100 * second)],
    ids=["sleeps", "polls_and_logs"],
)
def test_a_worker_that_only_waits_gets_the_plain_limit(activity_at):
    assert first_verdict(activity_at) == ("waiting", 11)


@pytest.mark.parametrize(
    "activity_at",
    [
        lambda second: Activity(cpu_secs=second, is_runnable=True),
        lambda second: Activity(io_bytes=second << 20),
        lambda second: Activity(cpu_secs=0.01 * second, is_stopped=True),
        lambda _: Activity(is_runnable=True),
    ],
    ids=["computes", "reads", "is_throttled", "is_starved"],
)
def test_a_worker_that_works_or_would_gets_ten_times_as_long(activity_at):
    assert first_verdict(activity_at) == ("working", 101)


def test_work_starts_the_wait_afresh():
    assert first_verdict(lambda second: Activity(cpu_secs=min(second, 30))) == ("waiting", 41)


def test_time_in_which_the_gateway_was_stopped_too_hardly_counts():
    assert first_verdict(lambda _: Activity(), sample_secs=60) == ("waiting", 360)


def test_a_model_that_has_never_served_gets_longer_after_each_kill_up_to_a_bound():
    limits = [hang_limits(10, kills, has_served=False).waiting_secs for kills in (0, 1, 2, 99)]
    assert limits == [10, 20, 40, 640]
    assert hang_limits(10, 99, has_served=True).waiting_secs == 10
