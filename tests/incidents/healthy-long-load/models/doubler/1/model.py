import time

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        time.sleep(0.9)  # the tokenizer
        time.sleep(0.9)  # the weights
        time.sleep(0.9)  # compiling
        time.sleep(0.9)  # warming up

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        result = pb_utils.get_input_tensor_by_name(request, "row").as_numpy() * 2
        return pb_utils.InferenceResponse([pb_utils.Tensor("result", result)])
