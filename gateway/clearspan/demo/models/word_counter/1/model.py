"""Counts the words that carry a mood.

Faulty on purpose: a text with none of them gives an empty tensor, not four zeros.
"""

import numpy as np
import triton_python_backend_utils as pb_utils

VOCABULARY = ["good", "great", "bad", "awful"]


class TritonPythonModel:
    def execute(
        self, requests: list[pb_utils.InferenceRequest]
    ) -> list[pb_utils.InferenceResponse]:
        return [self.count(request) for request in requests]

    def count(self, request: pb_utils.InferenceRequest) -> pb_utils.InferenceResponse:
        text = pb_utils.get_input_tensor_by_name(request, "TEXT").as_numpy()[0].decode()
        one_hot = [
            [word == known for known in VOCABULARY]
            for word in text.lower().split()
            if word in VOCABULARY
        ]
        totals = [sum(column) for column in zip(*one_hot, strict=True)]
        counts = pb_utils.Tensor("COUNTS", np.array(totals, np.float32))
        return pb_utils.InferenceResponse([counts])
