import time
from concurrent.futures import ThreadPoolExecutor

import triton_python_backend_utils as pb_utils

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class TritonPythonModel:
    def initialize(self, args):
        self.pool = ThreadPoolExecutor(1)

    def execute(self, requests):
        for request in requests:
            self.respond(request, request.get_response_sender())

    def respond(self, request, sender):
        self.pool.submit(
            self.work, pb_utils.get_input_tensor_by_name(request, "count").as_numpy(), sender
        )

    def work(self, chunk, sender):
        time.sleep(0.5)
        sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("chunk", chunk)]), flags=FINAL)
