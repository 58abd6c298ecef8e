"""A leak is reported with its sizes. test_series.py says which series are leaks."""

from clearspan_engines.worker.detectors.memory_growth import MemoryGrowthDetector, PrivateMemory


def test_a_steady_leak_is_reported(worker, monkeypatch):
    detector = MemoryGrowthDetector(worker.state, worker.reporter, worker.stacks)
    sizes = iter(range(100 << 20, 1000 << 20, 8 << 20))
    monkeypatch.setattr(detector, "_private_bytes", lambda: next(sizes))

    for _ in range(9):
        detector.after_batch(8)

    (finding,) = worker.reported()
    assert finding.code == "memory_growth"
    assert "from 100 to 164 MiB, about 1,024 KiB each" in finding.message


def test_growth_is_a_leak_only_once_the_borrowed_inputs_have_stopped_rising(worker, monkeypatch):
    sizes = iter(range(100 << 20, 1000 << 20, 8 << 20))
    monkeypatch.setattr(PrivateMemory, "size_bytes", lambda _: next(sizes))
    detector = MemoryGrowthDetector(worker.state, worker.reporter, worker.stacks)

    for flag in range(32):
        worker.state.loan_flags[flag] = 1
        detector.after_batch(8)
    assert not worker.reported()

    for _ in range(9):
        detector.after_batch(8)
    assert [finding.code for finding in worker.reported()] == ["memory_growth"]


def test_instances_in_one_process_count_their_requests_together(worker, monkeypatch):
    sizes = iter(range(100 << 20, 1000 << 20, 8 << 20))
    monkeypatch.setattr(MemoryGrowthDetector, "_private_bytes", lambda _: next(sizes))
    pair = [MemoryGrowthDetector(worker.state, worker.reporter, worker.stacks) for _ in range(2)]

    for detector in pair * 9:
        detector.after_batch(4)

    (finding,) = worker.reported()
    assert "about 1,024 KiB each" in finding.message


def test_a_leak_in_a_sequence_model_points_at_sequences_that_never_end(worker, monkeypatch):
    worker.reporter.load.config["sequence_batching"] = {}
    detector = MemoryGrowthDetector(worker.state, worker.reporter, worker.stacks)
    sizes = iter(range(100 << 20, 1000 << 20, 8 << 20))
    monkeypatch.setattr(detector, "_private_bytes", lambda: next(sizes))

    for _ in range(9):
        detector.after_batch(8)

    assert "a sequence that expires" in worker.reported()[0].hint
