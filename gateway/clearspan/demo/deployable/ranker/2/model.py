"""Finds the film whose reviews are most like a text. It fetches their features one by one."""

import time

import numpy as np
import triton_python_backend_utils as pb_utils

FILMS = [f"film {number}" for number in range(22)]


def fetch_features(films: list[str]) -> np.ndarray:
    time.sleep(0.004 * np.random.lognormal(0, 0.3))  # This stands for a call to a feature store.
    return np.array([[ord(letter) % 3 for letter in film[-4:]] for film in films])


class TritonPythonModel:
    def execute(
        self, requests: list[pb_utils.InferenceRequest]
    ) -> list[pb_utils.InferenceResponse]:
        return [self.rank(request) for request in requests]

    def rank(self, request: pb_utils.InferenceRequest) -> pb_utils.InferenceResponse:
        counts = pb_utils.get_input_tensor_by_name(request, "COUNTS").as_numpy()
        features = np.concatenate([fetch_features([film]) for film in FILMS])
        best = FILMS[np.argmax(features @ counts)]
        return pb_utils.InferenceResponse([pb_utils.Tensor("FILM", np.array([best], object))])
