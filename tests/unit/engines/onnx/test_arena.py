"""Memory that steps up with the largest input is told from a leak, and from a model settling in."""

import pytest

from clearspan_engines.onnx.arena import ArenaWatch
from clearspan_engines.protocol.frames import Options
from clearspan_engines.protocol.tensors import Tensor
from clearspan_engines.worker.detectors.memory_growth import MemoryGrowthDetector
from clearspan_engines.worker.state import WorkerCall
from harness.fake_worker import FakeWorker


@pytest.fixture
def codes_after(monkeypatch):
    """Run requests, each given as its shape and the MiB in use after it, under both detectors."""

    def run(requests):
        worker, memory = FakeWorker(), [0]
        watch = ArenaWatch(worker.state, worker.reporter, lambda: memory[0] << 20)
        leaks = MemoryGrowthDetector(worker.state, worker.reporter, worker.stacks)
        monkeypatch.setattr(leaks._memory, "size_bytes", lambda: memory[0] << 20)
        for shape, mib in requests:
            tensor = Tensor("x", "FP32", shape, b"")
            calls = [WorkerCall(1, None, [tensor], (), Options(), rows=shape[0])]
            is_largest = watch.begin_if_largest(calls)
            memory[0] = mib
            if is_largest:
                watch.end(calls)
            leaks.after_batch(1)
        return [finding.code for finding in worker.reported()]

    return run


def test_a_steady_climb_with_the_input_is_no_leak_and_is_reported_at_each_doubling(codes_after):
    assert codes_after(((1, 10 + n), 100 + 8 * n) for n in range(100)) == ["arena_growth"] * 3


def test_one_huge_input_is_enough(codes_after):
    assert codes_after([((1, 10), 100), ((1, 9000), 700), ((1, 10), 700)]) == ["arena_growth"]


def test_a_leak_is_still_a_leak_when_sizes_vary(codes_after):
    assert codes_after(((1, 10 + n % 5), 100 + 2 * n) for n in range(100)) == ["memory_growth"]


@pytest.mark.parametrize(
    "requests",
    [
        pytest.param([((1, 10), 900), ((1, 20), 910)], id="the first run takes much"),
        pytest.param([((1, 10), 100), ((1, 9000), 200)], id="a small step"),
        pytest.param([((1, 10), 4000), ((1, 9000), 4400)], id="small beside the weights"),
        pytest.param([((1, 10), 100), ((32, 10), 700)], id="batches fill up"),
        pytest.param([((1, 10), 100), ((1, 10), 700), ((1, 11), 700)], id="another cause"),
    ],
)
def test_ordinary_growth_is_quiet(codes_after, requests):
    assert codes_after(requests) == []
