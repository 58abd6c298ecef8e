"""A leak is reported with its sizes. test_series.py says which series are leaks."""

from clearspan_engines.worker.detectors.memory_growth import MemoryGrowthDetector


def test_a_steady_leak_is_reported(worker, monkeypatch):
    detector = MemoryGrowthDetector(worker.state, worker.reporter, worker.stacks)
    sizes = iter(range(100 << 20, 1000 << 20, 8 << 20))
    monkeypatch.setattr(detector, "_private_bytes", lambda: next(sizes))

    for _ in range(9):
        detector.after_batch(8)

    (finding,) = worker.reported()
    assert finding.code == "memory_growth"
    assert "from 100 to 164 MiB, about 1,024 KiB each" in finding.message


def test_a_leak_in_a_sequence_model_points_at_sequences_that_never_end(worker, monkeypatch):
    worker.reporter.load.config["sequence_batching"] = {}
    detector = MemoryGrowthDetector(worker.state, worker.reporter, worker.stacks)
    sizes = iter(range(100 << 20, 1000 << 20, 8 << 20))
    monkeypatch.setattr(detector, "_private_bytes", lambda: next(sizes))

    for _ in range(9):
        detector.after_batch(8)

    assert "a sequence that expires" in worker.reported()[0].hint
