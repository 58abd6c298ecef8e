import pytest

from harness.collector import Collector


@pytest.fixture
def collector():
    with Collector() as collector:
        yield collector
