import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        unit_vector = pb_utils.get_input_tensor_by_name(request, "unit_vector").as_numpy()
        nearest = np.array([unit_vector.argmax()])
        return pb_utils.InferenceResponse([pb_utils.Tensor("nearest", nearest)])
