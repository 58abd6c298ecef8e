from collections import Counter

import pytest

from clearspan.tune.activity import ServerSample, model_activities
from clearspan.tune.load import steady_rate

MS = 10**6


@pytest.mark.parametrize("batches", [2, 3, 10])
def test_a_rate_does_not_depend_on_where_the_window_cuts_the_batches(batches):
    times = [5 + 0.25 * batch for batch in range(batches) for _ in range(32)]

    assert steady_rate(times, secs=0.25 * batches + 0.2) == pytest.approx(128)


def test_a_single_burst_is_counted_over_the_window():
    assert steady_rate([1.0, 1.0001, 1.0002], secs=2) == 1.5


def test_a_callers_wait_counts_for_its_callee():
    totals = {
        "caller": Counter(calls=10, rows=10, batches=10, call_ns=1000 * MS, busy_ns=1000 * MS),
        "callee": Counter(calls=20, rows=40, batches=5, call_ns=900 * MS, queue_ns=100 * MS),
        "idle": Counter(),
    }
    totals["callee"].update(busy_ns=800 * MS, cpu_ns=300 * MS, starved_ns=200 * MS)
    samples = ServerSample(7, {}), ServerSample(8, totals)
    workers = {"caller": 1, "callee": 2, "idle": 1}

    found = model_activities(*samples, "caller", 1, workers, {"caller": {"callee"}})

    caller, callee = found.values()
    assert (caller.callee_share, caller.time_share) == pytest.approx((0.9, 0.1))
    assert (callee.busy_share, callee.cpu_share, callee.queue_ns) == (0.4, 0.5, 5 * MS)
    assert (callee.batch_rows, callee.call_rows, callee.calls_per_request) == (8, 2, 2)
