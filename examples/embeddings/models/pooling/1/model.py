"""Averages the vectors of a sentence's tokens, without its padding, into one of length 1."""

from __future__ import annotations  # Triton adds the classes to pb_utils after this import

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(
        self, requests: list[pb_utils.InferenceRequest]
    ) -> list[pb_utils.InferenceResponse]:
        return [self.pool(request) for request in requests]

    def pool(self, request: pb_utils.InferenceRequest) -> pb_utils.InferenceResponse:
        vectors = pb_utils.get_input_tensor_by_name(request, "token_vectors").as_numpy()
        mask = pb_utils.get_input_tensor_by_name(request, "attention_mask").as_numpy()
        # Once it is normalised, the sum is the same as the mean.
        total = (vectors * mask[..., None].astype(np.float32)).sum(axis=1)
        embedding = total / np.linalg.norm(total, axis=1, keepdims=True)
        return pb_utils.InferenceResponse([pb_utils.Tensor("EMBEDDING", embedding)])
