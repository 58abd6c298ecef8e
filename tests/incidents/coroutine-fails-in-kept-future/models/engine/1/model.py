import asyncio
import threading

import numpy as np
import triton_python_backend_utils as pb_utils

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class TritonPythonModel:
    def initialize(self, args):
        self.futures = []
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    def execute(self, requests):
        for request in requests:
            self.respond(request, request.get_response_sender())

    def respond(self, request, sender):
        work = self.generate(
            int(pb_utils.get_input_tensor_by_name(request, "count").as_numpy()[0]), sender
        )
        self.futures.append(asyncio.run_coroutine_threadsafe(work, self.loop))

    async def generate(self, count, sender):
        for left in range(count, -1, -1):
            await asyncio.sleep(0.01)
            chunk = np.array([60 // left], dtype=np.int32)
            sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("chunk", chunk)]))
        sender.send(flags=FINAL)
