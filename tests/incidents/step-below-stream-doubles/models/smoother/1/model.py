import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.window = np.empty(0, dtype=np.uint8)

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        chunk = pb_utils.get_input_tensor_by_name(request, "chunk").as_numpy().astype(np.uint8)
        self.window = window = np.concatenate([self.window, self.window, chunk])
        return pb_utils.InferenceResponse([pb_utils.Tensor("window", window)])
