import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        token_ids = pb_utils.get_input_tensor_by_name(request, "token_ids").as_numpy()
        keep_mask = np.where(token_ids > 0, 1, 0)
        return pb_utils.InferenceResponse([pb_utils.Tensor("keep_mask", keep_mask)])
