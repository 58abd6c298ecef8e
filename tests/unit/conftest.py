import gc

import pytest

from harness.fake_loop import FakeLoop
from harness.memory_gateway import MemoryGateway


@pytest.fixture
def gateway(monkeypatch):
    """The gateway's core in memory. A bug that it reports fails the test."""
    with FakeLoop() as loop:
        gateway = MemoryGateway(loop, monkeypatch)
        yield gateway
        gateway.close()
    assert gateway.take_bugs() == []


@pytest.fixture
def no_collector():
    """Turns the garbage collector off, so that any reference cycle keeps its objects alive."""
    gc.disable()
    yield
    gc.enable()
