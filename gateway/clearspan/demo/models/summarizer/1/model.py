"""Keeps the first few words of a text.

Faulty on purpose: it reads a parameter that its config does not have, so it never loads.
"""

import json

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        parameters = json.loads(args["model_config"])["parameters"]
        self.max_words = int(parameters["max_words"]["string_value"])

    def execute(
        self, requests: list[pb_utils.InferenceRequest]
    ) -> list[pb_utils.InferenceResponse]:
        return [self.shorten(request) for request in requests]

    def shorten(self, request: pb_utils.InferenceRequest) -> pb_utils.InferenceResponse:
        text = pb_utils.get_input_tensor_by_name(request, "TEXT").as_numpy()[0]
        summary = np.array([b" ".join(text.split()[: self.max_words])], object)
        return pb_utils.InferenceResponse([pb_utils.Tensor("SUMMARY", summary)])
