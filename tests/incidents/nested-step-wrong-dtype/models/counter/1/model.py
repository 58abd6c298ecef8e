import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        mask = pb_utils.get_input_tensor_by_name(request, "mask").as_numpy()
        kept = mask.sum(axis=1, keepdims=True).astype(np.int32)
        return pb_utils.InferenceResponse([pb_utils.Tensor("kept", kept)])
