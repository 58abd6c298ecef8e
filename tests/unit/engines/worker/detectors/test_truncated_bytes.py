"""Packed numbers in a fixed-width array lose their trailing zeros."""

import numpy as np

from clearspan_engines.worker.detectors.base import ProducedTensor
from clearspan_engines.worker.detectors.truncated_bytes import TruncatedBytesDetector


def test_the_finding_gives_both_lengths_and_names_a_called_model():
    array = np.array([np.int32([7, 1, 0]).tobytes()])

    finding = TruncatedBytesDetector().inspect(ProducedTensor("x", "BYTES", array, 0, "m", "next"))

    assert finding.context == {"expected_bytes": 12, "actual_bytes": 5}
    assert finding.message.startswith("tensor `x`, which model `m` gave `next`, is binary")
