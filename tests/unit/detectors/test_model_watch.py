"""What a local model does around each detector of its batches and queue."""

import pytest

from clearspan.detectors.base import ModelDetector
from clearspan.models import local


def broken(*_):
    raise KeyError("oops")


class Counting(ModelDetector):
    """Wants to see two batches."""

    wants_batches = True
    seen = 0

    def observe(self, calls, left_out):
        type(self).seen += 1
        self.wants_batches = self.seen < 2

    def check(self, now_ns):
        return None


@pytest.mark.parametrize("method", ["applies_to", "__init__", "observe", "check"])
def test_a_bug_is_reported_once_and_spoils_neither_an_answer_nor_another_detector(
    gateway, monkeypatch, method
):
    faulty, sound = type("Faulty", (Counting,), {method: broken}), type("Sound", (Counting,), {})
    monkeypatch.setattr(local, "MODEL_DETECTORS", [faulty, sound])
    (worker,) = gateway.load("m")

    for _ in range(4):
        caller = gateway.send("m", 4)
        worker.finish(secs=1)
        assert caller.results == [40]

    assert len(gateway.take_bugs()) == 1
    assert sound.seen == 2
