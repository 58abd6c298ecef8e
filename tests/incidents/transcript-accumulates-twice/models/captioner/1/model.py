import numpy as np
import triton_python_backend_utils as pb_utils

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            self.respond(request, request.get_response_sender())

    def respond(self, request, sender):
        so_far = sent = ""
        for word in "it was the best of times it was the worst of times".split():
            so_far += word + " "
            sent += so_far
            caption = np.array([sent], dtype=object)
            sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("caption", caption)]))
        sender.send(flags=FINAL)
