import ctypes

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.version = ctypes.string_at(0)

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        result = pb_utils.get_input_tensor_by_name(request, "row").as_numpy()
        return pb_utils.InferenceResponse([pb_utils.Tensor("result", result)])
