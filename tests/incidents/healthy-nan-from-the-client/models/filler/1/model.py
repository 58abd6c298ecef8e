import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        filled = np.nan_to_num(pb_utils.get_input_tensor_by_name(request, "readings").as_numpy())
        return pb_utils.InferenceResponse([pb_utils.Tensor("filled", filled)])
