"""A linear classifier over the counts that `word_counter` makes."""

import time

import numpy as np
import triton_python_backend_utils as pb_utils

WEIGHTS = np.array([1, 2, -1, -2], np.float32)


class TritonPythonModel:
    def execute(
        self, requests: list[pb_utils.InferenceRequest]
    ) -> list[pb_utils.InferenceResponse]:
        return [self.score(request) for request in requests]

    def score(self, request: pb_utils.InferenceRequest) -> pb_utils.InferenceResponse:
        counts = pb_utils.get_input_tensor_by_name(request, "COUNTS").as_numpy()
        time.sleep(0.04 * np.random.lognormal(0, 0.2))  # This stands for a real model's work.
        mood = "positive" if counts @ WEIGHTS >= 0 else "negative"
        return pb_utils.InferenceResponse([pb_utils.Tensor("MOOD", np.array([mood], object))])
