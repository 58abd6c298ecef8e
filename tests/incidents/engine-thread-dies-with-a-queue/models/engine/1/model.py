import dataclasses
import queue
import threading

import numpy as np
import triton_python_backend_utils as pb_utils

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


@dataclasses.dataclass
class Job:
    count: int
    sender: object


class TritonPythonModel:
    def initialize(self, args):
        self.jobs = queue.Queue()
        threading.Thread(target=self.work, daemon=True).start()

    def execute(self, requests):
        for request in requests:
            self.respond(request, request.get_response_sender())

    def respond(self, request, sender):
        self.jobs.put(
            Job(int(pb_utils.get_input_tensor_by_name(request, "count").as_numpy()[0]), sender)
        )

    def work(self):
        while True:
            job = self.jobs.get()
            chunk = np.array([[10, 20][job.count]], dtype=np.int32)
            job.sender.send(
                pb_utils.InferenceResponse([pb_utils.Tensor("chunk", chunk)]), flags=FINAL
            )
