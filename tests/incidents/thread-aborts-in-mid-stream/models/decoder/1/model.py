import os
import threading

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            self.respond(request, request.get_response_sender())

    def respond(self, request, sender):
        threading.Thread(
            target=self.decode,
            args=(pb_utils.get_input_tensor_by_name(request, "count").as_numpy(), sender),
        ).start()

    def decode(self, chunk, sender):
        sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("chunk", chunk)]))
        os.abort()
