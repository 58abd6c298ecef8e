import asyncio
import threading

import triton_python_backend_utils as pb_utils
import vocabulary

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class TritonPythonModel:
    def initialize(self, args):
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    def execute(self, requests):
        for request in requests:
            self.respond(request, request.get_response_sender())

    def respond(self, request, sender):
        asyncio.run_coroutine_threadsafe(
            self.generate(pb_utils.get_input_tensor_by_name(request, "count").as_numpy(), sender),
            self.loop,
        )

    async def generate(self, chunk, sender):
        await asyncio.sleep(0.01)
        vocabulary.fetch()
        sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("chunk", chunk)]), flags=FINAL)
