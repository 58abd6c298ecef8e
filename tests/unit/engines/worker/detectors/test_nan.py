"""A detector's test needs no worker: make a tensor, and look at the finding."""

import numpy as np

from clearspan_engines.worker.detectors.base import ProducedTensor
from clearspan_engines.worker.detectors.nan import NanDetector


def test_nan_is_flagged_and_infinity_is_not():
    finding = NanDetector().inspect(ProducedTensor("y", "FP32", np.float32([1, np.nan]), model="m"))

    assert finding.code == "nan_output" and finding.message.startswith("output `y` of model `m`")
    assert NanDetector().inspect(ProducedTensor("y", "FP32", np.float32([1, np.inf]))) is None
