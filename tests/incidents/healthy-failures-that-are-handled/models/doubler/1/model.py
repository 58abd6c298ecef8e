import asyncio
from concurrent.futures import ThreadPoolExecutor

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.pool = ThreadPoolExecutor(2)

    async def execute(self, requests):
        lookups = [self.pool.submit(self.look_up) for _ in range(3)]
        await asyncio.sleep(1.3)
        try:
            [lookup.result() for lookup in lookups]
        except ConnectionError:
            pass
        await asyncio.gather(asyncio.to_thread(self.look_up), return_exceptions=True)
        try:
            await asyncio.wait_for(asyncio.Event().wait(), 0.05)
        except asyncio.TimeoutError:
            pass
        return [self.compute(request) for request in requests]

    def look_up(self):
        raise ConnectionError("the cache is down")

    def compute(self, request):
        result = pb_utils.get_input_tensor_by_name(request, "row").as_numpy() * 2
        return pb_utils.InferenceResponse([pb_utils.Tensor("result", result)])
