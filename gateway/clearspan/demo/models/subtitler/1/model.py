"""Puts the speaker's name in front of a word."""

import time

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(
        self, requests: list[pb_utils.InferenceRequest]
    ) -> list[pb_utils.InferenceResponse]:
        return [self.label(request) for request in requests]

    def label(self, request: pb_utils.InferenceRequest) -> pb_utils.InferenceResponse:
        speaker = pb_utils.get_input_tensor_by_name(request, "SPEAKER").as_numpy()[0]
        word = pb_utils.get_input_tensor_by_name(request, "WORD").as_numpy()[0]
        time.sleep(0.015 * np.random.lognormal(0, 0.2))  # This stands for a real model's work.
        subtitle = np.array([speaker + b": " + word], object)
        return pb_utils.InferenceResponse([pb_utils.Tensor("SUBTITLE", subtitle)])
