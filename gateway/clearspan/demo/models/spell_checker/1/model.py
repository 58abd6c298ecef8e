"""Counts the words that are not in a dictionary. Its time grows with the length of the text."""

import time

import numpy as np
import triton_python_backend_utils as pb_utils

DICTIONARY = {b"good", b"great", b"bad", b"awful", b"plot", b"cast", b"music", b"ending"}


def look_up(words: list[bytes]) -> int:
    # This stands for a call to a dictionary service.
    time.sleep((0.003 + 0.00008 * len(words)) * np.random.lognormal(0, 0.15))
    return len(set(words) - DICTIONARY)


class TritonPythonModel:
    def execute(
        self, requests: list[pb_utils.InferenceRequest]
    ) -> list[pb_utils.InferenceResponse]:
        return [self.check(request) for request in requests]

    def check(self, request: pb_utils.InferenceRequest) -> pb_utils.InferenceResponse:
        text = pb_utils.get_input_tensor_by_name(request, "TEXT").as_numpy()[0]
        unknown = np.array([look_up(text.replace(b",", b" ").split())], np.int32)
        return pb_utils.InferenceResponse([pb_utils.Tensor("UNKNOWN_WORDS", unknown)])
