"""A stream that keeps doubling is flagged once, and is ended at the limit."""

import pytest

from clearspan_engines.worker.responder import SendRefused
from harness.fake_worker import FakeWorker


def test_each_stream_has_a_history_of_its_own():
    worker = FakeWorker(max_runaway_bytes=1000)
    doubling, steady = worker.execute(1, 2)

    with pytest.raises(SendRefused):
        for power in range(10):
            worker.send(steady, 500)
            worker.send(doubling, 2**power)

    (warning,) = [warning for each in worker.responses() for warning in each.warnings or ()]
    assert warning.code == "runaway_growth"
    assert warning.context["sizes_bytes"] == [4, 8, 16, 32, 64, 128]
    assert worker.errors() == {1: "response_too_large"}
