"""Wraps a question in the model's chat format, and chooses how to sample."""

import json

import numpy as np
import triton_python_backend_utils as pb_utils

TEMPLATE = (
    "<|im_start|>system\nAnswer in one or two sentences.<|im_end|>\n"
    "<|im_start|>user\n{question}<|im_end|>\n"
    "<|im_start|>assistant\n"
)
DEFAULT_MAX_TOKENS = 64


class TritonPythonModel:
    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        question = pb_utils.get_input_tensor_by_name(request, "question").as_numpy().item()
        limit = pb_utils.get_input_tensor_by_name(request, "max_tokens")
        max_tokens = DEFAULT_MAX_TOKENS if limit is None else limit.as_numpy().item()
        # Otherwise a question could end its own turn, and write the system's.
        prompt = TEMPLATE.format(question=question.decode(errors="replace").replace("<|", "< |"))
        sampling = json.dumps({"temperature": 0, "max_tokens": max_tokens})
        return pb_utils.InferenceResponse(
            [
                pb_utils.Tensor("text_input", np.array([prompt], dtype=object)),
                pb_utils.Tensor("sampling_parameters", np.array([sampling], dtype=object)),
                pb_utils.Tensor("stream", np.array([True])),
            ]
        )
