"""Turns logits into the five likeliest classes."""

from __future__ import annotations  # Triton adds the classes to pb_utils after this import

from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils

COUNT = 5


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        lines = Path(__file__).with_name("labels.txt").read_text().splitlines()
        self.labels = np.array(lines, object)

    def execute(
        self, requests: list[pb_utils.InferenceRequest]
    ) -> list[pb_utils.InferenceResponse]:
        return [self.rank(request) for request in requests]

    def rank(self, request: pb_utils.InferenceRequest) -> pb_utils.InferenceResponse:
        logits = pb_utils.get_input_tensor_by_name(request, "logits").as_numpy()
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        best = np.argsort(-logits, axis=1)[:, :COUNT]
        probabilities = np.take_along_axis(odds, best, axis=1) / odds.sum(axis=1, keepdims=True)
        return pb_utils.InferenceResponse(
            [
                pb_utils.Tensor("LABELS", self.labels[best]),
                pb_utils.Tensor("PROBABILITIES", probabilities),
            ]
        )
