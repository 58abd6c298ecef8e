import numpy as np
import triton_python_backend_utils as pb_utils

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            self.respond(request, request.get_response_sender())

    def respond(self, request, sender):
        for index in range(pb_utils.get_input_tensor_by_name(request, "count").as_numpy()[0]):
            chunk = np.array([index], dtype=np.int32)
            sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("chunk", chunk)]))
        sender.send(flags=FINAL)
