import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        ids = pb_utils.get_input_tensor_by_name(request, "ids").as_numpy()
        packed_rows = np.array([pair.tobytes() for pair in ids])
        return pb_utils.InferenceResponse([pb_utils.Tensor("packed_rows", packed_rows)])
