"""The example's ONNX model as a Python model, which joins and splits batches as an engine does."""

from pathlib import Path

import numpy as np
import onnxruntime
import triton_python_backend_utils as pb_utils

INPUTS = ("input_ids", "attention_mask", "token_type_ids")


class TritonPythonModel:
    def initialize(self, args):
        self.session = onnxruntime.InferenceSession(Path(__file__).with_name("model.onnx"))

    def execute(self, requests):
        parts = {
            name: [pb_utils.get_input_tensor_by_name(each, name).as_numpy() for each in requests]
            for name in INPUTS
        }
        (vectors,) = self.session.run(None, {name: np.concatenate(parts[name]) for name in INPUTS})
        ends = np.cumsum([len(part) for part in parts["input_ids"]])
        return [
            pb_utils.InferenceResponse([pb_utils.Tensor("last_hidden_state", rows)])
            for rows in np.split(vectors, ends[:-1])
        ]
