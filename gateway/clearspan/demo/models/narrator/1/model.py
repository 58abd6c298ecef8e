"""Streams a text back at the pace of speech, so that a request runs for some seconds."""

import asyncio

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    async def execute(self, requests: list[pb_utils.InferenceRequest]) -> None:
        await asyncio.gather(*(self.narrate(request) for request in requests))

    async def narrate(self, request: pb_utils.InferenceRequest) -> None:
        text = pb_utils.get_input_tensor_by_name(request, "TEXT").as_numpy()[0]
        sender = request.get_response_sender()
        for word in text.split():
            await asyncio.sleep(0.1 + 0.03 * len(word))
            if sender.is_cancelled():
                break
            spoken = pb_utils.Tensor("WORD", np.array([word], object))
            sender.send(pb_utils.InferenceResponse([spoken]))
        sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
