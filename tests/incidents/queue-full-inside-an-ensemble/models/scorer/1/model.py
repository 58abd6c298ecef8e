import time

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        row = pb_utils.get_input_tensor_by_name(request, "row").as_numpy()
        result = time.sleep(0.4) or row
        return pb_utils.InferenceResponse([pb_utils.Tensor("result", result)])
