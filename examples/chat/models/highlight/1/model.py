"""Runs once for each piece of the answer, and puts the words of the question in **bold**."""

import re

import numpy as np
import triton_python_backend_utils as pb_utils

WORD = re.compile(r"\w{4,}")


def text_of(request, name):
    tensor = pb_utils.get_input_tensor_by_name(request, name)
    return tensor.as_numpy().item().decode(errors="replace")


class TritonPythonModel:
    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        asked = set(WORD.findall(text_of(request, "question").lower()))
        text = WORD.sub(
            lambda word: f"**{word[0]}**" if word[0].lower() in asked else word[0],
            text_of(request, "tokens"),
        )
        return pb_utils.InferenceResponse([pb_utils.Tensor("text", np.array([text], dtype=object))])
