import pytest

from harness.fake_worker import FakeClock, FakeWorker


@pytest.fixture
def clock(monkeypatch):
    return FakeClock(monkeypatch)


@pytest.fixture
def worker(clock):
    """A decoupled model's worker, which stalls after 5 s."""
    return FakeWorker(stall_secs=5)
