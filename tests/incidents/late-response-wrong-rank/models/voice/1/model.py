import numpy as np
import triton_python_backend_utils as pb_utils

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            self.respond(request, request.get_response_sender())

    def respond(self, request, sender):
        count = pb_utils.get_input_tensor_by_name(request, "count").as_numpy()[0]
        for index in range(count):
            samples = np.zeros((2, 4) if index == count - 1 else 8, dtype=np.int16)
            sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("samples", samples)]))
        sender.send(flags=FINAL)
