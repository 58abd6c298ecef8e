"""Turns texts into vectors. A batch costs little more than one text does."""

import time

import numpy as np
import triton_python_backend_utils as pb_utils

DIMENSIONS = 16


def embed(text: bytes) -> np.ndarray:
    counts = np.bincount(np.frombuffer(text, np.uint8) % DIMENSIONS, minlength=DIMENSIONS)
    return (counts / max(1, np.linalg.norm(counts))).astype(np.float32)


class TritonPythonModel:
    def execute(
        self, requests: list[pb_utils.InferenceRequest]
    ) -> list[pb_utils.InferenceResponse]:
        # This stands for one pass over the whole batch on a GPU.
        time.sleep((0.03 + 0.001 * len(requests)) * np.random.lognormal(0, 0.15))
        return [self.answer(request) for request in requests]

    def answer(self, request: pb_utils.InferenceRequest) -> pb_utils.InferenceResponse:
        texts = pb_utils.get_input_tensor_by_name(request, "TEXT").as_numpy()[:, 0]
        vectors = np.stack([embed(text) for text in texts])
        return pb_utils.InferenceResponse([pb_utils.Tensor("EMBEDDING", vectors)])
